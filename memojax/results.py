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
from memojax.audit.repair_records import REPAIR, Repaired
from memojax.audit.section import section as audit_section
from memojax.audit.verdict import read_audits
from memojax.errors import UserError
from memojax.heads import records as heads_records
from memojax.heads.section import section as heads_section
from memojax.report import summary
from memojax.report.section import Section, unmasked
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.shapes import Rows, Suffixes
from memojax.study.contents import read_contents
from memojax.study.job import StudyJob, shape_of
from memojax.study.probe.triangle import unpack
from memojax.study.records import LOCALIZE
from memojax.study.replicate import Replicate
from memojax.study.section import section as study_section
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, parse_taxonomy

if TYPE_CHECKING:
    from memojax.report.style import Figure

ModelName = str | Path | None  # a model's id or the name of its folder, which may be left out if the run has only one


def sections(folder: RunFolder, given: Given | None = None) -> list[Section]:
    """Returns the part of the report of each product that has results in the folder."""
    audits = read_audits(folder, given or {})
    contents = read_contents(folder, audits.mask_all if audits else unmasked)
    parts = audit_section(audits), ablation_section(folder), study_section(contents), heads_section(folder)
    return list(filter(None, parts))


class Run:
    """A run folder's results. Tables come as `pyarrow.Table`, and the repr is the summary."""

    def __init__(self, folder: RunFolder, given: Given | None = None) -> None:
        self._folder = folder
        self._given = given or {}
        self.path = folder.root
        self.record = folder.stored()
        self._store = functools.cache(lambda model: self._trial(model).store())

    @property
    def models(self) -> list[str]:
        """The names of the models' folders."""
        return [model.name for model in self._folder.models]

    @property
    def ranking(self) -> pa.Table:
        """The ranking that is pooled over the models."""
        return _read("train", self._folder.ranking)

    def model_ranking(self, model: ModelName = None) -> pa.Table:
        """Returns one model's ranking of the taxonomies."""
        return _read("train", self._trial(model).ranking)

    def samples(self, model: ModelName = None) -> pa.Table:
        """Returns the table of windows, with their labels and features."""
        return _read("label", self._model(model).table)

    def selection(self, model: ModelName = None, repeat: int = 0) -> pa.Table:
        """Returns the windows that each taxonomy trains and is evaluated on."""
        return _read("extract", self._trial(model, repeat).selection)

    def predictions(self, model: ModelName = None, repeat: int = 0, control: str | None = None) -> pa.Table:
        """Returns what the CNNs predicted or, given the name of a row of `controls`, what that control did."""
        trial = self._trial(model, repeat)
        if control is None:
            return _read("train", trial.predictions)
        paths = sorted(trial.control_predictions(control).glob("*.parquet"))
        if not paths:
            raise UserError(f"{self.path} has no predictions of the control {control!r} for repeat {repeat}")
        return pa.concat_tables(map(csv_io.read_table, paths))

    def controls(self, model: ModelName = None) -> pa.Table:
        """Returns the scores of the controls, which show what can be predicted without the CNNs or the attention."""
        return _read("train", self._trial(model).controls)

    def heads(self, model: ModelName = None) -> pa.Table:
        """Returns each head's scores and its fit of CMR."""
        return _read("heads", self._model(model).root / heads_records.TABLE)

    def icl(self, model: ModelName = None) -> pa.Table:
        """Returns the score of in-context learning, with all heads and with some knocked out."""
        return _read("heads --documents=PATH", self._model(model).root / heads_records.ICL_TABLE)

    def ablation(self, model: ModelName = None) -> pa.Table:
        """Returns what each class loses under each knock-out."""
        return _read("ablate", ablation_records.table_path(self._model(model)))

    def audit(self, model: ModelName = None, table: str = "passages") -> pa.Table:
        """Returns an audit's table, as docs/run-folder.md lists them. The default model is the last in training."""
        return _read("scan --corpus=PATH", audit_records.table_path(self._audited(model), table))

    def verdict(self) -> dict[str, Any]:
        """Returns what `memojax scan --json` prints."""
        audits = read_audits(self._folder, self._given)
        if not audits:
            raise UserError(f"{self.path} holds no audit; `memojax scan` makes one")
        repair = REPAIR.of(self._audited(None))
        return audits.as_json() | ({"repair": dump(repair)} if repair else {})

    def repair(self, model: ModelName = None) -> Repaired:
        """Returns the tests of a repaired model, beside those of its original. `print` shows them."""
        facts = REPAIR.of(self._audited(model))
        if not facts:
            raise UserError(f"{self.path} has no repair of that model; `memojax repair` makes one")
        return facts

    def attention(
        self, model: ModelName | Iterable = None, sequence_ids: Iterable | None = None
    ) -> Float[np.ndarray, "window pooling layer query key"]:
        """Returns the stored attention of some windows. Pooling 0 is the maximum over heads, and 1 is the mean.

        Call it as `attention(ids)` or, if the run has several models, as `attention(model, ids)`.
        """
        store, rows = self._find_windows(model, sequence_ids)
        return unpack(store.read(rows))

    def greedy_suffixes(self, model: ModelName | Iterable = None, sequence_ids: Iterable | None = None) -> Suffixes:
        """Returns the suffixes under which `attention` was taken, and takes the same arguments."""
        store, rows = self._find_windows(model, sequence_ids)
        return store.greedy_suffixes[rows]

    def delta(
        self, model: ModelName = None, taxonomy: str | None = None, control: str = ""
    ) -> Float[np.ndarray, "class layer query key"]:
        """Returns Delta, which shows where in the attention the CNNs find each class.

        Classes are in the order of the taxonomy's name. The default taxonomy is the one localized last.
        """
        facts = LOCALIZE.of(self._model(model))
        default = facts.localized if facts else GUESS_RECALL.name
        return _read("localize", self._trial(model).delta(parse_taxonomy(taxonomy or default), control))["delta"]

    def summary(self) -> str:
        """Returns what the command prints at its end."""
        return summary.describe(self._folder, sections(self._folder, self._given))

    __repr__ = summary

    @property
    def figures(self) -> Mapping[str, "Figure"]:
        """The report's figures by name. Each is drawn as a Matplotlib figure when it is looked up."""
        from memojax.report.page import Figures  # Matplotlib takes a second to import.

        return Figures(sections(self._folder, self._given))

    def _find_windows(self, model: Any, ids: Any) -> tuple[Store, Rows]:
        """Returns a model's store, and the rows of these windows in it. A lone argument is the ids."""
        if ids is None:
            model, ids = None, model
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise UserError(f"give a list of windows' ids, such as some of selection()['sequence_id'], not {ids!r}")
        store = self._store(model)
        return store, store.rows(ids.to_pylist() if isinstance(ids, pa.Array | pa.ChunkedArray) else list(ids))

    def _trial(self, model: ModelName, repeat: int = 0) -> Replicate:
        return Replicate(self._model(model), shape_of(StudyJob.resolve(self._folder, {})), repeat)

    def _audited(self, name: ModelName) -> Model:
        audited = in_order(list(filter(audit_records.AUDIT.of, self._folder.models)))
        return audited[-1] if name is None and audited else self._model(name)

    def _model(self, name: ModelName) -> Model:
        """Returns the model with this id, path or folder's name. With no name, it is the only one that was studied."""
        models = self._folder.models
        studied = [model for model in models if model.table.exists()] or models
        if name is None and len(studied) == 1:
            return studied[0]
        for model in models:
            if name and (str(name) in (model.name, model.id) or str(Path(name).resolve()) == model.id):
                return model
        raise UserError(f"name one of the models of {self.path}: {', '.join(self.models)} (not {name!r})")


def _read(verb: str, path: Path) -> Any:
    """Reads a table or arrays by the file's suffix. If the file is missing, it names the verb that makes it."""
    if not path.exists():
        raise UserError(f"{path} is not there yet; `memojax {verb}` makes it")
    if path.suffix == ".csv":
        return csv_io.read_csv(path, text_columns=("skipped", "note", "heads_knocked_out", "reference_model"))
    return csv_io.read_arrays(path) if path.suffix == ".npz" else csv_io.read_table(path)


def open_run(path: str | Path) -> Run:
    """Opens a run folder to read its results."""
    return Run(RunFolder(path).require_run())
