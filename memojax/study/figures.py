"""The figures of a study."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.colors import PowerNorm

from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped
from memojax.report.style import COLOURS, GUESS_COLOUR, RECALL_COLOUR, Figure, errors, label_layers, panels, visible
from memojax.study import published
from memojax.study.contents import GRADIENTS
from memojax.study.taxonomy.families import SWEEP
from memojax.study.taxonomy.taxonomy import parse_taxonomy

Delta = Float[np.ndarray, "class layer query key"]

_LAYERS_IN_A_ROW = 12
# Non-Memo is grey, and no class of memorized text is green, which would read as good news.
_CLASS_COLOURS = ("#888888", GUESS_COLOUR, RECALL_COLOUR, *COLOURS[3:6])


def _wrapped(name: str) -> str:
    return (visible(name).replace("[", "\n[") if len(name) > 14 else visible(name)).replace("-or-", "\nor ")


def layer_profile(deltas: dict[str, Delta], classes: Sequence[str], title: str) -> Figure:
    figure, grid = panels(len(deltas), *((6.4, 4) if len(deltas) == 1 else (3.8, 3.4)))
    for axes, (kind, delta) in zip(grid, deltas.items(), strict=True):
        for name, profile, colour in zip(classes, delta.mean((2, 3)), itertools.cycle(_CLASS_COLOURS)):
            axes.plot(profile, marker="o", markersize=4, color=colour, label=visible(name))
        axes.set(title=GRADIENTS[kind], ylim=(0, None))
        label_layers(axes.xaxis)
    grid[0].set_ylabel("Mean Delta")
    grid[0].legend()
    figure.suptitle(title)
    return figure


def to_layer_peaks(delta: Delta) -> Delta:
    peaks = delta.max((0, 2, 3), keepdims=True)
    return delta / np.where(peaks > 0, peaks, 1)


def delta_maps(delta: Delta, prefix: int, classes: Sequence[str], title: str) -> Figure:
    """Each layer is scaled to its maximum over the classes, and shown with gamma 1/5."""
    layers = delta.shape[1]
    columns, bands = min(layers, _LAYERS_IN_A_ROW), -(-layers // _LAYERS_IN_A_ROW)
    scaled = to_layer_peaks(delta)
    figure = Figure(figsize=(max(6, 1.6 * columns + 1.6), 1.6 * bands * len(classes) + 1), layout="constrained")
    grid = figure.subplots(bands * len(classes), columns, squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        band, index = divmod(row, len(classes))
        if (layer := band * columns + column) >= layers:
            axes.set_axis_off()
            continue
        image = axes.imshow(scaled[index, layer], cmap="magma", norm=PowerNorm(1 / 5, 0, 1), interpolation="nearest")
        for line in (axes.axhline, axes.axvline):
            line(prefix - 0.5, color="white", linewidth=0.4, alpha=0.6)
        axes.set(xticks=[], yticks=[])
        axes.set_title(layer_label(layer) if index == 0 else "", fontsize=10)
        axes.set_ylabel(_wrapped(classes[index]) if column == 0 else "")
    figure.colorbar(
        image, ax=grid, shrink=0.6, ticks=[0, 0.001, 0.01, 0.1, 1], format="%g", label="Share of the layer's peak"
    )
    figure.suptitle(f"Delta in {title}")
    figure.supxlabel("Rows are queries and columns keys; the lines part prefix from suffix.", fontsize=9)
    return figure


def confusion(summed: list[list[int]], classes: Sequence[str], title: str) -> Figure:
    counts = np.array(summed)
    shares = counts / counts.sum(1, keepdims=True)
    figure = Figure(figsize=(1.1 * len(classes) + 2, 1.0 * len(classes) + 1.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), share in np.ndenumerate(shares):
        colour = "white" if share > 0.55 else "black"
        axes.text(predicted, true, f"{share:.0%}\n{counts[true, predicted]:,}", ha="center", va="center", color=colour)
    names = [_wrapped(name) for name in classes]
    axes.set_xticks(range(len(classes)), names)
    axes.set_yticks(range(len(classes)), names)
    axes.set(xlabel="Predicted", ylabel="True", title=f"{title}\nall variants and epochs")
    return figure


def ranking(rows: list[Row], with_published: bool) -> Figure:
    alike = grouped(rows, "classes")
    figure = Figure(figsize=(8, 0.2 * len(rows) + 0.7 * len(alike) + 0.9), layout="constrained")
    heights = [len(some) + 1 for some in alike.values()]
    grid = figure.subplots(len(alike), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (classes, some) in zip(grid, alike.items(), strict=True):
        places = np.arange(len(some))
        axes.errorbar(
            [row["min_f1"] for row in some],
            places,
            xerr=errors(some, "min_f1"),
            fmt="o",
            markersize=4,
            label="This run, 95%",
        )
        if with_published:
            theirs = np.array([published.MIN_F1.get(row["taxonomy"]) for row in some], np.float64)
            axes.plot(theirs, places, "x", color=COLOURS[1], label="Published")
        axes.axvline(1 / classes, color="grey", linestyle=":", label="Chance")
        axes.set_yticks(
            places,
            [visible(", ".join(parse_taxonomy(row["taxonomy"]).shown_classes[1:]))[:60] for row in some],
            fontsize=8,
        )
        axes.set(xlim=(0, 1), ylim=(len(some), -1), title=f"Non-Memo and {classes - 1} more")
    grid[-1].set_xlabel("Minimum F1")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    return figure


def rouge_sweep(rows: list[Row], with_published: bool) -> Figure:
    figure, (axes,) = panels(1, 6.4, 4)
    by_name = {row["taxonomy"]: row for row in rows}
    for colour, (label, line) in zip(COLOURS, SWEEP.items(), strict=False):
        if points := {threshold: by_name[one.name] for threshold, one in line.items() if one.name in by_name}:
            own = list(points.values())
            axes.errorbar(
                list(points),
                [row["min_f1"] for row in own],
                errors(own, "min_f1"),
                color=colour,
                marker="o",
                markersize=4,
                elinewidth=0.6,
                label=label,
            )
        if with_published:
            theirs = [published.SWEEP_MIN_F1[one.name] for one in line.values()]
            axes.plot(list(line), theirs, "--", color=colour, linewidth=1)
    title = "Guess at each threshold" + "; dashed lines are the published scores" * with_published
    axes.set(xlabel="Threshold", ylabel="Minimum F1", title=title)
    axes.legend()
    return figure


def flow(counts: list[list[int]], title: str) -> Figure:
    shares = np.array(counts) / np.sum(counts)
    figure, (axes,) = panels(1, 6.4, 3.6)
    tops = [np.r_[0, (sums + 0.1).cumsum()[:-1]] for sums in (shares.sum(1), shares.sum(0))]
    sides = {-0.03: ("Recite[5]", "Reconstruct", "Recollect[5]"), 1.03: ("Guess", "Recall")}
    for axis, (x, names) in enumerate(sides.items()):
        for name, top, total in zip(names, tops[axis], np.sum(counts, 1 - axis), strict=True):
            axes.text(
                x, top + total / np.sum(counts) / 2, f"{name}: {total:,}", ha=("right", "left")[axis], va="center"
            )
    along = np.linspace(0, 1, 50)
    for (older, newer), share in np.ndenumerate(shares):
        edge = tops[0][older] + (tops[1][newer] - tops[0][older]) * along**2 * (3 - 2 * along)
        axes.fill_between(
            along, edge, edge + share, color=(GUESS_COLOUR, RECALL_COLOUR)[newer], alpha=0.65, linewidth=0
        )
        tops[0][older] += share
        tops[1][newer] += share
    axes.set(ylim=(1.25, -0.05), title=f"Memorized windows of {title}")
    axes.set_axis_off()
    return figure
