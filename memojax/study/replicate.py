"""One model under one seed: where the study keeps its files, and the windows that it has selected."""

import copy
import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.runs import csv_io
from memojax.runs.models import Model
from memojax.shapes import Shape
from memojax.study.records import EXTRACT, Extracted
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy

CONFUSIONS = "confusions.json"  # among the figures


@dataclasses.dataclass
class Replicate:
    """One model under one seed, and the paths of its files."""

    model: Model
    shape: Shape
    repeat: int = 0  # Repeats count from 0, and the first is the study itself.

    def __post_init__(self) -> None:
        root = self.model.root
        self._seed_root = root / f"repeats/{self.repeat}" if self.repeat else root
        self.selection = self._seed_root / "selection.parquet"
        self.predictions = self._seed_root / "predictions.parquet"
        self.attention = root / "attention"
        self.ranking = root / "ranking.csv"
        self.controls = root / "controls.csv"
        self.examples = root / "examples.json"

    def checkpoint(self, taxonomy: Taxonomy, epoch: int) -> Path:
        return self._seed_root / "checkpoints" / taxonomy.slug / f"epoch-{epoch}"

    def epochs_saved(self, taxonomy: Taxonomy) -> list[int]:
        found = self.checkpoint(taxonomy, 0).parent.glob("epoch-*")
        return sorted(int(path.name.removeprefix("epoch-")) for path in found)

    def delta(self, taxonomy: Taxonomy, control: str = "") -> Path:
        return self.model.root / "localization" / control / f"{taxonomy.slug}.npz"

    def control_predictions(self, control: str) -> Path:
        """Returns the folder that has a control's predictions, in a file for each taxonomy."""
        return self._seed_root / "controls" / control.replace(" ", "-")

    def store(self) -> Store:
        return Store(self.attention, self.model.record.layers, self.shape)

    def selections(self) -> "Selections":
        return Selections(self.selection)

    @property
    def skipped(self) -> dict[str, str]:
        """The taxonomies that could not be filled, and why."""
        return (EXTRACT.of(self.model) or Extracted()).skipped_in(self.repeat)


class Side(NamedTuple):
    """A taxonomy's windows for training or for evaluation, with the index of each one's class."""

    ids: list
    labels: np.ndarray


class Selections:
    """selection.parquet, which says which windows each taxonomy trains and is evaluated on."""

    def __init__(self, path: Path) -> None:
        empty = pa.table(dict.fromkeys(("taxonomy", "class", "side", "sequence_id"), pa.nulls(0)))
        self.table = csv_io.read_table(path) if path.exists() else empty
        self._names = self.table["taxonomy"].unique().to_pylist()

    def __contains__(self, taxonomy: Taxonomy) -> bool:
        return taxonomy.name in self._names

    def ids(self) -> list:
        """Returns the id of each selected window once."""
        return self.table["sequence_id"].unique().to_pylist()

    def side(self, taxonomy: Taxonomy, side: str) -> Side:
        """Returns the taxonomy's windows of the side "train" or "eval"."""
        rows = self.table.filter((pc.field("taxonomy") == taxonomy.name) & (pc.field("side") == side))
        return Side(rows["sequence_id"].to_pylist(), np.array(pc.index_in(rows["class"], pa.array(taxonomy.classes))))

    def relabelled(self, taxonomy: Taxonomy, labels: dict) -> Self:
        """Returns one taxonomy's selection with another class index for each id."""
        rows = self.table.filter(pc.field("taxonomy") == taxonomy.name)
        classes = [taxonomy.classes[labels[id_]] for id_ in rows["sequence_id"].to_pylist()]
        other = copy.copy(self)
        other.table = rows.drop_columns("class").append_column("class", [classes])
        return other
