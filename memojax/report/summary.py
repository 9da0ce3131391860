"""The closing summary, in plain text."""

import itertools
import textwrap

from memojax.report.section import Section
from memojax.runs.folder import RunFolder


def caveats(folder: RunFolder, sections: list[Section]) -> list[str]:
    twins = [
        f"{first.name} and {second.name} have equal weights."
        for first, second in itertools.combinations(folder.models, 2)
        if first.record.weights_sha256 == second.record.weights_sha256
    ]
    return twins + [caveat for section in sections for caveat in section.caveats]


def describe(folder: RunFolder, sections: list[Section]) -> str:
    paragraphs = []
    for section in sections:
        paragraphs += [*section.tables, *map(_wrapped, section.findings)]
    seconds = ", ".join(f"{stage} {taken:,.0f} s" for stage, taken in folder.record.seconds.items())
    end = (
        f"Results are in {folder.root}" + f" ({seconds})" * bool(seconds) + "; open report.html" * folder.page.exists()
    )
    return "\n\n".join([*paragraphs, *map(_wrapped, caveats(folder, sections)), end])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)
