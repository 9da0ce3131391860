"""One model under one seed: where the study keeps its files, and the windows that it has selected."""

import copy
import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data.table import Samples
from memojax.runs import sheets
from memojax.runs.models import Model
from memojax.shapes import Shape
from memojax.study.records import EXTRACT, Extracted
from memojax.study.store import Store
from memojax.study.taxonomy.selector import SIDES, Selection
from memojax.study.taxonomy.taxonomy import Taxonomy

CONFUSIONS = "confusions.json"  # among the figures


@dataclasses.dataclass
class Trial:
    model: Model
    shape: Shape
    repeat: int = 0  # Repeats count from 0, and the first is the study itself.

    def __post_init__(self) -> None:
        root = self.model.root
        self._seeded = root / "repeats" / str(self.repeat) if self.repeat else root
        self.selection, self.predictions = self._seeded / "selection.parquet", self._seeded / "predictions.parquet"
        self.attention, self.ranking = root / "attention", root / "ranking.csv"
        self.controls, self.examples = root / "controls.csv", root / "examples.json"

    def checkpoint(self, taxonomy: Taxonomy, epoch: int) -> Path:
        return self._seeded / "checkpoints" / taxonomy.slug / f"epoch-{epoch}"

    def epochs_saved(self, taxonomy: Taxonomy) -> list[int]:
        found = self.checkpoint(taxonomy, 0).parent.glob("epoch-*")
        return sorted(int(path.name.removeprefix("epoch-")) for path in found)

    def delta(self, taxonomy: Taxonomy, control: str = "") -> Path:
        return self.model.root / "localization" / control / f"{taxonomy.slug}.npz"

    def control_predictions(self, control: str) -> Path:
        """Returns the folder that has a control's predictions, in a file for each taxonomy."""
        return self.model.root / "controls" / control.replace(" ", "-")

    def store(self) -> Store:
        return Store(self.attention, self.model.record.layers, self.shape)

    def selections(self) -> "Selections":
        return Selections(self.selection)

    @property
    def skipped(self) -> dict[str, str]:
        """The taxonomies that could not be filled, and why."""
        return (EXTRACT.of(self.model) or Extracted()).skipped_in(self.repeat)


class Side(NamedTuple):
    ids: list
    labels: np.ndarray


class Selections:
    """selection.parquet, which says which windows each taxonomy trains and is evaluated on."""

    def __init__(self, path: Path) -> None:
        self._table = sheets.read_table(path) if path.exists() else None
        self._names = set() if self._table is None else set(pc.unique(self._table["taxonomy"]).to_pylist())

    def __contains__(self, taxonomy: Taxonomy) -> bool:
        return taxonomy.name in self._names

    def ids(self) -> list:
        """Returns the id of each selected window once."""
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
