"""The figures of the CMR paper. A head is a row of heads.csv."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.rcsetup import cycler

from memojax.heads import cmr
from memojax.heads.cmr.fitting import CMR_LIKE, FIT_LAGS
from memojax.heads.cmr.table import GRID_POINTS
from memojax.heads.prompt import WORDS
from memojax.report.section import Row, grouped
from memojax.report.style import COLOURS, Figure, column, label_layers, panels, plain_logarithms, visible

_TITLES = {
    "cmr_distance": "CMR distance",
    "matching": "Matching score",
    "copying": "Copying score",
    "inverse_temperature": "Inverse temperature",
    "beta_enc": "\u03b2 enc",
    "beta_rec": "\u03b2 rec",
    "gamma_ft": "\u03b3 FT",
}
_SHOWN_CRPS = ((1, 1, 0), (0.7, 0.7, 0), (0.7, 0.7, 0.5), (0.7, 0.7, 1), (0.4, 0.7, 0.3), (0.7, 0, 0))
# The values of beta_enc and of beta_rec that studies have fitted to people, as the CMR paper collects them.
_PEOPLE: dict = {
    "Sederberg 2008": (0.627, 0.627),
    "Polyn 2009": ((0.745, 0.621), (0.36, 0.179)),
    "Lohnas 2015": ((0.481, 0.182, 0.635), (0.329, 0.754, 0.937)),
    "Zhang 2023": (0.79, 0.59),
}


def _heatmap(axes: Axes, shares: np.ndarray, label: str, **options: Any) -> None:
    """Draws values from 0 to 1, with a colour bar."""
    axes.figure.colorbar(axes.imshow(shares, "Blues", vmin=0, vmax=1, **options), label=label)


def matching_map(scores: np.ndarray, title: str) -> Figure:
    """Draws the matching scores [layer, head]."""
    figure, (axes,) = panels(1, 5.6, 4.4)
    _heatmap(axes, scores, "Matching score", aspect="auto")
    axes.set(xlabel="Head", title=title)
    axes.locator_params("x", integer=True)
    label_layers(axes.yaxis)
    return figure


def pattern(attention: np.ndarray, title: str) -> Figure:
    """Draws one head's attention on the prompt, with lines where the second list begins."""
    figure, (axes,) = panels(1, 5.6, 4.6)
    _heatmap(axes, attention, "Attention", interpolation="none")
    for line in (axes.axhline, axes.axvline):
        line(WORDS + 0.5, color="grey", linewidth=0.5)
    axes.set(xlabel="Key", ylabel="Query", title=f"{title} on the list and its repeat")
    return figure


def lag_curves(heads: list[Row], title: str) -> Figure:
    """Draws each head's lag curve with CMR's fit to it."""
    figure, grid = panels(len(heads), 3.3, 2.7)
    for axes, head in zip(grid, heads, strict=True):
        label, distance, curve, errors, fit = head["choice"]
        axes.errorbar(FIT_LAGS, curve, errors, fmt="o", markersize=4, label="Head")
        axes.plot(FIT_LAGS, fit, label="CMR")
        axes.set(xlabel="Lag", title=f"{label}: matching {head['matching']:.2f}, distance {distance:.3f}")
    grid[0].set_ylabel("Attention score, less its mean")
    grid[0].legend()
    figure.suptitle(title)
    return figure


def distances(heads: list[Row], title: str) -> Figure:
    """Plots each head's CMR distance against its matching score, and against the distance of the best Gaussian."""
    figure, (left, right) = panels(2, 4.4, 3.8, sharey=True)
    cmr_distances = column(heads, "cmr_distance").clip(1e-4)
    dots = left.scatter(
        column(heads, "matching"), cmr_distances, 14, column(heads, "copying"), cmap="coolwarm", vmin=-1, vmax=1
    )
    figure.colorbar(dots, label="Copying score")
    left.axhline(CMR_LIKE, color="grey", linestyle=":")
    left.set(xlabel="Matching score", ylabel="CMR distance", yscale="log", title=title)
    right.scatter(column(heads, "gaussian_distance").clip(1e-4), cmr_distances, 10)
    right.plot((1e-3, 1), (1e-3, 1), ":", color="grey")
    right.set(xlabel="Distance of the best Gaussian", xscale="log", title="Below the line, CMR fits better")
    plain_logarithms(left.yaxis)
    plain_logarithms(right.xaxis)
    return figure


