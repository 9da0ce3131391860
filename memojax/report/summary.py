"""The closing summary, in plain text."""

import itertools
import textwrap

from memojax.report.section import Section
from memojax.runs.folder import RunFolder


def twins(folder: RunFolder) -> list[str]:
    return [
        f"{first.name} and {second.name} have equal weights."
        for first, second in itertools.combinations(folder.models, 2)
        if first.record.weights_sha256 == second.record.weights_sha256
    ]


def describe(folder: RunFolder, sections: list[Section]) -> str:
    paragraphs = []
    for section in sections:
        paragraphs += [*section.tables, *map(_wrapped, section.findings)]
    caveats = twins(folder) + [caveat for section in sections for caveat in section.caveats]
    seconds = ", ".join(f"{stage} {taken:,.0f} s" for stage, taken in folder.record.seconds.items())
    end = f"The results are in {folder.root}" + f" ({seconds})" * bool(seconds) + "."
    return "\n\n".join([*paragraphs, *map(_wrapped, caveats), end + " Open report.html." * folder.page.exists()])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)
