"""ROUGE between each window's prefix and suffix, with token ids as words."""

import numpy as np
from jaxtyping import Float

from memojax.shapes import PREFIX, SUFFIX, Windows

_BLOCK = 4096  # windows at a time, so that the bit sets stay in the cache


def rouge(windows: Windows) -> tuple[Float[np.ndarray, " window"], Float[np.ndarray, " window"]]:
    """ROUGE-L and ROUGE-3. Both sides are equally long, so precision, recall and F1 are one number."""
    rouge_l, rouge_3 = np.empty((2, len(windows)))
    for start in range(0, len(windows), _BLOCK):
        rows = slice(start, start + _BLOCK)
        tokens = np.ascontiguousarray(windows[rows].T)
        # Bit i of matches[j] says that prefix token i equals suffix token j.
        matches = np.zeros((SUFFIX, tokens.shape[1]), np.uint32)
        for i in range(PREFIX):
            matches |= (tokens[PREFIX:] == tokens[i]) * np.uint32(1 << i)
        rouge_l[rows] = _longest_common_subsequence(matches) / SUFFIX
        rouge_3[rows] = _shared_trigrams(matches) / (SUFFIX - 2)
    return rouge_l, rouge_3


def _longest_common_subsequence(matches: np.ndarray) -> np.ndarray:
    """The bit-parallel recurrence: a row of the usual table is kept as the places where it does not step up."""
    flat = np.full(matches.shape[1], 0xFFFFFFFF, np.uint32)
    for match in matches:
        hit = flat & match
        flat = (flat + hit) | (flat - hit)
    return np.bitwise_count(~flat)


def _shared_trigrams(matches: np.ndarray) -> np.ndarray:
    """Each suffix trigram uses up the first equal prefix trigram still free, which clips the counts."""
    used = np.zeros(matches.shape[1], np.uint32)
    for equal in matches[:-2] & (matches[1:-1] >> 1) & (matches[2:] >> 2):
        free = equal & ~used
        used |= free & -free
    return np.bitwise_count(used)
