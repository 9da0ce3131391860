"""What a run folder has to show, as plain values. What it lacks is empty."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from memojax.study.taxonomy.taxonomy import Taxonomy

Row = dict[str, Any]


@dataclasses.dataclass
class ModelContents:
    name: str
    entry: dict[str, Any]  # in run.json
    controls: list[Row]
    icl: list[Row]
    ablation: list[Row]
    taxonomy: Taxonomy | None = None  # the localized one
    deltas: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the study's own first, then its controls
    examples: list[Row] = dataclasses.field(default_factory=list)
    flow: list[list[int]] = dataclasses.field(default_factory=list)
    heads: pa.Table | None = None
    pattern: np.ndarray | None = None
    listings: dict[str, list[Row]] = dataclasses.field(default_factory=dict)  # the first rows of an audit's tables


@dataclasses.dataclass
class Contents:
    record: dict[str, Any]
    models: list[ModelContents]
    ranking: list[Row]
    confusions: dict[str, Any]
    by_depth: list[Row]
    followed: list[Row]

    @property
    def scored(self) -> list[Row]:
        return [row for row in self.ranking if not row["skipped"]]


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups
