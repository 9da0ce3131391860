"""A run folder, opened for reading."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from memojax.ablation import records as ablation_records
from memojax.ablation.section import section as ablation_section
from memojax.audit import records as audit_records
from memojax.audit.checkpoints import in_order
from memojax.audit.section import section as audit_section
from memojax.audit.verdict import read_audits
from memojax.errors import UserError
from memojax.heads import records as heads_records
from memojax.heads.section import section as heads_section
from memojax.report import summary
from memojax.report.section import Section, unmasked
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import Model
from memojax.shapes import Rows, Suffixes
from memojax.study.contents import read_contents
from memojax.study.job import StudyJob, shape_of
from memojax.study.probe.triangle import unpack
from memojax.study.records import LOCALIZE
from memojax.study.section import section as study_section
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, parse_taxonomy
from memojax.study.trial import Trial

if TYPE_CHECKING:
    from memojax.report.style import Figure


def sections(folder: RunFolder, given: Given | None = None) -> list[Section]:
    """Returns the part of the report of each product that has results in the folder."""
    audits = read_audits(folder, given or {})
    contents = read_contents(folder, audits.mask if audits else unmasked)
    return list(
        filter(None, (audit_section(audits), study_section(contents), ablation_section(folder), heads_section(folder)))
    )


class Study:
    """A run folder's results. Tables come as `pyarrow.Table`, and the repr is the summary.

    A `model` is named by its id or by its folder's name. It may be left out if the run has only one.
    """

    def __init__(self, folder: RunFolder, given: Given | None = None) -> None:
        self._folder, self._given = folder, given or {}
        self.path: Path = folder.root
        self.record: dict[str, Any] = folder.stored()
        self._store = functools.cache(lambda model: self._trial(model).store())

    @property
    def models(self) -> list[str]:
        """The names of the models' folders."""
        return [model.name for model in self._folder.models]

    @property
    def ranking(self) -> pa.Table:
        """The ranking that is pooled over the models."""
        return _read("train", self._folder.ranking)

    def model_ranking(self, model: str | None = None) -> pa.Table:
        return _read("train", self._trial(model).ranking)

    def samples(self, model: str | None = None) -> pa.Table:
        return _read("label", self._model(model).table)

    def selection(self, model: str | None = None, repeat: int = 0) -> pa.Table:
        return _read("extract", self._trial(model, repeat).selection)

    def predictions(self, model: str | None = None, repeat: int = 0, control: str | None = None) -> pa.Table:
        """Returns what the CNNs predicted or, given the name of a row of `controls`, what that control did."""
        trial = self._trial(model, repeat)
        if control is None:
            return _read("train", trial.predictions)
        if repeat or not (paths := sorted(trial.control_predictions(control).glob("*.parquet"))):
            raise UserError(f"{self.path} has no predictions of the control {control!r} for repeat {repeat}")
        return pa.concat_tables(map(sheets.read_table, paths))

    def controls(self, model: str | None = None) -> pa.Table:
        return _read("train", self._trial(model).controls)

    def heads(self, model: str | None = None) -> pa.Table:
        return _read("heads", self._model(model).root / heads_records.TABLE)

    def icl(self, model: str | None = None) -> pa.Table:
        return _read("heads --documents=PATH", self._model(model).root / heads_records.ICL_TABLE)

    def ablation(self, model: str | None = None) -> pa.Table:
        return _read("ablate", ablation_records.table_path(self._model(model)))

    def audit(self, model: str | None = None, table: str = "passages") -> pa.Table:
        """Returns an audit's table, as docs/run-folder.md lists them. The default model is the last in training."""
        audited = in_order([one for one in self._folder.models if audit_records.AUDIT.of(one)])
        chosen = audited[-1] if model is None and audited else self._model(model)
        return _read("scan --corpus=PATH", audit_records.table_path(chosen, table))

    def verdict(self) -> dict[str, Any]:
        """Returns what `memojax scan --json` prints."""
        if not (audits := read_audits(self._folder, self._given)):
            raise UserError(f"{self.path} holds no audit; `memojax scan` makes one")
        return audits.as_json()

    def attention(
        self, model: str | Iterable | None = None, sequence_ids: Iterable | None = None
    ) -> Float[np.ndarray, "window pooling layer query key"]:
        """Returns the stored attention of some windows. Pooling 0 is the maximum over heads, and 1 is the mean.

        Call it as `attention(ids)` or, if the run has several models, as `attention(model, ids)`.
        """
        store, rows = self._stored(model, sequence_ids)
        return unpack(store.read(rows))

    def greedy_suffixes(self, model: str | Iterable | None = None, sequence_ids: Iterable | None = None) -> Suffixes:
        """Returns the suffixes under which `attention` was taken, and takes the same arguments."""
        store, rows = self._stored(model, sequence_ids)
        return store.greedy_suffixes[rows]

    def delta(
        self, model: str | None = None, taxonomy: str | None = None, control: str = ""
    ) -> Float[np.ndarray, "class layer query key"]:
        """Classes are in the order of the taxonomy's name. The default taxonomy is the one localized last."""
        facts = LOCALIZE.of(self._model(model))
        named = parse_taxonomy(taxonomy or (facts.localized if facts else GUESS_RECALL.name))
        return _read("localize", self._trial(model).delta(named, control))["delta"]

    def summary(self) -> str:
        """Returns what the command prints at its end."""
        return summary.describe(self._folder, sections(self._folder, self._given))

    def __repr__(self) -> str:
        return self.summary()

    @property
    def figures(self) -> Mapping[str, "Figure"]:
        """The report's figures by name. Each is drawn as a Matplotlib figure when it is looked up."""
        from memojax.report.page import Figures  # Matplotlib takes a second to import.

        return Figures(sections(self._folder, self._given))

    def _stored(self, model: Any, ids: Any) -> tuple[Store, Rows]:
        model, ids = (None, model) if ids is None else (model, ids)
        if ids is None or isinstance(ids, str) or not isinstance(ids, Iterable):
            raise UserError(f"give a list of windows' ids, such as some of selection()['sequence_id'], not {ids!r}")
        store = self._store(model)
        return store, store.rows(ids.to_pylist() if isinstance(ids, pa.Array | pa.ChunkedArray) else list(ids))

    def _trial(self, model: str | None, repeat: int = 0) -> Trial:
        return Trial(self._model(model), shape_of(StudyJob.resolve(self._folder, {})), repeat)

    def _model(self, name: str | Path | None) -> Model:
        models = self._folder.models
        studied = [model for model in models if model.table.exists()] or models
        if name is None and len(studied) == 1:
            return studied[0]
        for model in models:
            if name is not None and (str(name) in (model.name, model.id) or str(Path(name).resolve()) == model.id):
                return model
        raise UserError(f"name one of the models of {self.path}: {', '.join(self.models)} (not {name!r})")


def _read(verb: str, path: Path) -> Any:
    if not path.exists():
        raise UserError(f"{path} is not there yet; `memojax {verb}` makes it")
    return {".csv": sheets.read_csv, ".parquet": sheets.read_table, ".npz": sheets.read_arrays}[path.suffix](path)


def open_run(path: str | Path) -> Study:
    return Study(RunFolder(path).require_run())
