"""A run folder, opened for reading."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from memojax.errors import UserError, reading
from memojax.heads import across
from memojax.report import summary
from memojax.report.contents import Contents, ModelContents
from memojax.shapes import Suffixes
from memojax.study import sheets
from memojax.study.folder import ModelPaths, RunFolder
from memojax.study.probe.triangle import unpack
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_LISTED = 50  # rows of an audit's tables that a report shows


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
        return [names[id_] for id_ in dict.fromkeys([*self.record["config"].get("model", ()), *names]) if id_ in names]

    @property
    def ranking(self) -> pa.Table:
        """Pooled over the models."""
        return sheets.read_csv(_made_by("train", self._folder.ranking))

    def model_ranking(self, model: str | None = None) -> pa.Table:
        return sheets.read_csv(_made_by("train", self._paths(model).ranking))

    def samples(self, model: str | None = None) -> pa.Table:
        return _read_table(_made_by("label", self._paths(model).samples))

    def selection(self, model: str | None = None, repeat: int = 0) -> pa.Table:
        return _read_table(_made_by("extract", self._paths(model, repeat).selection))

    def predictions(self, model: str | None = None, repeat: int = 0) -> pa.Table:
        return _read_table(_made_by("train", self._paths(model, repeat).predictions))

    def controls(self, model: str | None = None) -> pa.Table:
        return sheets.read_csv(_made_by("run --controls", self._paths(model).controls))

    def heads(self, model: str | None = None) -> pa.Table:
        return sheets.read_csv(_made_by("heads", self._paths(model).heads))

    def icl(self, model: str | None = None) -> pa.Table:
        return sheets.read_csv(_made_by("heads --documents=PATH", self._paths(model).icl))

    def ablation(self, model: str | None = None) -> pa.Table:
        return sheets.read_csv(_made_by("ablate", self._paths(model).ablation))

    def audit(self, model: str | None = None, table: str = "passages") -> pa.Table:
        """`passages`, `near_misses`, `documents` or `windows`."""
        return _read_table(_made_by("scan --corpus=PATH", self._paths(model).audit(table)))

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
        self, model: str | None = None, taxonomy: str | None = None, control: str = ""
    ) -> Float[np.ndarray, "class layer query key"]:
        """Classes are in the order of the taxonomy's name. The default taxonomy is the one localized last."""
        name = taxonomy or self.record["models"][self._name(model)].get("localized", "Non-Memo, Guess, Others")
        return read_arrays(_made_by("localize", self._paths(model).delta(parse_taxonomy(name), control)))["delta"]

    def summary(self) -> str:
        """What the command prints at its end."""
        return summary.describe(self.path, self.contents())

    def contents(self) -> Contents:
        """All that the summary and the report show."""
        models = list(map(self._model_contents, self.models))
        snapshots = [
            across.Snapshot(one.entry["id"], one.name, one.heads, one.entry["heads"]["prompt_loss"])
            for one in models
            if one.heads is not None
        ]
        runs, confusions = across.training_runs(snapshots), self._folder.confusions
        return Contents(
            self.record,
            models,
            _rows(self._folder.ranking),
            sheets.read_json(confusions) if confusions.exists() else {"pooled": {}, "models": {}},
            across.by_depth(runs),
            across.followed(runs) if runs else [],
        )

    def _model_contents(self, name: str) -> ModelContents:
        entry, paths = self.record["models"][name], self._paths(name)
        found = ModelContents(name, entry, _rows(paths.controls), _rows(paths.icl), _rows(paths.ablation))
        if "localized" in entry and paths.delta(taxonomy := parse_taxonomy(entry["localized"])).exists():
            found.taxonomy = taxonomy
            kinds = {self.record["frozen"]["localize"]["gradients"]: ""}
            kinds |= {kind: kind for kind in ("guided", "plain", "random") if paths.delta(taxonomy, kind).exists()}
            found.deltas = {kind: self.delta(name, control=control) for kind, control in kinds.items()}
        if paths.examples.exists():
            stored = sheets.read_json(paths.examples)
            found.examples, found.flow = stored["examples"], stored["flow"]
        if paths.heads.exists() and paths.pattern.exists():
            found.heads, found.pattern = self.heads(name), read_arrays(paths.pattern)["pattern"]
        for table in ("passages", "near_misses", "documents") if "audit" in entry else ():
            found.listings[table] = _first_distinct(self.audit(name, table))
        return found

    def _paths(self, model: str | None, repeat: int = 0) -> ModelPaths:
        return self._folder.model(self._name(model), repeat)

    def _name(self, model: str | Path | None) -> str:
        studied = [name for name in self.models if "rows" in self.record["models"][name]] or self.models
        if model is None and len(studied) == 1:
            return studied[0]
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


def _rows(path: Path) -> list[dict[str, Any]]:
    return sheets.read_csv(path).to_pylist() if path.exists() else []


def _first_distinct(listing: pa.Table) -> list[dict[str, Any]]:
    """Copies of one passage would crowd out the others."""
    rows: dict[str, dict[str, Any]] = {}
    for row in (row for batch in listing.to_batches(_LISTED) for row in batch.to_pylist()):
        rows.setdefault(row.get("text") or f"{row['file']} {row.get('token_offset')}", row)
        if len(rows) == _LISTED:
            break
    return list(rows.values())


def _read_table(path: Path) -> pa.Table:
    with reading(path):
        return pq.read_table(path)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as stored:
        return dict(stored)


def open_run(path: str | Path) -> Study:
    folder = RunFolder(path)
    if not folder.exists:
        raise UserError(f"{path} is not a run folder: it has no run.json")
    return Study(folder)
