"""selection.parquet: which windows each taxonomy trains and is evaluated on."""

import copy
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memojax.data.table import Samples
from memojax.errors import reading
from memojax.study.taxonomy.selection import SIDES, Selection
from memojax.study.taxonomy.taxonomy import Taxonomy


class Side(NamedTuple):
    ids: list
    labels: np.ndarray


class Selections:
    def __init__(self, path: Path) -> None:
        with reading(path):
            self._table = pq.read_table(path) if path.exists() else None
        self._names = set() if self._table is None else set(pc.unique(self._table["taxonomy"]).to_pylist())

    def __contains__(self, taxonomy: Taxonomy) -> bool:
        return taxonomy.name in self._names

    def ids(self) -> list:
        """Of all selected windows, each once."""
        return [] if self._table is None else pc.unique(self._table["sequence_id"]).to_pylist()

    def side(self, taxonomy: Taxonomy, side: str) -> Side:
        assert self._table is not None
        rows = self._table.filter((pc.field("taxonomy") == taxonomy.name) & (pc.field("side") == side))
        return Side(rows["sequence_id"].to_pylist(), np.array(pc.index_in(rows["class"], pa.array(taxonomy.classes))))

    def relabelled(self, taxonomy: Taxonomy, labels: dict) -> Self:
        """Returns one taxonomy's selection with another class index for each id."""
        assert self._table is not None
        other, rows = copy.copy(self), self._table.filter(pc.field("taxonomy") == taxonomy.name)
        classes = pa.array(taxonomy.classes).take([labels[id_] for id_ in rows["sequence_id"].to_pylist()])
        other._table = rows.set_column(rows.column_names.index("class"), "class", classes)
        return other

    def extended(self, samples: Samples, selections: dict[Taxonomy, Selection]) -> pa.Table:
        added = [
            pa.table(
                {
                    "taxonomy": pa.repeat(taxonomy.name, len(selection.rows)),
                    "class": pa.array(taxonomy.classes).take(selection.classes),
                    "side": pa.array(SIDES).take(selection.sides),
                    "sequence_id": samples.ids.take(selection.rows),
                }
            )
            for taxonomy, selection in selections.items()
        ]
        return pa.concat_tables(added if self._table is None else [self._table, *added])
