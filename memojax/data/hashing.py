"""64-bit hashes of runs of tokens, by which equal and overlapping windows are found."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Integer, UInt64

from memojax.shapes import Windows

_BASE = 0x9E3779B97F4A7C15
_BLOCK = 8192


def scramble(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Applies SplitMix64's output function, a bijection that makes related inputs look unrelated."""
    values = values.astype(np.uint64) + (seed + 1) * _BASE % 2**64
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def run_hashes(tokens: Integer[np.ndarray, "... position"], length: int) -> UInt64[np.ndarray, "... run"]:
    """Hashes the `length` tokens from each position on. The hash is a polynomial, built by doubling the run."""
    hashes = scramble(tokens)
    covered = 1  # tokens in the run that each hash stands for so far
    while covered < length:
        shift = min(covered, length - covered)
        hashes = hashes[..., :-shift] * pow(_BASE, covered, 2**64) + hashes[..., shift:]
        covered += shift
    return hashes


def window_hashes(windows: Windows) -> UInt64[np.ndarray, " window"]:
    """Hashes each whole window, whatever the type of its integers."""
    weights = scramble(np.arange(windows.shape[1])) | 1
    blocks = [windows[start : start + _BLOCK].astype(np.uint64) @ weights for start in range(0, len(windows), _BLOCK)]
    return scramble(np.concatenate([np.empty(0, np.uint64), *blocks]))


def span_hashes(
    rows: Sequence[np.ndarray], owners: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> UInt64[np.ndarray, " span"]:
    """Hashes spans of rows, each with all that stands before it in the row that owns it, and nothing after it."""
    offsets = np.cumsum([0, *map(len, rows)])
    places = np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))
    sums = np.append(np.uint64(0), scramble(places << 32 | np.concatenate(rows)).cumsum())
    return scramble(sums[offsets[owners] + ends] - sums[offsets[owners]]) + scramble(starts, seed=1)
