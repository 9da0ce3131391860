"""The figures of an audit."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from memojax.audit.rates import Band
from memojax.report.style import COLOURS, panels, visible


def by_duplicates(bands: list[Band], title: str) -> Figure:
    figure, (axes,) = panels(1, 7, 3.8)
    names, base = [f"{band.duplicates}\n({band.tested:,})" for band in bands], np.zeros(len(bands))
    for kind, colour in {"Recall": COLOURS[2], "Guess": COLOURS[1], "near misses": "#bbbbbb"}.items():
        shares = np.array([band.rates[kind].share for band in bands])
        axes.bar(names, shares, bottom=base, color=colour, label=kind)
        base = base + shares
    axes.set(
        xlabel="Copies of the suffix in the corpus (windows tested)",
        ylabel="Share of windows",
        title=visible(title),
        ylim=(0, None),
    )
    axes.tick_params(axis="x", labelsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    return figure
