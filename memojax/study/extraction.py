"""Fills one model's store, and checks each window's label on the way."""

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from memojax import progress
from memojax.backends.jax.passes import Generate
from memojax.backends.jax.windows import StudyModel
from memojax.errors import UserError
from memojax.lanes import read_ahead
from memojax.memorization.policy import Policy
from memojax.runs.folder import RunFolder
from memojax.shapes import Mask, Rows, Suffixes, Windows
from memojax.study.job import StudyJob
from memojax.study.records import LABEL
from memojax.study.replicate import Replicate
from memojax.study.store import Cells, part_name, window_bytes, write_part

_PART_BYTES = 256 << 20
_PART_WINDOWS = 512
# If more than this share of a label's windows fail the check, the labels are another model's.
_MOST_REFUTED = 0.2
_ENOUGH_TO_TELL = 10
_COPY_AT_ONCE = 256


def extract(
    lm: StudyModel, policy: Policy, windows: Windows, likely_memorized: Mask
) -> Iterator[tuple[Rows, Suffixes, Cells]]:
    """Yields one part at a time: which of the windows it holds, their greedy suffixes and their attention.

    The attention is that of the prefix followed by the *greedy* suffix. For a memorized window that is the window
    itself. For any other it hides from the CNNs whether the text is the model's own choice.
    """

    def compute(part: Rows) -> tuple[Rows, Suffixes, Cells]:
        return part, *lm.continued(windows[part], likely_memorized[part], policy)

    wanted = min(_PART_WINDOWS, _PART_BYTES // window_bytes(lm.architecture.layers, policy.shape))
    batch = lm.runner.full_batch(Generate(*policy.shape))
    size = max(1, wanted // batch) * batch
    # The windows that are said to be memorized come first, since their failure shows a wrong model soonest.
    kinds = np.flatnonzero(likely_memorized), np.flatnonzero(~likely_memorized)
    parts = [rows[start : start + size] for rows in kinds for start in range(0, len(rows), size)]
    # The device computes the next part while this one is stored. Several processes must take their turns in order.
    return read_ahead(compute, parts, lm.runner.tuning.feeders) if jax.process_count() == 1 else map(compute, parts)


class Extractor:
    """Stores the attention of rows of one model's table. A row is refuted if the model contradicts its label."""

    def __init__(self, job: StudyJob, replicate: Replicate, guide: Callable[[Rows], np.ndarray]) -> None:
        """`guide` gives the label by which each row was chosen."""
        self._job = job
        self._model = replicate.model
        self._guide = guide
        self._samples = job.table(replicate.model)
        store = replicate.store()
        self._parts = (replicate.attention / part_name(number) for number in itertools.count(store.next_part))
        self._verdicts = np.full(len(self._samples), np.nan, np.float32)  # NaN for a row that the store lacks
        self._judge(self._samples.rows_of(store.ids), store.greedy_suffixes)

    def _judge(self, rows: Rows, greedy_suffixes: Suffixes) -> None:
        """Notes for each of the rows whether it is memorized."""
        self._verdicts[rows] = (greedy_suffixes == self._samples.tokens[rows, self._job.shape.prefix :]).all(1)

    def verdicts(self) -> tuple[Rows, Mask]:
        """Returns the rows in the store, and whether each is memorized."""
        rows = np.flatnonzero(~np.isnan(self._verdicts))
        return rows, self._verdicts[rows] == 1

    def missing(self, rows: Rows) -> Rows:
        """Returns those of the rows that the store lacks."""
        return rows[np.isnan(self._verdicts[rows])]

    def ensure(self, rows: Rows) -> set[int]:
        """Copies or extracts those of the rows that the store lacks, and returns all refuted rows of the store."""
        self.refuted()
        job = self._job
        if job.options.reuse and self.missing(rows).size:
            self._copy(rows, RunFolder(job.options.reuse))
        rows = self.missing(rows)
        if rows.size:
            lm = job.language_model(self._model, job.shape)
            parts = extract(lm, job.policy(self._model), self._samples.tokens[rows], self._guide(rows) == 1)
            with progress.bar("Extracting", len(rows)) as bar:
                for part, suffixes, cells in parts:
                    self._add_part(rows[part], suffixes, cells)
                    bar.update(len(part))
                    self.refuted()
        return self.refuted()

    def _add_part(self, rows: Rows, greedy_suffixes: Suffixes, cells: Cells) -> None:
        self._job.freeze(LABEL)  # The model has given a result, so its precision is frozen.
        self._job.folder.commit()
        ids = self._samples.ids.take(rows)
        windows = self._samples.tokens[rows]
        self._job.folder.write(next(self._parts), lambda path: write_part(path, ids, windows, greedy_suffixes, cells))
        self._judge(rows, greedy_suffixes)

    def refuted(self) -> set[int]:
        """Returns the stored rows whose label is wrong. If there are too many, it stops the job."""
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

    def _copy(self, rows: Rows, other: RunFolder) -> None:
        """Copies the rows' attention from another folder's study of this model. Windows are matched by their tokens."""
        for model in other.models:
            labelled = LABEL.of(model)
            bos_ids = self._job.policy(self._model).bos_ids
            if labelled and labelled.bos_ids == bos_ids and model.record.is_same(self._model.record):
                store = Replicate(model, self._job.shape).store()
                place_of = {window.tobytes(): place for place, window in enumerate(store.windows)}
                rows = self.missing(rows)
                windows = self._samples.tokens[rows].astype(np.int32)
                places = np.array([place_of.get(window.tobytes(), -1) for window in windows])
                found = np.flatnonzero(places >= 0)
                for start in range(0, len(found), _COPY_AT_ONCE):
                    part = found[start : start + _COPY_AT_ONCE]
                    self._add_part(rows[part], store.greedy_suffixes[places[part]], store.read(places[part]))


def check_reuse(job: StudyJob) -> None:
    """Refuses a folder of --reuse whose attention would not be that of this study."""
    if job.options.reuse:
        other = RunFolder(job.options.reuse)
        if not LABEL.has_run(other):
            raise UserError(f"reuse: {other.root} is not a run folder of a study")
        for name in ("precision", "prefix_length", "suffix_length"):
            ours = getattr(job.options, name)
            theirs = LABEL.frozen(other).get(name, ours)
            if theirs != ours:
                raise UserError(f"reuse: the {name} of {other.root} is {theirs}, and this study's is {ours}")
