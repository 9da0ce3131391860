"""Fills one model's store, and checks each window's label on the way."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from memojax import progress
from memojax.errors import UserError
from memojax.lanes import read_ahead
from memojax.memorization.policy import Policy
from memojax.memorization.windows import continued
from memojax.model.model import LanguageModel
from memojax.model.passes import Generate
from memojax.runs.folder import RunFolder
from memojax.shapes import Mask, Rows, Suffixes, Windows
from memojax.study.job import StudyJob, shape_of
from memojax.study.records import LABEL
from memojax.study.store import Cells, part_name, window_bytes, write_part
from memojax.study.trial import Trial

_PART_BYTES, _PART_WINDOWS = 256 << 20, 512
# If more than this share of a label's windows fail the check, the labels are another model's.
_MOST_REFUTED = 0.2
_ENOUGH_TO_TELL = 10
_COPY_AT_ONCE = 256


def extract(
    lm: LanguageModel, policy: Policy, windows: Windows, likely_memorized: Mask
) -> Iterator[tuple[Rows, Suffixes, Cells]]:
    """Yields one part at a time: which of the windows it holds, their greedy suffixes and their attention.

    The attention is that of the prefix followed by the *greedy* suffix. For a memorized window that is the window
    itself. For any other it hides from the CNNs whether the text is the model's own choice.
    """

    def compute(part: Rows) -> tuple[Rows, Suffixes, Cells]:
        return part, *continued(lm, policy, windows[part], likely_memorized[part])

    wanted = min(_PART_WINDOWS, _PART_BYTES // window_bytes(lm.architecture.layers, policy.shape))
    batch = lm.runner.full_batch(Generate(*policy.shape))
    size = max(1, wanted // batch) * batch
    # The windows that are said to be memorized come first, since their failure shows a wrong model soonest.
    kinds = np.flatnonzero(likely_memorized), np.flatnonzero(~likely_memorized)
    parts = [rows[start : start + size] for rows in kinds for start in range(0, len(rows), size)]
    # The device computes the next part while this one is stored. Several processes must take their turns in order.
    return read_ahead(compute, parts, lm.runner.tuning.feeders) if jax.process_count() == 1 else map(compute, parts)


class Extractor:
    def __init__(self, job: StudyJob, trial: Trial, guide: Callable[[Rows], np.ndarray]) -> None:
        """`guide` gives the label by which each row was chosen."""
        self._job, self._trial, self._model, self._guide = job, trial, trial.model, guide
        self._samples, store = job.table(trial.model), trial.store()
        self._next_part = store.next_part
        self._verdicts = np.full(len(self._samples), np.nan, np.float32)
        rows = self._samples.rows_of(store.ids)
        self._verdicts[rows] = (store.greedy_suffixes == store.windows[:, job.shape.prefix :]).all(1)

    def verdicts(self) -> tuple[Rows, Mask]:
        """Returns the rows in the store, and whether each is memorized."""
        rows = np.flatnonzero(~np.isnan(self._verdicts))
        return rows, self._verdicts[rows] == 1

    def missing(self, rows: Rows) -> Rows:
        return rows[np.isnan(self._verdicts[rows])]

    def ensure(self, rows: Rows) -> set[int]:
        """Extracts those of the rows that the store lacks, and returns the stored rows whose label is wrong."""
        self._refuted()
        if self._job.options.reuse and self.missing(rows).size:
            self._copy(self.missing(rows), RunFolder(self._job.options.reuse))
        if (rows := self.missing(rows)).size:
            lm, policy = self._job.language_model(self._model, self._job.shape), self._job.policy(self._model)
            with progress.bar("Extracting", len(rows)) as bar:
                for part, suffixes, cells in extract(lm, policy, self._samples.tokens[rows], self._guide(rows) == 1):
                    self._add(rows[part], suffixes, cells)
                    bar.update(len(part))
                    self._refuted()
        return self._refuted()

    def _add(self, rows: Rows, suffixes: Suffixes, cells: Cells) -> None:
        self._job.commit(LABEL)
        windows, ids = self._samples.tokens[rows], self._samples.ids.take(rows)
        writer = functools.partial(write_part, ids=ids, windows=windows, greedy_suffixes=suffixes, cells=cells)
        self._job.folder.write(self._trial.attention / part_name(self._next_part), writer)
        self._next_part += 1
        self._verdicts[rows] = (suffixes == windows[:, self._job.shape.prefix :]).all(1)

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
        lead = self._job.policy(self._model).lead
        alike = [
            one
            for one in old.models
            if one.record.is_same(self._model.record) and (f := LABEL.of(one)) and f.lead == lead
        ]
        for store in (Trial(model, self._job.shape).store() for model in alike):
            place = {window.tobytes(): row for row, window in enumerate(store.windows)}
            rows = self.missing(rows)
            theirs = np.array(
                [place.get(window.tobytes(), -1) for window in self._samples.tokens[rows].astype(np.int32)]
            )
            found = np.flatnonzero(theirs >= 0)
            for start in range(0, len(found), _COPY_AT_ONCE):
                part = found[start : start + _COPY_AT_ONCE]
                self._add(rows[part], store.greedy_suffixes[theirs[part]], store.read(theirs[part]))


def check_reuse(job: StudyJob) -> None:
    if job.options.reuse:
        if not LABEL.has_run(old := RunFolder(job.options.reuse)):
            raise UserError(f"reuse: {old.root} is not a run folder of a study")
        theirs, ours = StudyJob.resolve(old, {}), job.options
        if theirs.precision not in (None, ours.precision):
            raise UserError(
                f"reuse: the precision of {old.root} is {theirs.precision}, and this study's is {ours.precision}"
            )
        if shape_of(theirs) != job.shape:
            raise UserError(f"reuse: the windows of {old.root} have another prefix_length or suffix_length")
