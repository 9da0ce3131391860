"""The figures of a study."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm

from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped
from memojax.report.style import (
    COLOURS,
    GUESS_COLOUR,
    RECALL_COLOUR,
    Figure,
    column,
    errors,
    label_layers,
    panels,
    visible,
)
from memojax.study.contents import GRADIENTS, Delta, to_layer_peaks
from memojax.study.probe.intervals import PROBE_SCORE
from memojax.study.published import SWEEP_MIN_F1
from memojax.study.taxonomy.families import SWEEP
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_LAYERS_IN_A_ROW = 12
# Non-Memo is grey, and no class of memorized text is green, which would read as good news.
_CLASS_COLOURS = ("#888888", GUESS_COLOUR, RECALL_COLOUR, *COLOURS[3:6])


def _wrapped(name: str) -> str:
    """Breaks a class's name into short lines."""
    text = visible(name).replace("-or-", "\nor ")
    return text.replace("[", "\n[") if len(name) > 14 else text


def layer_profile(deltas: dict[str, Delta], classes: Sequence[str], title: str) -> Figure:
    """Draws each class's mean Delta by layer, in a panel for each kind of gradients."""
    width, height = (6.4, 4) if len(deltas) == 1 else (3.8, 3.4)
    figure, grid = panels(len(deltas), width, height)
    for axes, (kind, delta) in zip(grid, deltas.items(), strict=True):
        axes.set_prop_cycle(color=_CLASS_COLOURS)
        axes.plot(delta.mean((2, 3)).T, "o-", markersize=4, label=[*map(visible, classes)])
        axes.set(title=GRADIENTS[kind], ylim=0)
        label_layers(axes.xaxis)
    grid[0].set_ylabel("Mean Delta")
    grid[0].legend()
    figure.suptitle(title)
    return figure


def delta_maps(delta: Delta, prefix: int, classes: Sequence[str], title: str) -> Figure:
    """Draws Delta with a row for each class and a column for each layer. Further layers go in further bands of rows.

    Each layer is scaled to its maximum over the classes, and shown with gamma 1/5.
    """
    layers = delta.shape[1]
    columns = min(layers, _LAYERS_IN_A_ROW)
    rows = len(classes) * len(range(0, layers, columns))
    figure = Figure((max(6, 1.6 * columns + 1.6), 1.6 * rows + 1), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    scaled = to_layer_peaks(delta)
    for index, layer in np.ndindex(len(classes), layers):
        band, place = divmod(layer, columns)
        axes = figure.add_subplot(grid[band * len(classes) + index, place], xticks=(), yticks=())
        image = axes.imshow(scaled[index, layer], "magma", PowerNorm(0.2, 0, 1), interpolation="nearest")
        for line in (axes.axhline, axes.axvline):
            line(prefix - 0.5, color="white", linewidth=0.4, alpha=0.6)
        if index == 0:
            axes.set_title(layer_label(layer))
        if place == 0:
            axes.set_ylabel(_wrapped(classes[index]))
    ticks = 0, 0.001, 0.01, 0.1, 1
    figure.colorbar(image, ax=figure.axes, shrink=0.6, ticks=ticks, format="%g", label="Share of the layer's peak")
    figure.suptitle(f"Delta in {title}")
    figure.supxlabel("Rows are queries and columns keys; the lines part prefix from suffix.", fontsize=9)
    return figure


def confusion(counts: list[list[int]], classes: Sequence[str], title: str) -> Figure:
    """Draws a confusion matrix, with each count and its share of the true class."""
    shares = counts / np.sum(counts, axis=1, keepdims=True)
    figure, (axes,) = panels(1, 1.1 * len(classes) + 2, len(classes) + 1.4)
    axes.imshow(shares, "Blues", vmin=0, vmax=1)
    for (true, predicted), share in np.ndenumerate(shares):
        colour = "white" if share > 0.55 else "black"
        axes.text(predicted, true, f"{share:.0%}\n{counts[true][predicted]:,}", ha="center", va="center", color=colour)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(range(len(classes)), map(_wrapped, classes))
    axes.set(xlabel="Predicted", ylabel="True", title=f"{title}\nall variants and epochs")
    return figure


def ranking(rows: list[Row], published: dict[str, float]) -> Figure:
    """Draws the CNNs', the probe's and any published minimum F1, in a panel for each number of classes."""
    by_classes = grouped(rows, "classes")
    height = 0.7 + (0.2 * len(rows) + 0.9) / len(by_classes)
    ratios = [len(alike) + 1 for alike in by_classes.values()]
    figure, grid = panels(len(by_classes), 8, height, columns=1, sharex=True, height_ratios=ratios)
    for axes, (classes, alike) in zip(grid, by_classes.items(), strict=True):
        places = np.arange(len(alike))
        names = [row["taxonomy"] for row in alike]
        scores = column(alike, "min_f1")
        axes.errorbar(scores, places, xerr=errors(alike, "min_f1"), fmt="o", markersize=4, label="CNNs")
        if PROBE_SCORE in alike[0]:
            probed = column(alike, PROBE_SCORE)
            axes.errorbar(probed, places + 0.3, xerr=errors(alike, PROBE_SCORE), fmt="ks", ms=3, label="Linear probe")
        if published:
            axes.plot([published.get(name, np.nan) for name in names], places, "x", color=COLOURS[1], label="Published")
        axes.axvline(1 / classes, color="grey", linestyle=":", label="Chance")
        labels = [visible(", ".join(parse_taxonomy(name).shown_classes[1:]))[:60] for name in names]
        axes.set_yticks(places, labels, fontsize=8)
        axes.set(xlim=(0, 1), ylim=(len(alike), -1), title=f"Non-Memo and {classes - 1} more")
    axes.set_xlabel("Minimum F1")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=8)
    return figure


