"""The figure of attention maps with a token at each row and column."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.colors import PowerNorm

from memojax.report.style import Figure, visible

_LONGEST_LABEL = 14
_MARGIN, _BAR, _TITLE = 1.0, 0.8, 0.4  # in inches


def token_maps(
    maps: dict[str, Float[np.ndarray, "query key"]], tokens: Sequence[str], prefix: int | None = None
) -> Figure:
    """Draws each map under its title. A row is a query, a column is a key, and lines mark the end of a `prefix`."""
    side, columns = float(np.clip(0.16 * len(tokens), 2.2, max(6, 0.08 * len(tokens)))), min(len(maps), 3)
    across, down, rows = _MARGIN + side + _BAR, _MARGIN + side + _TITLE, -(-len(maps) // columns)
    figure, size = Figure(figsize=(columns * across, rows * down)), min(8, 69 * side / len(tokens))
    labels = [visible(token).replace(" ", "\u00b7") for token in tokens]
    labels = [one if len(one) <= _LONGEST_LABEL else f"{one[: _LONGEST_LABEL - 1]}\u2026" for one in labels]

    def box(left: float, bottom: float, width: float) -> tuple[float, float, float, float]:
        return left / (columns * across), bottom / (rows * down), width / (columns * across), side / (rows * down)

    for index, (title, values) in enumerate(maps.items()):
        left, bottom = index % columns * across + _MARGIN, (rows - 1 - index // columns) * down + _MARGIN
        axes = figure.add_axes(box(left, bottom, side))
        norm = PowerNorm(1 / 2, 0, max(values.max(), 1e-30))
        image = axes.imshow(values, cmap="magma", norm=norm, interpolation="none")
        ticks = values.max() * np.array([0, 0.25, 1])
        figure.colorbar(image, figure.add_axes(box(left + side + 0.1, bottom, 0.1)), ticks=ticks, format="%.2g")
        for line in (axes.axhline, axes.axvline) if prefix else ():
            line((prefix or 0) - 0.5, color="white", linewidth=0.5)
        for place, label in enumerate(labels):  # Ticks would take several times as long to draw.
            axes.text(-0.8, place, label, ha="right", va="center", fontsize=size)
            axes.text(place, len(tokens) - 0.2, label, ha="center", va="top", rotation=90, fontsize=size)
        axes.set_title(visible(title))
        axes.set_axis_off()
    return figure