def crps() -> Figure:
    """Draws CMR's CRP at six points of the shipped table."""
    figure, grid = panels(len(_SHOWN_CRPS), 3, 2.4, sharex=True)
    means, errors = np.reshape(cmr.shipped_table(), (2, len(GRID_POINTS), -1))
    for axes, point in zip(grid, _SHOWN_CRPS, strict=True):
        row = np.equal(GRID_POINTS, point).all(1).argmax()
        axes.errorbar(cmr.LAGS, means[row], errors[row], fmt="o-", markersize=3)
        axes.set_title("\u03b2 enc {}, \u03b2 rec {}, \u03b3 FT {}".format(*point), fontsize=9)
    figure.supxlabel("Lag", fontsize=10)
    figure.supylabel("Conditional response probability", fontsize=10)
    return figure


def depth(rows: list[Row]) -> Figure:
    """Draws the share of CMR-like heads by depth, for the last model of each run in heads_by_depth.csv."""
    figure, (axes,) = panels(1, 6.4, 4)
    for model, layers in grouped(rows, "model").items():
        if model == layers[0]["run"]:
            axes.plot(column(layers, "depth"), column(layers, "cmr_like"), "o-", markersize=4, label=visible(model))
    axes.set(xlabel="Depth", ylabel="CMR-like heads", ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.0%}")
    axes.legend()
    return figure


def training(steps: dict[int, list[Row]], title: str) -> Figure:
    """Draws one training run's loss and CMR-like heads, given its rows of heads_by_depth.csv at each step."""
    figure, (left, right) = panels(2, 4.6, 3.6)
    left.plot(list(steps), [layers[0]["prompt_loss"] for layers in steps.values()], "o-")
    left.set(xlabel="Step", ylabel="Loss on the prompt", title=title)
    shares = np.transpose([column(layers, "cmr_like") for layers in steps.values()])
    _heatmap(right, shares, "Share of CMR-like heads", aspect="auto", origin="lower")
    right.set_xticks(range(len(steps)), [f"{step:,}" for step in steps], rotation=45)
    right.locator_params("x", nbins=8)
    right.set_xlabel("Step")
    label_layers(right.yaxis)
    return figure


def followed(groups: dict[str, list[Row]]) -> Figure:
    """Draws a panel for each measure, with a line over the steps for each group of heads_followed.csv."""
    figure, grid = panels(len(_TITLES), 3, 2.7, columns=4)
    for axes, (name, title) in zip(grid, _TITLES.items(), strict=True):
        axes.set_prop_cycle(cycler(linestyle=("-", "--", ":")) * cycler(color=COLOURS))
        for group, rows in groups.items():
            axes.errorbar(
                column(rows, "step"), column(rows, name), column(rows, f"{name}_sem"), marker=".", label=group
            )
        axes.set(xlabel="Step", title=title)
        axes.locator_params("x", nbins=3)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    return figure


def beside_humans(groups: list[Row]) -> Figure:
    """Plots the two rates of drift that were fitted to each group of heads, among those fitted to people."""
    figure, (axes,) = panels(1, 7.4, 4.4)
    for index, group in enumerate(groups):
        x, y, x_sem, y_sem = (column([group], f"beta_{name}") for name in ("enc", "rec", "enc_sem", "rec_sem"))
        axes.errorbar(x, y, y_sem, x_sem, fmt="os^"[index // len(COLOURS) % 3], label=f"{group['group']} (mean, SEM)")
    for marker, (study, points) in zip("x+*1", _PEOPLE.items(), strict=True):
        axes.plot(*points, marker, color="black", label=f"People: {study}")
    axes.set(xlabel="\u03b2 enc", ylabel="\u03b2 rec", xlim=(0, 1.03), ylim=(-0.03, 1.03))
    figure.legend(loc="outside right center", fontsize=8)
    return figure


def in_context(rows: list[Row], title: str) -> Figure:
    """Draws icl.csv: a bar for each of its three conditions, and a dot for each random draw."""
    figure, (axes,) = panels(1, 5.6, 3.8)
    conditions, draws = rows[:3], rows[3:]
    names = "Intact", "Without\nCMR-like heads", "Without\nrandom heads"
    axes.bar(names, column(conditions, "mean"), yerr=column(conditions, "sem"), color=COLOURS)
    axes.plot([2.2] * len(draws), column(draws, "mean"), "k.", label="Each draw")
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(ylabel="In-context score (lower is better), SEM", title=title)
    axes.legend()
    return figure
