"""What a product gives to the report and the summary, and the words that they all use for numbers."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from memojax.data.leftovers import tally
from memojax.report.listing import Listing
from memojax.runs.models import Model

Row = dict[str, Any]
# It hides the secrets in a text, and keeps its length. Given False, it hides only those that are known.
MaskText = Callable[..., str]


def unmasked(text: str, detect: bool = True) -> str:
    return text


class Drawing:
    """A function that returns a Matplotlib figure, with its arguments, which are plain values.

    One with a `caption` is shown at the end of its section. Any other is shown where the template asks for it.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any, caption: str = "") -> None:
        self.function, self.arguments, self.caption = function, arguments, caption


@dataclasses.dataclass
class Section:
    """One product's part of the page and of the summary."""

    template: str  # its path in the package
    context: dict[str, Any]  # The template is given these values, and the section itself as `section`.
    anchors: dict[str, str]  # the id and title of each heading that the page links to
    drawings: Callable[[], dict[str, Drawing]]  # It is a call, since Matplotlib takes a second to import.
    findings: list[str]
    caveats: Sequence[str] = ()
    tables: Sequence[str] = ()  # They open the summary, as they are.
    csv_files: dict[str, list[Row]] = dataclasses.field(default_factory=dict)  # CSV files to put beside the figures
    listings: dict[str, Listing] = dataclasses.field(default_factory=dict)  # The template says where each stands.
    script: str = ""  # the path of JavaScript that the template or the listings need
    pages: dict[str, str] = dataclasses.field(default_factory=dict)  # the template of each further page, by file name
    mask: MaskText = unmasked  # The frame applies it to what it shows of the run's options.


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    """Groups the rows by their value in one column, in the order in which the values first occur."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def shown_names(models: list[Model]) -> dict[Model, str]:
    """Names each model by the end of its path or id, from the first part in which the models differ."""
    shared = os.path.commonprefix([model.id.partition("@")[0] for model in models])  # noqa: RUF071  (Ids need not be paths.)
    return {model: model.id[shared.rfind("/") + 1 :] for model in models}


def percent(share: float) -> str:
    """Writes a share in percent, to three digits. It never gives 0% for something, nor 100% for less than all."""
    digits = np.format_float_positional(100 * share, 3, fractional=False, trim="-")
    return "over 99.9%" if 0.999 < share < 1 else f"{digits}%"


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, such as "1 record" or "1,200 records"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str]) -> str:
    """Joins names as a sentence does: "a, b and c"."""
    return ", ".join([*names[:-2], " and ".join(names[-2:])])


def left_out(counts: Mapping[str, int]) -> str:
    """Writes a sentence for each reason for which something was passed over, with a space before it."""
    return "".join(f" {tally(count, reason)}." for reason, count in counts.items() if count)
