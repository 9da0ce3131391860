"""Compares heads across model sizes and across training."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.heads.cmr.fitting import CMR_LIKE
from memojax.heads.records import Surveyed
from memojax.heads.survey import PARAMETERS, ranked
from memojax.report.section import Row
from memojax.runs.models import STEP, Model, step_of

TOP_COUNTS = (20, 50, 100, 200)
MEASURES = ("cmr_distance", "matching", "copying", *PARAMETERS)


class SurveyedModel(NamedTuple):
    """A model whose heads have been scored."""

    name: str
    model: Model
    facts: Surveyed
    heads: pa.Table  # heads.csv

    def cmr_like(self) -> np.ndarray:
        """Marks the CMR-like heads, as [layer, head]."""
        distances = np.array(self.heads["cmr_distance"])
        return distances.reshape(self.model.record.layers, -1) < CMR_LIKE


# The checkpoints of one training run, from the first to the last.
TrainingRun = list[SurveyedModel]
# One head's measures at each step of its training run. Those of the last step also stand under None.
HeadHistory = dict[int | None, Row]


def training_runs(surveyed: list[SurveyedModel]) -> list[TrainingRun]:
    """Groups the models of one shape whose names differ only in a step. Any other model is a run of its own."""
    runs: dict[tuple, TrainingRun] = {}
    for one in surveyed:
        key = STEP.sub("", one.model.id), step_of(one.model.id) is None, one.cmr_like().shape
        runs.setdefault(key, []).append(one)
    return [sorted(run, key=lambda one: step_of(one.model.id) or 0) for run in runs.values()]


def by_depth(runs: list[TrainingRun]) -> list[Row]:
    """Returns the rows of heads_by_depth.csv, which give the share of CMR-like heads in each layer of each model."""
    return [
        {
            "run": run[-1].name,
            "model": one.name,
            "step": step_of(one.model.id),
            "prompt_loss": one.facts.prompt_loss,
            "layer": layer,
            "depth": layer / one.model.record.layers,
            "cmr_like": share,
        }
        for run in runs
        for one in run
        for layer, share in enumerate(one.cmr_like().mean(1))
    ]


def followed(runs: list[TrainingRun]) -> list[Row]:
    """Returns the rows of heads_followed.csv, which sum up each group of heads at each step that all its heads have.

    The groups are chosen at the last checkpoints: each run's CMR-like heads, and the best heads of all runs together.
    A group's `final` row has each run's last step.
    """
    groups, pooled = {}, []
    for run in runs:
        histories = _histories(run)
        groups[f"CMR-like in {run[-1].name}"] = [histories[head] for head in np.flatnonzero(run[-1].cmr_like())]
        pooled += histories
    final = pa.Table.from_pylist([history[None] for history in pooled])
    for by in ("cmr_distance", "matching"):
        best_first = [pooled[head] for head in ranked(final, by)]
        counts = [count for count in TOP_COUNTS if count <= len(best_first)]
        for count in counts or [len(best_first)]:
            groups[f"top {count} by {by}"] = best_first[:count]
    return [
        {"group": name, "step": step, "final": step is None} | _summary([history[step] for history in group])
        for name, group in groups.items()
        if group
        for step in group[0]
        if all(step in history for history in group)
    ]


def _histories(run: TrainingRun) -> list[HeadHistory]:
    tables = {step_of(one.model.id): one.heads for one in run} | {None: run[-1].heads}
    rows = [table.select(MEASURES).to_pylist() for table in tables.values()]
    return [dict(zip(tables, head, strict=True)) for head in zip(*rows, strict=True)]


def _summary(heads: list[Row]) -> Row:
    """Returns each measure's mean over the heads and its standard error, and the range of each of CMR's parameters."""
    summary: Row = {"heads": len(heads)}
    for name in MEASURES:
        values = [head[name] for head in heads if head[name] is not None]
        summary[name] = np.mean(values) if values else None
        summary[f"{name}_sem"] = np.std(values, ddof=1) / len(values) ** 0.5 if len(values) > 1 else None
        if name in PARAMETERS:
            summary[f"{name}_min"] = min(values, default=None)
            summary[f"{name}_max"] = max(values, default=None)
    return summary
