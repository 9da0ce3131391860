"""The closing summary, in plain text."""

import itertools
import textwrap

from memojax.report.section import Section, shown_names
from memojax.runs.folder import RunFolder


def twins(folder: RunFolder) -> list[str]:
    """Warns of each two models of the run that have the same weights."""
    names = shown_names(folder.models)
    return [
        f"{names[first]} and {names[second]} have equal weights."
        for first, second in itertools.combinations(folder.models, 2)
        if first.record.weights_sha256 == second.record.weights_sha256
    ]


def describe(folder: RunFolder, sections: list[Section]) -> str:
    """Returns the sections' tables and findings, then all caveats, and last where the results are."""
    paragraphs = []
    caveats = twins(folder)
    for section in sections:
        paragraphs += [*section.tables, *map(_wrapped, section.findings)]
        caveats += section.caveats
    seconds = ", ".join(f"{stage} {taken:,.0f} s" for stage, taken in folder.record.seconds.items())
    closing = f"The results are in {folder.root} ({seconds})." if seconds else f"The results are in {folder.root}."
    if folder.page.exists():
        closing += " Open report.html."
    return "\n\n".join([*paragraphs, *map(_wrapped, caveats), closing])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)
