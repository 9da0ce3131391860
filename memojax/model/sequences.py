"""Rows of token ids of any lengths, and the few shapes that they are padded to so that little is compiled."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from memojax.errors import UserError

_SHORTEST = 16  # No bucket is shorter.
_WORTH_COMPILING = 16  # A shape that fewer rows have gets no program of its own, unless they came as one matrix.


class Sequences(NamedTuple):
    ids: Int[np.ndarray, "row position"]  # Each row starts at the left, and what follows its end means nothing.
    lengths: Int[np.ndarray, " row"]
    uniform: bool  # The rows came as one matrix, which says that the caller works at this shape.

    def take(self, rows: np.ndarray) -> "Sequences":
        return Sequences(self.ids[rows], self.lengths[rows], self.uniform)

    @property
    def filled(self) -> np.ndarray:
        """Marks the places of `ids` that hold a token."""
        return np.arange(self.ids.shape[1]) < self.lengths[:, None]

    def placed(self, starts: Any, length: int) -> Int[np.ndarray, "row length"]:
        """Returns rows of `length` zeros, in which each sequence stands from its own start on."""
        places = np.arange(length) - np.reshape(starts, (-1, 1))
        inside = (places >= 0) & (places < self.lengths[:, None])
        return np.take_along_axis(self.ids, np.where(inside, places, 0), axis=1) * inside


SequencesLike = Sequences | np.ndarray | Sequence[Any]


def as_sequences(given: SequencesLike, vocab: int) -> Sequences:
    """Takes a matrix or a list of rows. An id out of range is refused, since JAX would clamp it or give NaN."""
    if isinstance(given, Sequences):
        return given
    uniform = isinstance(given, np.ndarray) and given.ndim == 2
    rows = [np.asarray(row) for row in (given[:1] if uniform else given)]
    for number, row in enumerate(rows):
        if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
            raise UserError(f"row {number} must be a list of at least one token id, not {row.dtype} {row.shape}")
    if uniform:
        ids = np.asarray(given)
        lengths = np.full(len(ids), ids.shape[1])
    else:
        lengths = np.array([len(row) for row in rows], int)
        ids = np.zeros((len(rows), lengths.max(initial=1)), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
    if (bad := np.argwhere((ids < 0) | (ids >= vocab))).size:
        raise UserError(
            f"row {bad[0, 0]} has the token id {ids[tuple(bad[0])]}, out of the model's range 0 to {vocab - 1}"
        )
    return Sequences(ids.astype(np.int32), lengths, uniform)


def round_up(lengths: np.ndarray, step: float) -> np.ndarray:
    """Returns the next of the lengths that start at 16 and grow `step` times, rounded to a multiple of 8."""
    ladder = 8 * np.round(_SHORTEST * step ** np.arange(int(24 / np.log2(step))) / 8).astype(int)
    return ladder[np.searchsorted(ladder, lengths)]


class Bucket(NamedTuple):
    rows: Int[np.ndarray, " row"]
    shape: tuple[int, ...]
    common: bool  # Most of the call's rows have exactly this shape.


def buckets(shapes: Int[np.ndarray, "row 2"], rounded: Int[np.ndarray, "row 2"], uniform: bool) -> Iterator[Bucket]:
    """Groups rows by their `rounded` shapes, except that a shape which most rows share is used as it is.

    So the usual case pays for no padding. Smaller rows join that shape too, which saves compiling theirs.
    """
    rest = np.arange(len(shapes))
    if len(shapes):
        middle = np.median(shapes, axis=0).astype(int)  # If most rows share a shape, this is it.
        count = (shapes == middle).all(1).sum()
        if 2 * count > len(shapes) and (uniform or count >= _WORTH_COMPILING):
            inside = (shapes <= middle).all(1)
            yield Bucket(rest[inside], tuple(middle.tolist()), common=True)
            rest = rest[~inside]
    for shape in np.unique(rounded[rest], axis=0):
        yield Bucket(rest[(rounded[rest] == shape).all(1)], tuple(shape.tolist()), common=False)
