"""Heads across model sizes and across training."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from memojax.heads.cmr.fitting import CMR_LIKE
from memojax.heads.survey import PARAMETERS, ranked
from memojax.runs.models import STEP, step_of

TOP_COUNTS = (20, 50, 100, 200)
MEASURES = ("cmr_distance", "matching", "copying", *PARAMETERS)
# (beta_enc, beta_rec) fitted to people, as the CMR paper collects them.
HUMANS = {
    "Sederberg 2008": [(0.627, 0.627)],
    "Polyn 2009": [(0.745, 0.36), (0.621, 0.179)],
    "Lohnas 2015": [(0.481, 0.329), (0.182, 0.754), (0.635, 0.937)],
    "Zhang 2023": [(0.79, 0.59)],
}

Row = dict[str, Any]


class Snapshot(NamedTuple):
    id: str
    name: str
    heads: pa.Table
    prompt_loss: float

    @property
    def step(self) -> int | None:
        return step_of(self.id)


def training_runs(snapshots: Sequence[Snapshot]) -> list[list[Snapshot]]:
    """Models of one shape whose names differ only in a step are one run, in order. Any other stands alone."""
    runs: dict[tuple, list[Snapshot]] = {}
    for one in snapshots:
        key = STEP.sub("", one.id), one.step is None, one.heads["label"][-1].as_py()
        runs.setdefault(key, []).append(one)
    return [sorted(run, key=lambda one: one.step or 0) for run in runs.values()]


def _column(table: pa.Table, name: str) -> np.ndarray:
    return np.array(table[name], np.float64)


def by_depth(runs: list[list[Snapshot]]) -> list[Row]:
    rows = []
    for run in runs:
        for one in run:
            layers = one.heads["layer"][-1].as_py() + 1
            shares = (_column(one.heads, "cmr_distance") < CMR_LIKE).reshape(layers, -1).mean(1)
            rows += [
                {"run": run[-1].name, "model": one.name, "step": one.step, "prompt_loss": one.prompt_loss}
                | {"layer": layer, "depth": layer / layers, "cmr_like": float(share)}
                for layer, share in enumerate(shares)
            ]
    return rows


def _summary(tables: list[pa.Table]) -> Row:
    row: Row = {"heads": sum(map(len, tables))}
    for name in MEASURES:
        values = np.concatenate([_column(table, name) for table in tables])
        values = values[np.isfinite(values)]
        row[name] = float(values.mean()) if values.size else None
        row[f"{name}_sem"] = float(values.std(ddof=1) / np.sqrt(values.size)) if values.size > 1 else None
        if name in PARAMETERS:
            row[f"{name}_min"], row[f"{name}_max"] = (values.min(), values.max()) if values.size else (None, None)
    return row


def _follow(group: str, runs: list[list[Snapshot]], chosen: list[np.ndarray]) -> list[Row]:
    """Follows the same heads through each step that all their runs have. The `final` row has each run's last step."""
    held = [(run, rows) for run, rows in zip(runs, chosen, strict=True) if rows.size]
    if not held:
        return []
    steps = set.intersection(*({one.step for one in run if one.step is not None} for run, _ in held))
    moments: dict[Any, list[Snapshot]] = {
        step: [next(one for one in run if one.step == step) for run, _ in held] for step in sorted(steps)
    }
    moments[None] = [run[-1] for run, _ in held]
    return [
        {"group": group, "step": step, "final": step is None}
        | _summary([one.heads.take(rows) for one, (_, rows) in zip(snapshots, held, strict=True)])
        for step, snapshots in moments.items()
    ]


def followed(runs: list[list[Snapshot]]) -> list[Row]:
    """Groups of heads are chosen at the last checkpoints, and each head keeps its place in its group."""
    rows = []
    for run in runs:
        cmr_like = np.flatnonzero(_column(run[-1].heads, "cmr_distance") < CMR_LIKE)
        rows += _follow(f"CMR-like in {run[-1].name}", [run], [cmr_like])
    pooled = pa.concat_tables([run[-1].heads.select(MEASURES) for run in runs])
    starts = np.cumsum([0, *(len(run[-1].heads) for run in runs)])
    for by in ("cmr_distance", "matching"):
        order = ranked(pooled, by)
        for count in [count for count in TOP_COUNTS if count <= len(order)] or [len(order)]:
            top = order[:count]
            chosen = [top[(top >= start) & (top < end)] - start for start, end in itertools.pairwise(starts)]
            rows += _follow(f"top {count} by {by}", runs, chosen)
    return rows
