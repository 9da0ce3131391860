"""The figures of an audit."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from memojax.audit.records import Band
from memojax.report.section import Row
from memojax.report.style import GUESS_COLOUR, RECALL_COLOUR, Figure, column, panels, visible


def by_duplicates(bands: list[Band], title: str) -> Figure:
    """Stacks the shares of Recall, Guess and near misses, with a bar for each band of duplicate counts."""
    figure, (axes,) = panels(1, 7, 3.8)
    names = [f"{band.duplicates}\n({band.tested:,})" for band in bands]
    bottom = np.zeros(len(bands))
    for kind, colour in {"Recall": RECALL_COLOUR, "Guess": GUESS_COLOUR, "near misses": "#bbbbbb"}.items():
        shares = [band.rates[kind].share for band in bands]
        axes.bar(names, shares, bottom=bottom, color=colour, label=kind)
        bottom = bottom + shares
    axes.set(
        xlabel="Times that the window's text stands in the corpus (windows tested)",
        ylabel="Share of windows",
        title=visible(title),
        ylim=(0, None),
    )
    axes.tick_params("x", labelsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    return figure


def trend(trainings: dict[str, list[Row]]) -> Figure:
    """Plots the share of the records that leak at each step, with a line for each training."""
    figure, (axes,) = panels(1, 7, 3.8)
    for name, rows in trainings.items():
        axes.plot(column(rows, "step"), column(rows, "flagged") / column(rows, "records"), "o-", label=visible(name))
    axes.set(xlabel="Step of training", ylabel="Share of the records that leak", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure
