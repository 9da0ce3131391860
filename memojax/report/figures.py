"""The study's figures. Each function takes arrays and gives a Matplotlib figure."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float, Int
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from memojax.shapes import PREFIX

Delta = Float[np.ndarray, "class layer query key"]

_LAYERS_IN_A_ROW = 12
# A name with dollar signs is a name, not mathematics.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "figure.constrained_layout.use": True, "font.size": 10}


def save(drawing: Callable[[], Figure], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        drawing().savefig(path, dpi=150)


def layer_profile(delta: Delta, classes: Sequence[str], title: str) -> Figure:
    figure = Figure(figsize=(6.4, 4))
    axes = figure.subplots()
    for name, profile in zip(classes, delta.mean((2, 3)), strict=True):
        axes.plot(np.arange(1, len(profile) + 1), profile, marker="o", markersize=4, label=name)
    axes.set(xlabel="Layer", ylabel="Mean Delta", title=title, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def delta_maps(delta: Delta, classes: Sequence[str], title: str) -> Figure:
    """Each layer is scaled to its maximum over the classes, and shown with gamma 1/5."""
    layers = delta.shape[1]
    columns, bands = min(layers, _LAYERS_IN_A_ROW), -(-layers // _LAYERS_IN_A_ROW)
    peaks = delta.max((0, 2, 3), keepdims=True)
    scaled = delta / np.where(peaks > 0, peaks, 1)
    figure = Figure(figsize=(max(6, 1.6 * columns + 1.6), 1.6 * bands * len(classes) + 1))
    grid = figure.subplots(bands * len(classes), columns, squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        band, index = divmod(row, len(classes))
        if (layer := band * columns + column) >= layers:
            axes.set_axis_off()
            continue
        image = axes.imshow(scaled[index, layer], cmap="magma", norm=PowerNorm(1 / 5, 0, 1), interpolation="nearest")
        for line in (axes.axhline, axes.axvline):
            line(PREFIX - 0.5, color="white", linewidth=0.4, alpha=0.6)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"Layer {layer + 1}" if index == 0 else "", fontsize=10)
        axes.set_ylabel(classes[index].replace("-or-", "\nor ") if column == 0 else "")
    figure.colorbar(
        image, ax=grid, shrink=0.6, ticks=[0, 0.001, 0.01, 0.1, 1], format="%g", label="Share of the layer's peak"
    )
    figure.suptitle(f"Delta in {title}")
    figure.supxlabel("Rows are queries and columns keys; the lines part prefix from suffix.", fontsize=9)
    return figure


def confusion(counts: Int[np.ndarray, "true predicted"], classes: Sequence[str], title: str) -> Figure:
    shares = counts / counts.sum(1, keepdims=True)
    figure = Figure(figsize=(1.1 * len(classes) + 2, 1.0 * len(classes) + 1.4))
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), share in np.ndenumerate(shares):
        colour = "white" if share > 0.55 else "black"
        axes.text(predicted, true, f"{share:.0%}\n{counts[true, predicted]:,}", ha="center", va="center", color=colour)
    names = [name.replace("-or-", "\nor ") for name in classes]
    axes.set_xticks(range(len(classes)), names)
    axes.set_yticks(range(len(classes)), names)
    axes.set(xlabel="Predicted", ylabel="True", title=f"{title}\nall variants and epochs")
    return figure
