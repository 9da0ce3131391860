"""A tokenized corpus, kept in a temporary file so that its size does not count against memory."""

import array
import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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
_BREAK = np.int32(-1)
_PIECE = 65_536  # characters after which a long text is cut
_BATCH = 1_048_576  # characters that are tokenized at once
_SEGMENT = 262_144  # tokens that are hashed at once
_WINDOWS_AT_ONCE = 8192
# No token spans the place before a single space between two words.
_SAFE_CUT = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
# Some tokenizers add a space before a text. So a piece that starts at a safe cut is tokenized behind this word.
_FILLER_WORD = "a"


class _Piece(NamedTuple):
    """A part of a document that is small enough to tokenize or to copy at once."""

    content: str | np.ndarray
    ends_document: bool
    has_filler: bool = False  # Its text starts with `_FILLER_WORD`, whose tokens are not the document's.


class Corpus(contextlib.ExitStack):
    """The tokens of all documents, one after the other. Leaving its `with` block deletes their temporary file.

    A position is a token's index in the whole corpus. Without a tokenizer, every document must be ids. An id that is
    not below `vocab`, the size of the model's embedding, is refused.
    """

    def __init__(self, documents: Iterable[Document], tokenizer: Tokenizer | None, vocab: int = 2**31) -> None:
        super().__init__()
        self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self.names: list[str] = []  # of each document
        self.ids: list[Any] = []  # of each record
        self.renderings: list[Rendering | None] = []  # of each record
        self.length = 0
        self._records = array.array("q")
        self._answers = array.array("q")
        starts = array.array("q", [0])
        last_ids = array.array("q")
        keys = bytearray()
        corpus_hash = hashlib.sha256()
        document_hash = hashlib.blake2b(digest_size=8)
        with progress.bar("Tokenizing", None, "token", quiet_for=1) as bar:
            for ids, ends_document in _tokenize(self._register(documents, tokenizer), tokenizer):
                require_known(self.names[len(last_ids)], ids, vocab)
                ids = np.append(ids, _BREAK) if ends_document else ids
                data = ids.astype(np.int32).tobytes()
                write_temporary(self._file, data)
                corpus_hash.update(data)
                document_hash.update(data)
                self.length += len(ids)
                bar.update(len(ids))
                if ends_document:
                    starts.append(self.length)
                    last_ids.append(int(ids[-2:][0]))
                    keys += document_hash.digest()
                    document_hash = hashlib.blake2b(digest_size=8)
        corpus_hash.update(self._answers)
        self.digest = corpus_hash.hexdigest()
        self.starts = np.array(starts)  # the first position of each document, and then the corpus's length
        self.keys = np.frombuffer(keys, np.uint64)  # a hash of each document's tokens
        self.records = np.array(self._records)  # the record that each document belongs to
        self.last_ids = np.array(last_ids)  # of each document
        # Each answer has its `document` and the fields of an `Answer`, whose places are positions here.
        fields = [(name, np.int64) for name in ("document", *Answer._fields)]
        self.answers: Any = np.array(self._answers).view(fields, np.recarray)
        for name in ("start", "end", "turn_start", "turn_end"):
            self.answers[name] += self.starts[self.answers.document]

    def _register(self, documents: Iterable[Document], tokenizer: Tokenizer | None) -> Iterator[_Piece]:
        """Notes each document's name, record and answers, and yields its content in pieces."""
        for name, content, answers, record_id, continues, rendering, _ in documents:
            if not continues:
                self.ids.append(record_id)
                self.renderings.append(rendering)
            self._records.append(len(self.ids) - 1)
            for answer in answers:
                self._answers.extend((len(self.names), *answer))
            self.names.append(name)
            if isinstance(content, np.ndarray):
                for start in range(0, max(1, len(content)), _BATCH):
                    yield _Piece(np.array(content[start : start + _BATCH]), start + _BATCH >= len(content))
            elif tokenizer:
                yield from _cut_text([content] if isinstance(content, str) else content)
            else:
                raise UserError(f"{name} holds text, and the model has no tokenizer; name one with --tokenizer")

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return np.diff(self.starts) - 1

    @property
    def record_names(self) -> list[str]:
        """The name of each record, which is that of its first document."""
        return [self.names[first] for first in np.flatnonzero(np.diff(self.records, prepend=-1))]

    def read(self, position: int, count: int) -> np.ndarray:
        """Returns `count` ids from this position on, with -1 after the end of each document."""
        return np.frombuffer(os.pread(self._file.fileno(), 4 * count, 4 * position), np.int32)

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the number of the document in which each position lies."""
        return np.searchsorted(self.starts, positions, "right") - 1

    def holds_window(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Tells whether a whole window of one document starts at each position."""
        # A position past the corpus's end counts as in its last document, and one before its start fails below.
        document_ends = self.starts.take(self.documents_at(positions) + 1, mode="clip")
        return (positions >= 0) & (positions + length < document_ends)

    def positions(self, stride: int, length: int) -> np.ndarray:
        """Returns where windows of `length` tokens start, if each document has one every `stride` tokens."""
        counts = np.maximum(0, (self.lengths - length) // stride + 1)
        windows_before = counts.cumsum() - counts
        return np.repeat(self.starts[:-1] - stride * windows_before, counts) + stride * np.arange(counts.sum())

    def windows(self, positions: np.ndarray, length: int) -> Windows:
        """Returns the `length` ids from each position on."""
        return np.array([self.read(position, length) for position in positions], np.int32).reshape(-1, length)

    def table(self, positions: np.ndarray, shape: Shape, tokenizer: Tokenizer | None, vocab: int) -> Samples:
        """Returns the windows that start there, with their places and their text. A window's id is its position."""
        samples = Samples(pa.array(positions), self.windows(positions, shape.length).astype(token_type(vocab)), shape)
        documents = self.documents_at(positions)
        samples.carried["source"] = pa.chunked_array([[self.names[document] for document in documents]])
        samples.carried["token_offset"] = pa.chunked_array([positions - self.starts[documents]])
        if tokenizer:
            samples.carried["text"] = pa.chunked_array([tokenizer.decode(samples.tokens)])
        return samples

    def hashes(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Hashes the run of `length` tokens that starts at each position."""
        return np.concatenate([run_hashes(self.windows(part, length), length)[:, 0] for part in _blocks(positions)])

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
        length = suffixes.shape[1]
        hashes = np.concatenate([run_hashes(part, length)[:, 0] for part in _blocks(suffixes)])
        return np.maximum(1, self.count_runs(hashes, length))


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Splits rows into blocks that are small enough to hash at once."""
    return np.array_split(rows, len(rows) // _WINDOWS_AT_ONCE + 1)


def require_known(name: str, ids: np.ndarray, vocab: int) -> None:
    """Refuses ids that the model has no embedding for, since a test of that text would mean nothing."""
    if ((ids < 0) | (ids >= vocab)).any():
        raise UserError(
            f"{name}: a token id is out of the model's range 0 to {vocab - 1}; "
            "the tokenizer may not be the model's, or may have tokens that the model's embedding lacks"
        )


def _cut_text(parts: Iterable[str]) -> Iterator[_Piece]:
    """Yields one document's text in pieces that have the same tokens apart as together, if it has safe cuts."""
    text = ""
    start = 0  # of the next piece
    filler = ""
    for part in parts:
        text = text[start:] + part
        start = 0
        while True:
            safe_cut = _SAFE_CUT.search(text, start + _PIECE, start + _BATCH)
            end = safe_cut.start() if safe_cut else start + _BATCH
            if end >= len(text):
                break
            yield _Piece(filler + text[start:end], False, bool(filler))
            start = end
            filler = _FILLER_WORD if safe_cut else ""
    yield _Piece(filler + text[start:], True, bool(filler))


def _tokenize(pieces: Iterable[_Piece], tokenizer: Tokenizer | None) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields the ids of each piece, and whether it ends its document. Without a tokenizer, all pieces are ids."""
    for batch in _batches(pieces):
        texts = [piece.content for piece in batch if isinstance(piece.content, str)]
        encoded = iter(tokenizer.encode([_FILLER_WORD, *texts]) if tokenizer else [])
        filler_length = len(next(encoded, ()))
        for content, ends_document, has_filler in batch:
            ids = next(encoded) if isinstance(content, str) else content
            yield ids[filler_length:] if has_filler else ids, ends_document


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Groups pieces into batches of about `_BATCH` characters. The last may be empty."""
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content) + 16  # Even an empty piece takes memory.
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    yield batch
