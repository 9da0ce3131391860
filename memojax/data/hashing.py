"""64-bit hashes of runs of tokens, by which equal and overlapping windows are found."""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Integer, UInt64

from memojax.shapes import Windows

_BASE = 0x9E3779B97F4A7C15
_BLOCK = 8192


def scramble(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """SplitMix64's output function: a bijection that makes related inputs look unrelated."""
    values = values.astype(np.uint64) + np.uint64((seed + 1) * _BASE % 2**64)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def run_hashes(tokens: Integer[np.ndarray, "... position"], length: int) -> UInt64[np.ndarray, "... run"]:
    """A hash of the `length` tokens from each position on: a polynomial, built by doubling the run's length."""
    hashes, covered = scramble(tokens), 1
    while shift := min(covered, length - covered):
        hashes = hashes[..., :-shift] * np.uint64(pow(_BASE, covered, 2**64)) + hashes[..., shift:]
        covered += shift
    return hashes


def window_hashes(windows: Windows) -> UInt64[np.ndarray, " window"]:
    weights = scramble(np.arange(windows.shape[1])) | np.uint64(1)
    blocks = [windows[start : start + _BLOCK].astype(np.uint64) @ weights for start in range(0, len(windows), _BLOCK)]
    return scramble(np.concatenate([np.empty(0, np.uint64), *blocks]))


def pair_hashes(contexts: Sequence[np.ndarray], continuations: Sequence[np.ndarray]) -> UInt64[np.ndarray, " pair"]:
    """Hashes rows of any lengths, each with the place at which its continuation starts."""
    rows = (
        np.r_[len(context), context, rest].astype(np.int32)
        for context, rest in zip(contexts, continuations, strict=True)
    )
    return np.frombuffer(b"".join(hashlib.blake2b(row.data, digest_size=8).digest() for row in rows), np.uint64)
