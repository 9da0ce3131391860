"""The memorization check, with a journal from which a killed job goes on."""

import numpy as np

from memojax.samples.hashing import window_hashes
from memojax.shapes import Mask, Windows
from memojax.study.job import Job, Model

BLOCK = 512  # windows a device, between two updates of a progress bar
_JOURNAL_EVERY = 2048  # windows a device


class Labeller:
    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        weights = model.entry.get("weights_sha256") or model.source.digest
        self._folder = job.folder.journal(f"{model.name}-{weights[:16]}-{job.config.precision}")
        pages = [np.load(path) for path in sorted(self._folder.glob("*.npy"))]
        known = np.concatenate([np.empty((0, 2), np.uint64), *pages])
        self._known, self._pages = known[np.argsort(known[:, 0])], len(pages)
        self._unsaved: list[np.ndarray] = []

    def __call__(self, windows: Windows) -> Mask:
        hashes = window_hashes(windows)
        places = np.searchsorted(self._known[:, 0], hashes)
        new = places == np.searchsorted(self._known[:, 0], hashes, side="right")
        memorized = np.empty(len(windows), bool)
        memorized[~new] = self._known[places[~new], 1]
        if new.any():
            lm = self._job.language_model(self._model)
            memorized[new] = lm.memorized(windows[new])
            self._unsaved.append(np.stack([hashes[new], memorized[new]], axis=1))
            # By count and not by time: all processes must reach each write together.
            if sum(map(len, self._unsaved)) >= _JOURNAL_EVERY * lm.mesh.size:
                self.flush()
        return memorized

    def flush(self) -> None:
        if self._unsaved:
            page = np.concatenate(self._unsaved)
            self._job.folder.write(self._folder / f"{self._pages:08}.npy", lambda path: np.save(path, page))
            self._pages, self._unsaved = self._pages + 1, []

    def forget(self) -> None:
        """Once the labels are in samples.parquet."""
        self._job.folder.remove(self._folder)
