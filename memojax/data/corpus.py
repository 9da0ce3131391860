"""A tokenized corpus, kept in a temporary file so that its size does not count against memory."""

import array
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.data.answers import Answer
from memojax.data.examples import Document
from memojax.data.formats import write_temporary
from memojax.data.hashing import run_hashes
from memojax.data.rendering import Rendering
from memojax.data.table import Samples, token_type
from memojax.errors import UserError
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Shape, Suffixes, Windows

# Stands after each document, so that no run of tokens crosses from one to the next.
BREAK = -1
_PIECE = 1 << 16  # characters tokenized in one go
_BATCH = 1 << 20
_SEGMENT = 1 << 18  # tokens hashed in one go
# No token spans the place before a single space between two words.
_SAFE_CUT = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_WORD = "a"
_WINDOWS = 8192  # read in one go


class _Piece(NamedTuple):
    content: str | np.ndarray
    last: bool  # of its document
    inside: bool = False  # It starts at a safe cut.


class Corpus:
    """A position is a token's index in the whole corpus. Without a tokenizer, every document must be ids.

    An id that is not below `vocab`, the size of the model's embedding, is refused.
    """

    def __init__(self, documents: Iterable[Document], tokenizer: Tokenizer | None, vocab: int = 2**31) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (closed by __exit__)
        self.names: list[str] = []  # of each document
        self.ids: list[Any] = []  # of each record
        self.renderings: list[Rendering | None] = []  # of each record
        self.length = 0
        self._records, self._answers = array.array("q"), array.array("q")
        starts, keys, digest = array.array("q", [0]), array.array("Q"), hashlib.sha256()
        own, last_ids = hashlib.blake2b(digest_size=8), array.array("q")
        with progress.bar("Tokenizing", None, "token", quiet_for=1) as bar:
            for ids, last in _tokenize(self._pieces(documents, tokenizer), tokenizer):
                require_known(self.names[len(starts) - 1], ids, vocab)
                ids = ids.astype(np.int32, copy=False)
                ids = np.append(ids, np.int32(BREAK)) if last else ids
                write_temporary(self._file, ids.tobytes())
                digest.update(ids.data)
                own.update(ids.data)
                self.length += len(ids)
                bar.update(len(ids))
                if last:
                    starts.append(self.length)
                    last_ids.append(ids[-2:][0])
                    keys.frombytes(own.digest())
                    own = hashlib.blake2b(digest_size=8)
        digest.update(self._answers)
        self.starts, self.digest = np.array(starts), digest.hexdigest()
        self.keys = np.array(keys, np.uint64)  # a hash of each document's tokens
        self.records = np.array(self._records, np.int64)  # the record that each document belongs to
        self.last_ids = np.array(last_ids, np.int64)  # of each document
        # Each answer has its `document` and the fields of an `Answer`, whose places are positions here.
        columns = ("document", *Answer._fields)
        self.answers: Any = (
            np.array(self._answers, np.int64).view([(name, np.int64) for name in columns]).view(np.recarray)
        )
        for name in ("start", "end", "turn_start", "turn_end"):
            self.answers[name] += self.starts[self.answers["document"]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _pieces(self, documents: Iterable[Document], tokenizer: Tokenizer | None) -> Iterator[_Piece]:
        for name, content, answers, id_, continues, rendering, _ in documents:
            if not continues:
                self.ids.append(id_)
                self.renderings.append(rendering)
            self._records.append(len(self.ids) - 1)
            self._answers.extend(value for answer in answers for value in (len(self.names), *answer))
            self.names.append(name)
            if isinstance(content, np.ndarray):
                for start in range(0, max(1, len(content)), _BATCH):
                    yield _Piece(np.array(content[start : start + _BATCH]), start + _BATCH >= len(content))
            elif tokenizer is None:
                raise UserError(f"{name} holds text, and the model has no tokenizer; name one with --tokenizer")
            else:
                yield from _cut([content] if isinstance(content, str) else content)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return np.diff(self.starts) - 1

    @property
    def record_names(self) -> list[str]:
        return [self.names[first] for first in np.flatnonzero(np.diff(self.records, prepend=-1))]

    def read(self, position: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._file.fileno(), 4 * count, 4 * position), np.int32)

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def holds_window(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Tells whether a whole window of one document starts at each position."""
        inside = (positions >= 0) & (positions < self.length)
        return inside & (positions + length < self.starts[self.documents_at(np.where(inside, positions, 0)) + 1])

    def positions(self, stride: int, length: int) -> np.ndarray:
        """Returns where windows of `length` tokens start, if each document has one every `stride` tokens."""
        counts = np.maximum(0, (self.lengths - length) // stride + 1)
        return np.repeat(self.starts[:-1] - stride * (counts.cumsum() - counts), counts) + stride * np.arange(
            counts.sum()
        )

    def windows(self, positions: np.ndarray, length: int) -> Windows:
        return np.array([self.read(position, length) for position in positions], np.int32).reshape(-1, length)

    def table(self, positions: np.ndarray, shape: Shape, tokenizer: Tokenizer | None, vocab: int) -> Samples:
        """Returns the windows that start there, with their places and their text. A window's id is its position."""
        samples = Samples(pa.array(positions), self.windows(positions, shape.length).astype(token_type(vocab)), shape)
        documents = self.documents_at(positions)
        carried = {"source": [self.names[one] for one in documents], "token_offset": positions - self.starts[documents]}
        carried |= {"text": tokenizer.decode(samples.tokens)} if tokenizer else {}
        samples.carried = {name: pa.chunked_array([values]) for name, values in carried.items()}
        return samples

    def hashes(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Hashes the run of `length` tokens that starts at each position."""
        parts = np.split(positions, range(_WINDOWS, len(positions), _WINDOWS))
        return np.concatenate([run_hashes(self.windows(part, length), length)[:, 0] for part in parts])

    def count_runs(self, hashes: np.ndarray, length: int) -> np.ndarray:
        """Counts how often each hashed run of tokens occurs, at any offset."""
        distinct, inverse = np.unique(hashes, return_inverse=True)
        counts = np.zeros(len(distinct), np.int64)
        for start in range(0, self.length - length if len(distinct) else 0, _SEGMENT):
            runs = np.sort(run_hashes(self.read(start, _SEGMENT + length - 1), length))
            places = np.minimum(np.searchsorted(distinct, runs), len(distinct) - 1)
            np.add.at(counts, places[distinct[places] == runs], 1)
        return counts[inverse]

    def duplicates(self, suffixes: Suffixes) -> np.ndarray:
        """Counts how often each suffix occurs, which is at least once, for its own window."""
        parts = np.split(suffixes, range(_WINDOWS, len(suffixes), _WINDOWS))
        hashes = np.concatenate([run_hashes(part, part.shape[1])[:, 0] for part in parts])
        return np.maximum(1, self.count_runs(hashes, suffixes.shape[1]))


def require_known(name: str, ids: np.ndarray, vocab: int) -> None:
    """The model has no embedding for an id out of its range, so a test of that text would mean nothing."""
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise UserError(
            f"{name}: token id {bad} is out of the model's range 0 to {vocab - 1}; "
            "the tokenizer may not be the model's, or may have tokens that the model's embedding lacks"
        )


def _cut(parts: Iterable[str]) -> Iterator[_Piece]:
    """One document's text, in pieces that have the same tokens apart as together."""
    text, inside = "", False
    for part in itertools.chain(parts, [None]):
        text, start = text + (part or ""), 0
        while len(text) - start > (_PIECE if part is None else _BATCH):
            cut = _SAFE_CUT.search(text, start + _PIECE, start + _BATCH)
            if (end := cut.start() if cut else start + _BATCH) >= len(text):
                break
            yield _Piece(text[start:end], False, inside)
            start, inside = end, cut is not None
        text = text[start:]
    yield _Piece(text, True, inside)


def _tokenize(pieces: Iterable[_Piece], tokenizer: Tokenizer | None) -> Iterator[tuple[np.ndarray, bool]]:
    """Some tokenizers add a space before a text, so an inner piece goes in behind a word that is then dropped."""
    if tokenizer is None:
        yield from ((np.asarray(content), last) for content, last, _ in pieces)
        return
    lead, waiting = len(tokenizer.encode([_WORD])[0]), iter(pieces)
    while True:
        batch, size = [], 0
        for piece in waiting:
            batch.append(piece)
            if (size := size + len(piece.content) + 16) >= _BATCH:
                break
        if not batch:
            return
        encoded = iter(tokenizer.encode([_WORD * p.inside + p.content for p in batch if isinstance(p.content, str)]))
        for content, last, inside in batch:
            yield next(encoded)[lead * inside :] if isinstance(content, str) else content, last