def rouge_sweep(scored: dict[str, Row], with_published: bool) -> Figure:
    """Draws the minimum F1 against the ROUGE threshold that makes a Guess. `scored` has a row by taxonomy."""
    figure, (axes,) = panels(1, 6.4, 4)
    axes.set(xlabel="Threshold", ylabel="Minimum F1", title="Guess at each threshold")
    for colour, (label, line) in zip(COLOURS, SWEEP.items(), strict=False):
        thresholds = [threshold for threshold in line if line[threshold].name in scored]
        rows = [scored[line[threshold].name] for threshold in thresholds]
        if rows:
            scores = column(rows, "min_f1")
            axes.errorbar(
                thresholds, scores, errors(rows, "min_f1"), fmt="o-", color=colour, ms=4, elinewidth=0.6, label=label
            )
        if with_published:
            axes.plot(list(line), SWEEP_MIN_F1[label], "--", color=colour, linewidth=1)
            axes.set_title("Guess at each threshold; dashed lines are the published scores")
    axes.legend()
    return figure


def flow(counts: list[list[int]], title: str) -> Figure:
    """Draws a band from each class of the older taxonomy to Guess and to Recall, as wide as its count of windows."""
    figure, (axes,) = panels(1, 6.4, 3.6)
    gap = 0.1 * np.sum(counts)

    def stack(names: Sequence[str], totals: np.ndarray, x: float, align: str) -> np.ndarray:
        """Labels one side's classes, and returns the height at which each starts."""
        tops = np.cumsum(totals + gap) - totals - gap
        for name, top, total in zip(names, tops, totals, strict=True):
            axes.text(x, top + total / 2, f"{name}: {total:,}", ha=align, va="center")
        return tops

    left = stack(("Recite[5]", "Reconstruct", "Recollect[5]"), np.sum(counts, 1), -0.03, "right")
    right = stack(("Guess", "Recall"), np.sum(counts, 0), 1.03, "left")
    along = np.linspace(0, 1)
    for (older, newer), count in np.ndenumerate(counts):
        edge = left[older] + (right[newer] - left[older]) * along**2 * (3 - 2 * along)
        axes.fill_between(along, edge, edge + count, color=(GUESS_COLOUR, RECALL_COLOUR)[newer], alpha=0.65, lw=0)
        left[older] += count
        right[newer] += count
    axes.set(ylim=(12.5 * gap, -0.5 * gap), title=f"Memorized windows of {title}")
    axes.set_axis_off()
    return figure
