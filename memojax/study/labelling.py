"""Asks the model which windows it has memorized, through the journal."""

from collections.abc import Callable

import numpy as np

from memojax.data.hashing import window_hashes
from memojax.data.table import Samples
from memojax.errors import reading
from memojax.runs.journal import Journal, blocks
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows, Windows
from memojax.study.job import StudyJob


class Labeller:
    """Finds out which windows one model has memorized, and asks it about no window twice."""

    def __init__(self, job: StudyJob, model: Model) -> None:
        self._job = job
        self._model = model
        self._policy = job.policy(model)
        self.journal = Journal(job, model, ("labels", *self._policy), memorized=bool)
        # Format 1 kept the same keys and verdicts in NumPy files, and put no BOS before a window.
        old = job.folder.journals / f"{model.name}-{model.record.weights_sha256[:16]}-{job.options.precision}"
        if old.exists() and not self._policy.bos_ids and self._policy.shape == (32, 32):
            with reading(old):
                keys, verdicts = np.concatenate([np.load(page) for page in old.glob("*.npy")]).T
            self.journal(keys, lambda new: [verdicts[new]])
            self.journal.flush()
            job.folder.remove(old)

    def __call__(self, windows: Windows) -> Mask:
        def ask(new: Rows) -> list[Mask]:
            lm = self._job.language_model(self._model, self._policy.shape)
            return [lm.memorized(windows[new], self._policy)]

        return self.journal(window_hashes(windows), ask).memorized

    def label(self, samples: Samples, rows: Rows, advance: Callable[[int], object]) -> None:
        """Records the model's verdict on these rows of the table. `advance` is told how many each block has."""
        for part in blocks(rows):
            samples.record_verdicts(part, self(samples.tokens[part]))
            advance(len(part))
