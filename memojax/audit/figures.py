"""The figures of an audit."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from memojax.audit.records import Band
from memojax.report.section import Row
from memojax.report.style import GUESS_COLOUR, RECALL_COLOUR, Figure, panels, visible


def by_duplicates(bands: list[Band], title: str) -> Figure:
    figure, (axes,) = panels(1, 7, 3.8)
    names, base = [f"{band.duplicates}\n({band.tested:,})" for band in bands], np.zeros(len(bands))
    for kind, colour in {"Recall": RECALL_COLOUR, "Guess": GUESS_COLOUR, "near misses": "#bbbbbb"}.items():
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


def trend(rows: list[Row]) -> Figure:
    figure, (axes,) = panels(1, 7, 3.8)
    names = [visible(row["model"])[-24:] for row in rows]
    for label, part, whole in (("Records", "verbatim", "records"), ("Secrets", "secrets_verbatim", "secrets")):
        if all(row[whole] for row in rows):
            axes.plot([row[part] / row[whole] for row in rows], marker="o", label=label)
    every = -(-len(rows) // 12)
    axes.set_xticks(range(0, len(rows), every), names[::every], rotation=30, ha="right")
    axes.set(ylabel="Share that comes out verbatim", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure
