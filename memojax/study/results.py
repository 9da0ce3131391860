"""A run folder, opened for reading."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from jaxtyping import Float

from memojax.attention.store import Store
from memojax.attention.triangle import unpack
from memojax.errors import UserError
from memojax.report import summary
from memojax.shapes import Suffixes
from memojax.study.folder import ModelPaths, RunFolder
from memojax.study.scoring import RANKING_COLUMNS
from memojax.taxonomy.taxonomy import parse_taxonomy


class Study:
    """Tables come as `pyarrow.Table`. A `model` is its id or its folder's name; with one model it may be None."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: Path = folder.root
        self.record: dict[str, Any] = folder.record
        self._store = functools.cache(
            lambda name: Store(folder.model(name).attention, self.record["models"][name]["layers"])
        )

    @property
    def models(self) -> list[str]:
        """The names of the models' folders."""
        names = {entry["id"]: name for name, entry in self.record["models"].items()}
        return [names[id_] for id_ in self.record["config"].get("model", names)]

    @property
    def ranking(self) -> pa.Table:
        """Pooled over the models."""
        return _read_ranking(self._folder.ranking)

    def model_ranking(self, model: str | None = None) -> pa.Table:
        return _read_ranking(self._paths(model).ranking)

    def samples(self, model: str | None = None) -> pa.Table:
        return pq.read_table(_made_by("label", self._paths(model).samples))

    def selection(self, model: str | None = None) -> pa.Table:
        return pq.read_table(_made_by("extract", self._paths(model).selection))

    def predictions(self, model: str | None = None) -> pa.Table:
        return pq.read_table(_made_by("train", self._paths(model).predictions))

    def attention(
        self, model: str | None, sequence_ids: Iterable
    ) -> Float[np.ndarray, "window pooling layer query key"]:
        """Pooling 0 is the maximum over heads, and 1 the mean."""
        store = self._store(self._name(model))
        return unpack(store.read(store.rows(_plain(sequence_ids))))

    def greedy_suffixes(self, model: str | None, sequence_ids: Iterable) -> Suffixes:
        """The suffixes under which `attention` was taken."""
        store = self._store(self._name(model))
        return store.greedy_suffixes[store.rows(_plain(sequence_ids))]

    def delta(
        self, model: str | None = None, taxonomy: str | None = None
    ) -> Float[np.ndarray, "class layer query key"]:
        """Classes are in the order of the taxonomy's name. The default taxonomy is the one localized last."""
        name = taxonomy or self.record["models"][self._name(model)].get("localized", "Non-Memo, Guess, Others")
        with np.load(_made_by("localize", self._paths(model).delta(parse_taxonomy(name)))) as stored:
            return stored["delta"]

    def summary(self) -> str:
        """What the command prints at its end."""
        models = {name: self.record["models"][name] for name in self.models}
        profiles = {
            name: self.delta(name).mean((2, 3))
            for name, entry in models.items()
            if "localized" in entry and self._paths(name).delta(parse_taxonomy(entry["localized"])).exists()
        }
        ranking = self.ranking.to_pylist() if self._folder.ranking.exists() else []
        return summary.describe(self.path, self.record, models, ranking, profiles)

    def _paths(self, model: str | None) -> ModelPaths:
        return self._folder.model(self._name(model))

    def _name(self, model: str | Path | None) -> str:
        if model is None and len(self.models) == 1:
            return self.models[0]
        for name, entry in self.record["models"].items():
            if model is not None and (str(model) in (name, entry["id"]) or str(Path(model).resolve()) == entry["id"]):
                return name
        raise UserError(f"name one of the models of {self.path}: {', '.join(self.models)} (not {model!r})")


def _plain(ids: Any) -> list:
    return ids.to_pylist() if isinstance(ids, pa.Array | pa.ChunkedArray) else list(ids)


def _made_by(verb: str, path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} is not there yet; `memojax {verb}` makes it")
    return path


def _read_ranking(path: Path) -> pa.Table:
    options = pyarrow.csv.ConvertOptions(column_types=RANKING_COLUMNS, strings_can_be_null=True)
    return pyarrow.csv.read_csv(_made_by("train", path), convert_options=options)


def open_run(path: str | Path) -> Study:
    folder = RunFolder(path)
    if not folder.exists:
        raise UserError(f"{path} is not a run folder: it has no run.json")
    return Study(folder)
