"""What all figures share. A drawing is a function from plain values to a Matplotlib figure."""

import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib import font_manager, rcsetup, ticker
from matplotlib.axes import Axes

from memojax.model.architecture import layer_label
from memojax.report.section import Row

FORMATS = ("png", "pdf")
# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
GUESS_COLOUR, RECALL_COLOUR = COLOURS[:2]
_STYLE = {
    "text.parse_math": False,  # Dollar signs in a user's text are dollar signs.
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": rcsetup.cycler(color=COLOURS),
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3.
}
# A function with this decorator draws in our style, whatever the user's own Matplotlib settings are.
_in_our_style = matplotlib.style.context(_STYLE, after_reset=True)


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that keeps our style when it is saved, and that a notebook shows without pyplot."""

    savefig = _in_our_style(matplotlib.figure.Figure.savefig)

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


@_in_our_style
def draw(drawing: Callable[..., Figure], *arguments: Any) -> Figure:
    """Calls a function that draws a figure, with our style in force."""
    return drawing(*arguments)


@_in_our_style
def render(drawing: Callable[..., Figure], *arguments: Any, formats: Sequence[str] = FORMATS) -> dict[str, bytes]:
    """Draws a figure, and returns its file in each format."""
    figure = drawing(*arguments)
    files = {}
    for kind in formats:
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=160)
        figure.set_layout_engine(None)  # With any engine, even "none", saving draws the figure twice.
        files[kind] = file.getvalue()
    return files


def label_layers(axis: Any) -> None:
    """Labels an axis that runs over the layers with L0, L1 and so on."""
    axis.set_major_locator(ticker.MaxNLocator(integer=True))
    axis.set_major_formatter(lambda value, _: layer_label(round(value)))
    axis.set_label_text("Layer")


def panels(count: int, width: float, height: float, columns: int = 3, **shared: Any) -> tuple[Figure, list[Axes]]:
    """Makes a figure with a grid of `count` axes, each of this size in inches. `shared` goes to `subplots`."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for spare in grid[count:]:
        spare.remove()
    return figure, list(grid[:count])


def plain_logarithms(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers. Matplotlib's own labels are mathematics, which our style lacks."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


@functools.cache
def _drawable() -> set[int]:
    """Returns the code points that the figures' font has."""
    return set(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def visible(text: str) -> str:
    """Replaces control characters, and those that the font lacks, with their escapes."""
    return "".join(
        c if c.isprintable() and ord(c) in _drawable() else c.encode("unicode_escape").decode() for c in text
    )


def errors(rows: list[Row], name: str) -> np.ndarray:
    """Returns the distances down and up to the ends of each row's interval, or NaN where it has none."""
    return abs(np.array([column(rows, f"{name}_{end}") for end in ("low", "high")]) - column(rows, name))


def column(rows: list[Row], name: str) -> np.ndarray:
    """Returns one column of the rows as floats, with NaN where a row has no value."""
    return np.array([row.get(name) for row in rows], np.float64)
