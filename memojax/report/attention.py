"""The figure of attention maps with a token at each row and column."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.colors import PowerNorm

from memojax.report.style import Figure, visible

_LONGEST_LABEL = 14
_MARGIN = 1.0  # inches for the tokens, left of a map and below it
_BAR = 0.8  # inches for the colour bar, right of it
_TITLE = 0.4  # inches above it


def token_maps(
    maps: dict[str, Float[np.ndarray, "query key"]], tokens: Sequence[str], prefix: int | None = None
) -> Figure:
    """Draws each map under its title. A row is a query, a column is a key, and lines mark the end of a `prefix`."""
    side = np.clip(0.16 * len(tokens), 2.2, max(6, 0.08 * len(tokens)))  # of a map, in inches
    width = _MARGIN + side + _BAR
    height = _MARGIN + side + _TITLE
    columns = min(len(maps), 3)
    rows = math.ceil(len(maps) / columns)
    figure = Figure(figsize=(columns * width, rows * height))
    font_size = min(8, 69 * side / len(tokens))
    for panel, (title, values) in zip(figure.subfigures(rows, columns, squeeze=False).flat, maps.items(), strict=False):
        axes = panel.add_axes((_MARGIN / width, _MARGIN / height, side / width, side / height), title=visible(title))
        axes.set_axis_off()
        norm = PowerNorm(0.5, 0, max(values.max(), 1e-30))
        image = axes.imshow(values, cmap="magma", norm=norm, interpolation="none")
        bar = axes.inset_axes((1 + 0.1 / side, 0, 0.1 / side, 1))
        panel.colorbar(image, bar, ticks=values.max() * np.array([0, 0.25, 1]), format="%.2g")
        if prefix:
            for draw_line in (axes.axhline, axes.axvline):
                draw_line(prefix - 0.5, color="white", linewidth=0.5)
        for place, token in enumerate(tokens):  # Ticks would take several times as long to draw.
            label = visible(token).replace(" ", "\u00b7")
            if len(label) > _LONGEST_LABEL:
                label = f"{label[: _LONGEST_LABEL - 1]}\u2026"
            axes.text(-0.8, place, label, ha="right", va="center", fontsize=font_size)
            axes.text(place, len(tokens) - 0.2, label, ha="center", va="top", rotation=90, fontsize=font_size)
    return figure
