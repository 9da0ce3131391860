"""Rows of token ids of any lengths, and the few shapes that they are padded to so that little is compiled."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from memojax.errors import UserError
from memojax.lm import Counts
from memojax.shapes import Rows

_SHORTEST = 16  # No bucket is shorter.
_WORTH_COMPILING = 16  # A shape that fewer rows have gets no program of its own.
_MOST_CANDIDATES = 2048


class Sequences(NamedTuple):
    ids: Int[np.ndarray, "row position"]  # Each row starts at the left, and what follows its end means nothing.
    lengths: Counts

    def take(self, rows: np.ndarray) -> "Sequences":
        return Sequences(self.ids[rows], self.lengths[rows])

    @property
    def filled(self) -> np.ndarray:
        """Marks the places of `ids` that hold a token."""
        return np.arange(self.ids.shape[1]) < self.lengths[:, None]

    def placed(self, starts: Any, length: int) -> Int[np.ndarray, "row length"]:
        """Returns rows of `length` zeros, in which each sequence stands from its own start on."""
        positions = np.arange(length) - np.reshape(starts, (-1, 1))
        inside = (positions >= 0) & (positions < self.lengths[:, None])
        return np.take_along_axis(self.ids, np.where(inside, positions, 0), axis=1) * inside


SequencesLike = Sequences | np.ndarray | Sequence[Any]


def as_sequences(given: SequencesLike, vocab_size: int) -> Sequences:
    """Takes a matrix or a list of rows. An id out of range is refused, since JAX would clamp it or give NaN."""
    if isinstance(given, Sequences):
        return given
    lengths = np.array(list(map(np.size, given)), int)
    ids = np.zeros((len(lengths), lengths.max(initial=1)), np.int64)
    for number, row in enumerate(map(np.asarray, given)):
        if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
            raise UserError(f"row {number} must be a list of at least one token id, not {row.dtype} {row.shape}")
        ids[number, : len(row)] = row
    for number, position in np.argwhere((ids < 0) | (ids >= vocab_size)):
        raise UserError(
            f"row {number} has the token id {ids[number, position]}, out of the model's range 0 to {vocab_size - 1}"
        )
    return Sequences(ids.astype(np.int32), lengths)


def candidate_ids(ids: np.ndarray, vocab_size: int) -> Int[np.ndarray, " candidate"]:
    """Returns a text's commonest tokens. If any token beats a true one, one of these nearly always does."""
    counts = np.bincount(ids.ravel(), minlength=vocab_size)
    return np.argsort(-counts, kind="stable")[: min(_MOST_CANDIDATES, -(-vocab_size // 8))]


def round_up(lengths: np.ndarray | float, step: float) -> np.ndarray:
    """Returns the next of the lengths that start at 16 and grow `step` times, rounded to a multiple of 8."""
    ladder = 8 * np.round(_SHORTEST * step ** np.arange(int(24 / np.log2(step))) / 8).astype(int)
    return ladder[np.searchsorted(ladder, lengths)]


class Bucket(NamedTuple):
    rows: Rows
    shape: list[int]
    is_common: bool  # Most of the call's rows have exactly this shape.


def buckets(shapes: Int[np.ndarray, "row 2"], rounded: Int[np.ndarray, "row 2"]) -> Iterator[Bucket]:
    """Groups rows by their `rounded` shapes, except that a shape which most rows share is used as it is.

    So the usual case pays for no padding. Smaller rows join that shape too, which saves compiling theirs.
    """
    rest = np.arange(len(shapes))
    if len(shapes):
        median = np.median(shapes, axis=0).astype(int)  # If most rows share a shape, this is it.
        count = (shapes == median).all(1).sum()
        if 2 * count > len(shapes) and count >= _WORTH_COMPILING:
            fits = (shapes <= median).all(1)
            yield Bucket(rest[fits], median.tolist(), is_common=True)
            rest = rest[~fits]
    for shape in np.unique(rounded[rest], axis=0):
        yield Bucket(rest[(rounded[rest] == shape).all(1)], shape.tolist(), is_common=False)
