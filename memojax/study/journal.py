"""What a model has said of each window so far, from which a killed job goes on."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from memojax import devices
from memojax.data.hashing import window_hashes
from memojax.errors import reading
from memojax.kernels.tuning import tuning_for
from memojax.memorization.model import StudyModel
from memojax.shapes import Windows
from memojax.study.job import Job, Model

BLOCK = 512  # windows a device, between two updates of a progress bar
_JOURNAL_EVERY = 2048  # windows a device

Question = Callable[[StudyModel, Windows], np.ndarray]


class Journal:
    """Pages of (a window's hash, its answer), where an answer is anything that fits 64 bits."""

    def __init__(self, job: Job, model: Model, topic: str, question: Question, answer_type: Any) -> None:
        self._job, self._model, self._question, self._type = job, model, question, answer_type
        weights = model.entry.get("weights_sha256") or model.source.digest
        self._folder = job.folder.journal(f"{model.name}-{weights[:16]}-{job.config.precision}{topic}")
        with reading(self._folder):
            pages = [np.load(path) for path in sorted(self._folder.glob("*.npy"))]
        known = np.concatenate([np.empty((0, 2), np.uint64), *pages])
        self._hashes, self._answers = known[np.argsort(known[:, 0])].T.copy()
        self._pages = len(pages)
        self._unsaved: list[np.ndarray] = []

    def __call__(self, windows: Windows) -> np.ndarray:
        hashes = window_hashes(windows)
        places = np.searchsorted(self._hashes, hashes)
        new = places == np.searchsorted(self._hashes, hashes, side="right")
        answers = np.empty(len(windows), np.uint64)
        answers[~new] = self._answers[places[~new]]
        if new.any():
            distinct, first, inverse = np.unique(hashes[new], return_index=True, return_inverse=True)
            given = self._question(self._job.language_model(self._model), windows[new][first]).astype(np.uint64)
            answers[new] = given[inverse]
            self._unsaved.append(np.stack([distinct, given], axis=1))
            # By count and not by time: all processes must reach each write together.
            if sum(map(len, self._unsaved)) >= _JOURNAL_EVERY * jax.device_count():
                self.flush()
        return answers.astype(self._type)

    def flush(self) -> None:
        if self._unsaved:
            page = np.concatenate(self._unsaved)
            self._job.folder.write(self._folder / f"{self._pages:08}.npy", lambda path: np.save(path, page))
            self._pages, self._unsaved = self._pages + 1, []

    def forget(self) -> None:
        """Once the answers are in their table."""
        self._job.folder.remove(self._folder)


def labeller(job: Job, model: Model) -> Journal:
    return Journal(job, model, "", lambda lm, windows: lm.memorized(windows), bool)


def blocks(rows: np.ndarray, times: int = 1) -> list[np.ndarray]:
    size = times * BLOCK * tuning_for(devices.mesh()).block_scale * jax.device_count()
    return [rows[start : start + size] for start in range(0, len(rows), size)]
