"""Reads token ids from .npy files, and from .bin files with or without Megatron's .idx."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memojax.data.formats import FileKind, Malformed, opening, shown, unpacked
from memojax.errors import UserError
from memojax.shapes import Windows

_PYTHIA_ROW_TOKENS = 2049
_UINT16_VOCAB = 65_536
# An .idx starts with its mark, its version, the code of the ids' type, and the numbers of sequences and of bounds.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# A file of llm.c starts with a header, whose first number tells the type of its ids.
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER_BYTES = 1024


def read_ids(path: Path, kind: FileKind, vocab: int, bin_type: str | None) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each document's number, from 1, and its ids. The number is 0 if the whole file is one document."""
    index = path.with_suffix(".idx")
    with opening(path), unpacked(path) as plain:
        if kind == "bin" and (index.exists() or index.is_symlink()):
            yield from enumerate(_megatron_documents(plain, index), 1)
            return
        ids = np.lib.format.open_memmap(plain, "r") if kind == "npy" else _map_bin(plain, vocab, bin_type)
        if ids is None:
            raise UserError(
                f"{shown(path)} has no .idx file, and its ids do not show how wide they are; "
                "give --bin_type=uint16 or --bin_type=uint32"
            )
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
            raise Malformed(
                f"it must hold integer token ids in one or two dimensions, not {ids.dtype.name} {ids.shape}"
            )
        yield from enumerate(ids, 1) if ids.ndim == 2 else [(0, ids)]


def read_windows(path: Path, kind: FileKind, length: int) -> Windows:
    """Returns the windows of a table: the rows of a .npy, or the start of each row of Pythia's .bin."""
    with unpacked(path) as plain:
        if kind == "npy":
            ids = np.lib.format.open_memmap(plain, "r")
            if ids.shape[1:] != (length,):
                raise Malformed(f"it has shape {ids.shape}; windows must have {length} tokens: shape (rows, {length})")
            return ids
        if plain.stat().st_size % (2 * _PYTHIA_ROW_TOKENS) or _guess_type(plain, _UINT16_VOCAB) in ("<u4", "<i8"):
            raise Malformed("it is not whole rows of 2,049 uint16 tokens; if it is a shard, join the shards")
        return np.memmap(plain, "<u2", "r").reshape(-1, _PYTHIA_ROW_TOKENS)[:, :length]


def _map_bin(path: Path, vocab: int, bin_type: str | None) -> np.ndarray | None:
    """Returns the ids of a .bin without an index, in rows if it is Pythia's. None says that their type is unknown."""
    llmc_type = _LLMC_TYPES.get(np.fromfile(path, "<i4", 1)[0])
    if llmc_type:
        return np.memmap(path, llmc_type, "r", _LLMC_HEADER_BYTES)
    id_type = bin_type or _guess_type(path, vocab)
    if not id_type:
        return None
    ids = np.memmap(path, id_type, "r")
    return ids if len(ids) % _PYTHIA_ROW_TOKENS else ids.reshape(-1, _PYTHIA_ROW_TOKENS)


def _guess_type(path: Path, vocab: int) -> str | None:
    """Returns the type of a .bin's ids as its first 2 MB show it, or None if they do not.

    No vocabulary has a million ids, so the upper half of every 32-bit id is under 16. Text in 16-bit ids has no such
    pattern. But 16 bits cannot be right for a larger vocabulary, unless the user says so.
    """
    words = np.fromfile(path, "<u4", 524_288)
    if not words.any():
        return None
    small_share = np.mean(words[words > 0] >> 16 < 16)  # Zeros may be padding, and look the same at any width.
    if small_share == 1:
        return "<u4" if words[1::2].any() else "<i8"
    return "<u2" if small_share < 0.9 and vocab <= _UINT16_VOCAB else None


def _megatron_documents(path: Path, index: Path) -> Iterator[np.ndarray]:
    """Returns the ids of each document in Megatron's .bin.

    Its index lists each sequence's length and place in the .bin, and then the sequences that start a document.
    """
    with opening(index), index.open("rb") as file:
        header = file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size)
        mark, version, type_code, sequence_count, bound_count = _INDEX_HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or type_code not in _INDEX_TYPES:
            raise Malformed("it is not a Megatron index of integer ids")
        lengths = np.fromfile(file, "<i4", sequence_count)
        byte_offsets = np.fromfile(file, "<i8", sequence_count)
        bounds = np.fromfile(file, "<i8", bound_count)
        if (len(byte_offsets), len(bounds)) != (sequence_count, bound_count):
            raise Malformed("it is cut short")
    ids = np.memmap(path, _INDEX_TYPES[type_code], "r")
    starts = np.r_[0, lengths.cumsum()]
    if starts[-1] != len(ids) or (byte_offsets != starts[:-1] * ids.itemsize).any() or (lengths < 0).any():
        raise Malformed(f"it has {len(ids):,} ids, and {shown(index.name)} lists other ones ({starts[-1]:,})")
    # Some writers mark no documents, and then each sequence is one.
    if bound_count > 1 and (bounds[0], bounds[-1]) == (0, sequence_count) and np.diff(bounds).min() >= 0:
        starts = starts[bounds]
    return (ids[start:end] for start, end in itertools.pairwise(starts))
