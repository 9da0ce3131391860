"""The figure of knock-outs."""

import numpy as np

from memojax.report.section import Row, grouped
from memojax.report.style import COLOURS, Figure, column, errors, panels, visible

_TITLES = {"still_memorized": "Still memorized", "token_accuracy": "Token accuracy", "suffix_loss": "Suffix loss"}
_MOST_TICKS = 25


def knockouts(rows: list[Row], title: str) -> Figure:
    """Draws ablation.csv but for single heads, in a panel for each measure and class. Grey bars span the draws."""
    classes = grouped([row for row in rows if not row["target"].startswith("head ")], "category")
    figure, grid = panels(len(_TITLES) * len(classes), 3.5, 2.3, len(classes), sharex=True, sharey="row")
    for place, (category, targets) in enumerate(classes.items()):
        grid[place].set_title(visible(category))
        places = range(len(targets))
        for axes, measure in zip(grid[place :: len(classes)], _TITLES, strict=True):
            least, mean, most = (column(targets, f"{measure}_random{end}") for end in ("_min", "", "_max"))
            axes.vlines(places, least, most, "#cccccc", linewidth=6)
            if np.isfinite(mean).any():
                axes.plot(mean, "_", color="#555555", label="Random draws: mean and range")
            values = column(targets, measure)
            axes.errorbar(
                places, values, errors(targets, measure), fmt="o", markersize=4, color=COLOURS[1], label="Target, 95%"
            )
            axes.set_ylabel(_TITLES[measure])
            axes.label_outer()
        axes.set_xticks(places, [row["name"][:24] for row in targets], rotation=90, fontsize=7)
        axes.locator_params("x", nbins=_MOST_TICKS)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(visible(title))
    return figure
