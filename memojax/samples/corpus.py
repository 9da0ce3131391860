"""A tokenized corpus, kept in a temporary file so that its size does not count against memory."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from memojax import progress
from memojax.lm.tokenizer import Tokenizer
from memojax.samples.documents import Document
from memojax.samples.hashing import run_hashes
from memojax.shapes import PREFIX, SUFFIX, WINDOW, Windows

# Stands after each document, so that no run of tokens crosses from one to the next.
BREAK = -1
_PIECE = 1 << 16  # characters tokenized in one go
_BATCH = 1 << 20
_SEGMENT = 1 << 18  # tokens hashed in one go
# No token spans the place before a single space between two words.
_SAFE_CUT = re.compile(r"(?<=[^\W_]) (?=[^\W_])")


class Corpus:
    """A position is a token's index in the whole corpus."""

    def __init__(self, documents: Iterable[Document], tokenizer: Tokenizer) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by __exit__)
        self.names: list[str] = []
        self.length = 0
        starts, digest = [0], hashlib.sha256()
        with progress.bar("Tokenizing", None, "token", quiet_for=1) as bar:
            for batch in self._batches(documents):
                for (_, last), ids in zip(batch, tokenizer.encode([text for text, _ in batch]), strict=True):
                    ids = np.append(ids, np.int32(BREAK)) if last else ids
                    self._file.write(ids.data)
                    digest.update(ids.data)
                    self.length += len(ids)
                    if last:
                        starts.append(self.length)
                bar.update(self.length - bar.n)
        self._file.flush()
        self.starts, self.digest = np.array(starts), digest.hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _batches(self, documents: Iterable[Document]) -> Iterator[list[tuple[str, bool]]]:
        """Pieces of text, each with whether it ends its document."""
        batch, size = [], 0
        for name, text in documents:
            self.names.append(name)
            start, last = 0, False
            while not last:
                cut = _SAFE_CUT.search(text, start + _PIECE, start + _BATCH)
                end = cut.start() if cut else start + _BATCH
                last = end >= len(text)
                batch.append((text[start:end], last))
                start, size = end, size + len(batch[-1][0]) + 1
                if size >= _BATCH:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _read(self, position: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._file.fileno(), 4 * count, 4 * position), np.int32)

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def holds_window(self, positions: np.ndarray) -> np.ndarray:
        """Whether a whole window of one document starts at each position."""
        inside = (positions >= 0) & (positions < self.length)
        return inside & (positions + WINDOW < self.starts[self.documents_at(np.where(inside, positions, 0)) + 1])

    def positions(self, stride: int) -> np.ndarray:
        """Where windows start, every `stride` tokens from the start of each document."""
        ranges = [
            np.arange(start, end - WINDOW, stride) for start, end in zip(self.starts, self.starts[1:], strict=False)
        ]
        return np.concatenate([np.empty(0, np.int64), *ranges])

    def windows(self, positions: np.ndarray) -> Windows:
        return np.array([self._read(position, WINDOW) for position in positions], np.int32).reshape(-1, WINDOW)

    def count_runs(self, hashes: np.ndarray) -> np.ndarray:
        """How often each hashed run of 32 tokens occurs, at any offset."""
        distinct, inverse = np.unique(hashes, return_inverse=True)
        counts = np.zeros(len(distinct), np.int64)
        for start in range(0, self.length if len(distinct) else 0, _SEGMENT):
            runs = np.sort(run_hashes(self._read(start, _SEGMENT + SUFFIX - 1)))
            places = np.minimum(np.searchsorted(distinct, runs), len(distinct) - 1)
            np.add.at(counts, places[distinct[places] == runs], 1)
        return counts[inverse]

    def duplicates(self, windows: Windows) -> np.ndarray:
        """How often each window's suffix occurs; at least 1, for the window itself."""
        blocks = [suffix_hashes(windows[start : start + 8192]) for start in range(0, len(windows), 8192)]
        return np.maximum(1, self.count_runs(np.concatenate([np.empty(0, np.uint64), *blocks])))


def suffix_hashes(windows: Windows) -> np.ndarray:
    return run_hashes(windows[:, PREFIX:])[:, 0]
