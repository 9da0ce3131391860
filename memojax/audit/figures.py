"""The figures of an audit."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from memojax.audit.records import Band
from memojax.report.section import Row
from memojax.report.style import GUESS_COLOUR, RECALL_COLOUR, Figure, panels, visible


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
        xlabel="Copies of the suffix in the corpus (windows tested)",
        ylabel="Share of windows",
        title=visible(title),
        ylim=(0, None),
    )
    axes.tick_params("x", labelsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    return figure


def trend(rows: list[Row]) -> Figure:
    """Plots the share of the records and of the secrets that comes out verbatim, with a point for each checkpoint."""
    figure, (axes,) = panels(1, 7, 3.8)
    for label, part, whole in (("Records", "verbatim", "records"), ("Secrets", "secrets_verbatim", "secrets")):
        if all(row[whole] for row in rows):
            axes.plot([row[part] / row[whole] for row in rows], marker="o", label=label)
    labelled = range(0, len(rows), len(rows) // 13 + 1)  # There is room for about a dozen names.
    axes.set_xticks(labelled, [visible(rows[index]["model"])[-24:] for index in labelled], rotation=30, ha="right")
    axes.set(ylabel="Share that comes out verbatim", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure
