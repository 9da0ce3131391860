"""What a product gives to the report and the summary, and the words that they all use for numbers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from memojax.report.listing import Listing

Row = dict[str, Any]
# It hides the secrets in a text, and keeps its length. Given False, it hides only those that are known.
Mask = Callable[..., str]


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
    template: str  # its path in the package
    context: dict[str, Any]  # The template is given these values, and the section itself as `section`.
    anchors: dict[str, str]  # the id and title of each heading that the page links to
    drawings: Callable[[], dict[str, Drawing]]  # It is a call, since Matplotlib takes a second to import.
    findings: list[str]
    caveats: list[str] = dataclasses.field(default_factory=list)
    tables: list[str] = dataclasses.field(default_factory=list)  # They open the summary, as they are.
    sheets: dict[str, list[Row]] = dataclasses.field(default_factory=dict)  # CSV files to put beside the figures
    listings: dict[str, Listing] = dataclasses.field(default_factory=dict)  # The template says where each stands.
    script: str = ""  # the path of JavaScript that the template or the listings need
    mask: Mask = unmasked  # The frame applies it to what it shows of the run's options.


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def percent(share: float) -> str:
    """Never gives 0% for something, nor 100% for less than all."""
    digits = np.format_float_positional(100 * share, 3, fractional=False, trim="-")
    return "over 99.9%" if 0.999 < share < 1 else f"{digits}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def left_out(counts: Mapping[str, int]) -> str:
    return "".join(f" {count:,} {reason}." for reason, count in counts.items() if count)
