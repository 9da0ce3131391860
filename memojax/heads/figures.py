"""The figures of the CMR paper."""

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from memojax.heads import cmr
from memojax.heads.across import HUMANS
from memojax.heads.cmr.fitting import CMR_LIKE, FIT_LAGS
from memojax.heads.cmr.table import GRID
from memojax.heads.prompt import WORDS
from memojax.report.section import Row, grouped
from memojax.report.style import COLOURS, Figure, column, label_layers, panels, plain_logarithms, visible

_NAMES = {"beta_enc": "\u03b2 enc", "beta_rec": "\u03b2 rec", "gamma_ft": "\u03b3 FT"}
_SHOWN_CRPS = ((1, 1, 0), (0.7, 0.7, 0), (0.7, 0.7, 0.5), (0.7, 0.7, 1), (0.4, 0.7, 0.3), (0.7, 0, 0))


def matching_map(heads: list[Row], title: str) -> Figure:
    figure, (axes,) = panels(1, 5.6, 4.4)
    scores = column(heads, "matching").reshape(heads[-1]["layer"] + 1, -1)
    figure.colorbar(axes.imshow(scores, cmap="Blues", vmin=0, vmax=1, aspect="auto"), label="Matching score")
    axes.set(xlabel="Head", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    label_layers(axes.yaxis)
    return figure


def pattern(attention: np.ndarray, title: str) -> Figure:
    figure, (axes,) = panels(1, 5.6, 4.6)
    figure.colorbar(axes.imshow(attention, cmap="Blues", vmin=0, vmax=1, interpolation="none"), label="Attention")
    for line in (axes.axhline, axes.axvline):
        line(WORDS + 0.5, color="grey", linewidth=0.5)
    axes.set(xlabel="Key", ylabel="Query", title=f"{title} on the list and its repeat")
    return figure


def lag_curves(heads: list[Row], title: str) -> Figure:
    figure, grid = panels(len(heads), 3.3, 2.7)
    for axes, head in zip(grid, heads, strict=True):
        curve, errors, fit = head["shown"]
        axes.errorbar(FIT_LAGS, curve, errors, fmt="o", markersize=4, label="Head")
        axes.plot(FIT_LAGS, fit, label="CMR")
        axes.set(
            xlabel="Lag", title=f"{head['label']}: matching {head['matching']:.2f}, distance {head['cmr_distance']:.3f}"
        )
    grid[0].set_ylabel("Attention score, less its mean")
    grid[0].legend()
    figure.suptitle(title)
    return figure


def distances(heads: list[Row], title: str) -> Figure:
    figure, (left, right) = panels(2, 4.4, 3.8, sharey=True)
    ours = column(heads, "cmr_distance").clip(1e-4)
    dots = left.scatter(
        column(heads, "matching"), ours, c=column(heads, "copying"), s=14, cmap="coolwarm", vmin=-1, vmax=1
    )
    figure.colorbar(dots, label="Copying score")
    left.axhline(CMR_LIKE, color="grey", linestyle=":")
    left.set(xlabel="Matching score", ylabel="CMR distance", yscale="log", title=title)
    right.scatter(column(heads, "gaussian_distance").clip(1e-4), ours, s=10)
    right.plot([1e-3, 1], [1e-3, 1], color="grey", linestyle=":")
    right.set(xlabel="Distance of the best Gaussian", xscale="log", title="Below the line, CMR fits better")
    plain_logarithms(left.yaxis)
    plain_logarithms(right.xaxis)
    return figure


def crps() -> Figure:
    figure, grid = panels(len(_SHOWN_CRPS), 3, 2.4, sharex=True)
    for axes, point in zip(grid, _SHOWN_CRPS, strict=True):
        place = tuple(abs(values - value).argmin() for values, value in zip(GRID, point, strict=True))
        axes.errorbar(cmr.LAGS, *(part[place] for part in cmr.shipped_table()), marker="o", markersize=3)
        axes.set_title(
            ", ".join(f"{name} {value}" for name, value in zip(_NAMES.values(), point, strict=True)), fontsize=9
        )
    figure.supxlabel("Lag", fontsize=10)
    figure.supylabel("Conditional response probability", fontsize=10)
    return figure


def depth(rows: list[Row]) -> Figure:
    figure, (axes,) = panels(1, 6.4, 4)
    for model, layers in grouped([row for row in rows if row["model"] == row["run"]], "model").items():
        axes.plot(column(layers, "depth"), column(layers, "cmr_like"), marker="o", markersize=4, label=visible(model))
    axes.set(xlabel="Depth", ylabel="CMR-like heads", ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def training(rows: list[Row]) -> Figure:
    """Draws one training run, given its rows by depth."""
    figure, (left, right) = panels(2, 4.6, 3.6)
    steps = grouped(rows, "step")
    left.plot(list(steps), [layers[0]["prompt_loss"] for layers in steps.values()], marker="o")
    left.set(xlabel="Step", ylabel="Loss on the prompt", title=rows[0]["run"])
    shares = np.array([column(layers, "cmr_like") for layers in steps.values()]).T
    figure.colorbar(
        right.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower"),
        label="Share of CMR-like heads",
    )
    every = -(-len(steps) // 8)
    right.set_xticks(range(0, len(steps), every), [f"{step:,}" for step in list(steps)[::every]], rotation=45)
    right.set(xlabel="Step")
    label_layers(right.yaxis)
    return figure


def followed(rows: list[Row]) -> Figure:
    measures = {"cmr_distance": "CMR distance", "matching": "Matching score", "copying": "Copying score"}
    measures |= {"inverse_temperature": "Inverse temperature", **_NAMES}
    figure, grid = panels(len(measures), 3, 2.7, columns=4)
    for axes, (name, label) in zip(grid, measures.items(), strict=True):
        for index, (group, own) in enumerate(grouped(rows, "group").items()):
            style = ("-", "--", ":")[index // len(COLOURS) % 3]
            axes.errorbar(
                column(own, "step"),
                column(own, name),
                column(own, f"{name}_sem"),
                linestyle=style,
                marker=".",
                label=group,
            )
        axes.set(xlabel="Step", title=label)
        axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    return figure


def beside_humans(rows: list[Row]) -> Figure:
    figure, (axes,) = panels(1, 7.4, 4.4)
    for index, row in enumerate(rows):
        x, y, x_sem, y_sem = (column([row], n) for n in ("beta_enc", "beta_rec", "beta_enc_sem", "beta_rec_sem"))
        axes.errorbar(x, y, y_sem, x_sem, fmt="os^"[index // len(COLOURS) % 3], label=f"{row['group']} (mean, SEM)")
    for marker, (study, points) in zip("x+*1", HUMANS.items(), strict=True):
        axes.plot(*np.transpose(points), marker, color="black", label=f"People: {study}")
    axes.set(xlabel=_NAMES["beta_enc"], ylabel=_NAMES["beta_rec"], xlim=(0, 1.03), ylim=(-0.03, 1.03))
    figure.legend(loc="outside right center", fontsize=8)
    return figure


def in_context(rows: list[Row], title: str) -> Figure:
    figure, (axes,) = panels(1, 5.6, 3.8)
    names = ["Intact", "Without\nCMR-like heads", "Without\nrandom heads"]
    axes.bar(names, column(rows[:3], "mean"), yerr=column(rows[:3], "sem"), color=COLOURS[:3])
    axes.plot([2.2] * len(rows[3:]), column(rows[3:], "mean"), "k.", label="Each draw")
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(ylabel="In-context score (lower is better), SEM", title=title)
    axes.legend()
    return figure
