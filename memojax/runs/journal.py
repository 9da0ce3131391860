"""What a model has answered so far. A killed job goes on from it, and no question is put twice."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.backends.jax.tuning import tuning_for
from memojax.errors import reading
from memojax.runs.job import Job
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows

BLOCK = 512  # rows for a CPU, between two updates of a progress bar
_BLOCKS_A_PAGE = 4


def blocks(rows: np.ndarray, times: int = 1) -> list[np.ndarray]:
    """Splits rows into parts of `times` as many as the devices take between two updates of a progress bar."""
    size = times * _block_size()
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _block_size() -> int:
    return BLOCK * block_scale()


def block_scale() -> int:
    """Returns how many times more work than a CPU the devices are handed at once."""
    return tuning_for().block_scale * jax.device_count()


class Journal:
    """Holds rows of a question's 64-bit key and its answer, whose `columns` map names to NumPy types.

    The `topic` must name all that an answer depends on, beside the question, the model and the precision.
    On disk a journal is a folder of pages, which are Parquet files that are written once.
    """

    def __init__(self, job: Job, model: Model, topic: tuple, **columns: type) -> None:
        self._run = job.folder
        self._names = ["key", *columns]
        self._row_type = np.dtype([("key", np.uint64), *columns.items()])
        asked = json.dumps([model.record.weights_sha256, model.record.architecture, job.options.precision, topic])
        self.folder = self._run.journals / hashlib.sha256(asked.encode()).hexdigest()[:24]
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # of sorted keys and their rows, the longest first
        self._unsaved: list[np.ndarray] = []
        with reading(self.folder):
            for path in self.folder.glob("*.parquet"):
                self._add(pq.read_table(path, columns=self._names).columns)

    def nothing(self, count: int = 0) -> np.recarray:
        """Returns rows of zeros."""
        return np.zeros(count, self._row_type).view(np.recarray)

    def _new(self, keys: np.ndarray) -> Rows:
        """Returns the first place of each key that has no answer yet."""
        lacking = np.flatnonzero(~self._look_up(keys)[1])
        return lacking[np.unique(keys[lacking], return_index=True)[1]]

    def __call__(self, keys: np.ndarray, ask: Callable[[Rows], Sequence[np.ndarray]]) -> np.recarray:
        """Returns a row for each key. `ask` gets the places of the new keys, and gives an array for each column."""
        new = self._new(keys)
        if new.size:
            self._unsaved.append(self._add([keys[new], *ask(new)]))
            # This goes by count and not by time, because all processes must reach each write together.
            if sum(map(len, self._unsaved)) >= _BLOCKS_A_PAGE * _block_size():
                self.flush()
        return self._look_up(keys)[0]

    def flush(self) -> None:
        """Writes the unsaved answers as a page. It is named for its first key, which no other page has."""
        if self._unsaved:
            rows = np.concatenate(self._unsaved)
            page = pa.table({name: rows[name] for name in self._names})
            self._run.write(self.folder / f"{rows['key'][0]:016x}.parquet", lambda path: pq.write_table(page, path))
            self._unsaved = []

    def forget(self) -> None:
        """Deletes the pages. Call this once the answers are in their table."""
        self._run.remove(self.folder)

    def _look_up(self, keys: np.ndarray) -> tuple[np.recarray, Mask]:
        """Returns a row for each key, and marks the keys that have an answer. The other rows are zeros."""
        rows = self.nothing(len(keys))
        is_answered = np.zeros(len(keys), bool)
        for known, answers in self._levels:
            places = np.searchsorted(known, keys).clip(max=len(known) - 1)
            found = known[places] == keys
            rows[found] = answers[places[found]]
            is_answered |= found
        return rows, is_answered

    def _add(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Joins columns into rows, files those for `_look_up`, and returns them.

        Levels of like size are merged, so there are few to search and each row is sorted only a few times.
        """
        level = rows = np.asarray(np.rec.fromarrays(columns, self._row_type))
        while self._levels and len(self._levels[-1][1]) <= 2 * len(level):
            level = np.concatenate([self._levels.pop()[1], level])
        level = level[level["key"].argsort(kind="stable")]
        self._levels.append((level["key"].copy(), level))  # The copy is contiguous, as a quick search needs.
        return rows


class Runs(NamedTuple):
    """An answer to each of some questions, which is a run of `values`. Runs may overlap."""

    values: np.ndarray
    starts: Rows
    lengths: np.ndarray


class TokenJournal:
    """A journal of answers that have a value for each of some tokens. Only their addresses are held in memory.

    The values of all answers are numbered through, and each page of them is a file that is named for its first number.
    """

    def __init__(self, job: Job, model: Model, topic: tuple) -> None:
        self._run = job.folder
        self._index = Journal(job, model, topic, address=np.int64, length=np.int32)
        self._page_starts = sorted(int(path.stem) for path in self._index.folder.glob("*.npy"))
        self._page = functools.lru_cache(16)(lambda start: np.load(self._index.folder / f"{start}.npy", "r"))

    def __call__(self, keys: np.ndarray, ask: Callable[[Rows], Runs]) -> np.recarray:
        """Returns the `address` and the `length` of each key's answer. `ask` gets the places of the new keys."""

        def ask_and_store(new: Rows) -> list[np.ndarray]:
            values, starts, lengths = ask(new)
            with reading(self._index.folder):
                first = sum(start + len(self._page(start)) for start in self._page_starts[-1:])
            if len(values):
                self._run.write(self._index.folder / f"{first}.npy", lambda path: np.save(path, values))
                self._page_starts.append(first)
            return [first + starts, lengths]

        found = self._index(keys, ask_and_store)
        self._index.flush()
        return found

    def read(self, addresses: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns so many values from each address on, all in turn."""
        numbers = np.repeat(addresses - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
        order = numbers.argsort(kind="stable")
        pages = np.take(self._page_starts, np.searchsorted(self._page_starts, numbers[order], "right") - 1)
        with reading(self._index.folder):
            parts = [self._page(start)[numbers[order][pages == start] - start] for start in np.unique(pages)]
        return np.concatenate(parts)[order.argsort()] if parts else np.empty(0)
