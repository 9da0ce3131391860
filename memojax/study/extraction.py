"""Fills one model's store, and checks each window's label on the way."""

import functools
from collections.abc import Callable

import numpy as np

from memojax import progress
from memojax.errors import UserError
from memojax.shapes import PREFIX, Mask, Rows, Suffixes
from memojax.study import tables
from memojax.study.extract import extract
from memojax.study.folder import RunFolder
from memojax.study.job import Job, Model, same_model
from memojax.study.store import Cells, Store, part_name, write_part

# If more than this share of a label's windows fail the check, the labels are another model's.
_MOST_REFUTED = 0.2
_ENOUGH_TO_TELL = 10
_COPY_AT_ONCE = 256


class Extractor:
    def __init__(self, job: Job, model: Model, guide: Callable[[Rows], np.ndarray]) -> None:
        """`guide` gives the label by which each row was chosen."""
        self._job, self._model, self._guide = job, model, guide
        self._samples = tables.load_samples(model)
        store = model.store()
        self._next_part = store.next_part
        self._verdicts = np.full(len(self._samples), np.nan, np.float32)
        rows = self._samples.rows_of(store.ids)
        self._verdicts[rows] = (store.greedy_suffixes == store.windows[:, PREFIX:]).all(1)

    def verdicts(self) -> tuple[Rows, Mask]:
        """The rows in the store, and whether each is memorized."""
        rows = np.flatnonzero(~np.isnan(self._verdicts))
        return rows, self._verdicts[rows] == 1

    def missing(self, rows: Rows) -> Rows:
        return rows[np.isnan(self._verdicts[rows])]

    def ensure(self, rows: Rows) -> set[int]:
        """Extract those of the rows that the store lacks. Gives the stored rows whose label is wrong."""
        self._refuted()
        if self._job.config.reuse and self.missing(rows).size:
            self._copy(self.missing(rows), RunFolder(self._job.config.reuse))
        if (rows := self.missing(rows)).size:
            lm = self._job.language_model(self._model)
            with progress.bar("Extracting", len(rows)) as bar:
                for part, suffixes, cells in extract(lm, self._samples.tokens[rows], self._guide(rows) == 1):
                    self._add(rows[part], suffixes, cells)
                    bar.update(len(part))
                    self._refuted()
        return self._refuted()

    def _add(self, rows: Rows, suffixes: Suffixes, cells: Cells) -> None:
        if "precision" not in self._job.record["frozen"]["label"]:
            self._job.freeze("label")
            self._job.save()
        windows, ids = self._samples.tokens[rows], self._samples.ids.take(rows)
        writer = functools.partial(write_part, ids=ids, windows=windows, greedy_suffixes=suffixes, cells=cells)
        self._job.folder.write(self._model.paths.attention / part_name(self._next_part), writer)
        self._next_part += 1
        self._verdicts[rows] = (suffixes == windows[:, PREFIX:]).all(1)

    def _refuted(self) -> set[int]:
        rows, memorized = self.verdicts()
        guide = self._guide(rows)
        for label, called in ((1, "memorized"), (0, "not memorized")):
            wrong = memorized[guide == label] != label
            if len(wrong) >= _ENOUGH_TO_TELL and wrong.mean() > _MOST_REFUTED:
                raise UserError(
                    f"{wrong.sum():,} of {len(wrong):,} windows that the table calls {called} fail the check on "
                    f"{self._model.id}, so its labels are another model's; "
                    "`memojax label` with the same flags replaces them"
                )
        return set(rows[guide == ~memorized].tolist())

    def _copy(self, rows: Rows, old: RunFolder) -> None:
        """Windows are matched by their tokens, since the other folder may have other ids."""
        for store in self._reusable(old):
            place = {window.tobytes(): row for row, window in enumerate(store.windows)}
            rows = self.missing(rows)
            theirs = np.array(
                [place.get(window.tobytes(), -1) for window in self._samples.tokens[rows].astype(np.int32)]
            )
            found = np.flatnonzero(theirs >= 0)
            for start in range(0, len(found), _COPY_AT_ONCE):
                part = found[start : start + _COPY_AT_ONCE]
                self._add(rows[part], store.greedy_suffixes[theirs[part]], store.read(theirs[part]))

    def _reusable(self, old: RunFolder) -> list[Store]:
        ours = self._model.entry
        return [
            Store(old.model(name).attention, ours["layers"])
            for name, entry in old.record["models"].items()
            if same_model(entry, ours)
        ]


def check_reuse(job: Job) -> None:
    if job.config.reuse:
        old = RunFolder(job.config.reuse)
        if "label" not in old.record["frozen"]:
            raise UserError(f"reuse: {old.root} is not a run folder of a study")
        if (theirs := old.record["frozen"]["label"].get("precision", job.config.precision)) != job.config.precision:
            raise UserError(
                f"reuse: the precision of {old.root} is {theirs}, and this study's is {job.config.precision}"
            )
