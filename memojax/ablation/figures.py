"""The figure of knock-outs."""

import numpy as np

from memojax.report.section import Row, grouped
from memojax.report.style import COLOURS, Figure, column, errors, panels, visible


def knockouts(rows: list[Row], title: str) -> Figure:
    """Draws a column of panels for each class. Grey bars span the random draws."""
    classes = grouped([row for row in rows if not row["target"].startswith("head ")], "category")
    measures = {"still_memorized": "Still memorized", "token_accuracy": "Token accuracy", "suffix_loss": "Suffix loss"}
    figure, grid = panels(len(measures) * len(classes), 3.5, 2.3, columns=len(classes), sharex=True, sharey="row")
    for index, axes in enumerate(grid):
        (name, label), (category, own) = (
            list(measures.items())[index // len(classes)],
            list(classes.items())[index % len(classes)],
        )
        places, every = np.arange(len(own)), -(-len(own) // 13)
        axes.vlines(
            places, column(own, f"{name}_random_min"), column(own, f"{name}_random_max"), "#cccccc", linewidth=6
        )
        axes.plot(places, column(own, f"{name}_random"), "_", color="#555555", label="Random draws: mean and range")
        axes.errorbar(
            places, column(own, name), errors(own, name), fmt="o", markersize=4, color=COLOURS[1], label="Target, 95%"
        )
        axes.set_xticks(
            places[::every], [row["name"][:20] for row in own[::every]], rotation=60, ha="right", fontsize=8
        )
        axes.set(title=visible(category) if index < len(classes) else "", ylabel="" if index % len(classes) else label)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(visible(title))
    return figure
