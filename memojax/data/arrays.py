"""Reads token ids from .npy files, and from .bin files with or without Megatron's .idx."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memojax.data.formats import Kind, Unreadable, opening, shown, unpacked
from memojax.errors import UserError
from memojax.shapes import Windows

PYTHIA_ROW = 2049
# An .idx starts with its mark, its version, the code of the ids' type, and the numbers of sequences and of bounds.
_INDEX_HEAD = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_TYPES, _LLMC_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024
_SAMPLE = 1 << 20  # 16-bit values by which a bare .bin's width is told


def index_of(path: Path) -> Path:
    return path.with_suffix(".idx")


def read_ids(path: Path, kind: Kind, vocab: int, bin_type: str | None) -> Iterator[tuple[int | None, np.ndarray]]:
    """Yields each document's number and ids. The number is None if the whole file is one document."""
    with opening(path), unpacked(path) as plain:
        if kind is Kind.NPY:
            ids: np.ndarray = np.lib.format.open_memmap(plain, mode="r")
        elif index_of(path).exists() or index_of(path).is_symlink():
            yield from enumerate(_indexed(plain, index_of(path)), 1)
            return
        elif llmc_type := _llmc_type(plain):
            ids = np.memmap(plain, llmc_type, mode="r", offset=_LLMC_HEADER)
        else:
            type_ = np.dtype(bin_type).newbyteorder("<") if bin_type else _bare_type(plain, vocab)
            if type_ is None:
                raise UserError(
                    f"{shown(path)} has no .idx file, and its ids do not show how wide they are; "
                    "give --bin_type=uint16 or --bin_type=uint32"
                )
            ids = np.memmap(plain, type_, mode="r")
            ids = ids if len(ids) % PYTHIA_ROW else ids.reshape(-1, PYTHIA_ROW)
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
            raise Unreadable(
                f"{shown(path)} must hold integer token ids in one or two dimensions, not {ids.dtype} {ids.shape}"
            )
        yield from enumerate(ids, 1) if ids.ndim == 2 else [(None, ids)]


def read_windows(path: Path, kind: Kind, length: int) -> Windows:
    """Returns the windows of a table: the rows of a .npy, or the start of each row of Pythia's .bin."""
    with unpacked(path) as plain:
        if kind is Kind.NPY:
            ids = np.lib.format.open_memmap(plain, mode="r")
            if ids.ndim != 2 or ids.shape[1] != length:
                raise Unreadable(
                    f"{shown(path)} has shape {ids.shape}; windows must have {length} tokens: shape (rows, {length})"
                )
            return ids
        if plain.stat().st_size % (2 * PYTHIA_ROW) or _bare_type(plain, 1 << 16) in ("<u4", "<i8"):
            raise Unreadable(
                f"{shown(path)} is not whole rows of {PYTHIA_ROW:,} uint16 tokens; if it is a shard, join the shards"
            )
        return np.memmap(plain, "<u2", mode="r").reshape(-1, PYTHIA_ROW)[:, :length]


def _llmc_type(path: Path) -> str | None:
    """Returns the type of the ids in a file of llm.c, whose header starts with a number that tells it."""
    first = np.fromfile(path, "<i4", 1)
    return _LLMC_TYPES.get(int(first[0])) if first.size else None


def _bare_type(path: Path, vocab: int) -> np.dtype | None:
    """Tells the ids' type from the file's start, or returns None.

    No vocabulary has a million ids, so the upper half of every 32-bit id is under 16. Text in 16-bit ids has no such
    pattern. But 16 bits cannot be right for a larger vocabulary, unless the user says so.
    """
    halves = np.fromfile(path, "<u2", _SAMPLE)
    pairs = halves[: len(halves) // 2 * 2].reshape(-1, 2)
    if not pairs.any():
        return None
    small = (pairs[pairs.any(1), 1] < 16).mean()  # Zeros may be padding, and look the same at any width.
    if small == 1:
        return np.dtype("<u4" if pairs[1::2].any() else "<i8")
    return np.dtype("<u2") if small < 0.9 and vocab <= 1 << 16 else None


def _indexed(path: Path, index: Path) -> Iterator[np.ndarray]:
    """The index lists each sequence's length and place in the .bin, and then the sequences that start a document."""
    with opening(index), index.open("rb") as file:
        mark, version, code, count, bound_count = _INDEX_HEAD.unpack(
            file.read(_INDEX_HEAD.size).ljust(_INDEX_HEAD.size)
        )
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_TYPES:
            raise ValueError("it is not a Megatron index of integer ids")
        if index.stat().st_size < _INDEX_HEAD.size + 12 * count + 8 * bound_count:
            raise ValueError("it is cut short")
        lengths, places, bounds = (
            np.fromfile(file, *part) for part in (("<i4", count), ("<i8", count), ("<i8", bound_count))
        )
    ids = np.memmap(path, _INDEX_TYPES[code], mode="r")
    starts = np.r_[0, lengths.cumsum(dtype=np.int64)]
    if starts[-1] != len(ids) or (places != starts[:-1] * ids.itemsize).any() or (lengths < 0).any():
        raise ValueError(f"it has {len(ids):,} ids, and {shown(index.name)} lists other ones ({starts[-1]:,})")
    if len(bounds) < 2 or (bounds[0], bounds[-1]) != (0, count) or (np.diff(bounds) < 0).any():
        bounds = np.arange(count + 1)  # Some writers mark no documents, and then each sequence is one.
    return (ids[start:end] for start, end in itertools.pairwise(starts[bounds]))
