"""ROUGE between each window's prefix and suffix, with token ids as words."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from memojax.shapes import Windows

_BLOCK = 4096  # windows at a time, so that the bit sets stay in the cache


def rouge(windows: Windows, prefix: int) -> tuple[Float[np.ndarray, " window"], Float[np.ndarray, " window"]]:
    """Returns ROUGE-L and ROUGE-3, each as the share of the suffix that also stands in the prefix.

    With a prefix as long as the suffix this equals the F1. An F1 would hide a copied suffix behind a long prefix.
    """
    suffix = windows.shape[1] - prefix
    if prefix > 64:
        pairs = [rouge_of_pair(window[:prefix], window[prefix:]) for window in windows.tolist()]
        return tuple(np.reshape(pairs, (-1, 2)).T)  # type: ignore[return-value]
    bits = np.uint32 if prefix <= 32 else np.uint64
    rouge_l, rouge_3 = np.empty((2, len(windows)))
    for start in range(0, len(windows), _BLOCK):
        rows = slice(start, start + _BLOCK)
        tokens = np.ascontiguousarray(windows[rows].T)
        # Bit i of matches[j] says that prefix token i equals suffix token j.
        matches: np.ndarray = np.zeros((suffix, tokens.shape[1]), bits)
        for i in range(prefix):
            matches |= (tokens[prefix:] == tokens[i]) * np.array(1 << i, bits)
        rouge_l[rows] = np.bitwise_count(_common_subsequence_bits(matches, prefix)) / suffix
        rouge_3[rows] = _shared_trigrams(matches) / max(1, suffix - 2)
    return rouge_l, rouge_3


def rouge_of_pair(context: list[int], suffix: list[int]) -> tuple[float, float]:
    """Returns ROUGE-L and ROUGE-3 of one suffix against a context of any length, as shares of the suffix.

    Any long text holds half of a short one's words in the right order, scattered. So ROUGE-L is the best over
    stretches of the context, each four times as long as the suffix and at least 128 tokens, which overlap by half.
    """
    places: dict[int, int] = collections.defaultdict(int)  # For each token, a bit marks each of its places.
    for place, token in enumerate(context):
        places[token] |= 1 << place
    width = max(128, 4 * len(suffix))
    longest = max(
        _common_subsequence_bits((places[token] >> start for token in suffix), width).bit_count()
        for start in range(0, max(1, len(context) - width // 2), width // 2)
    )
    shared_trigrams = _count_trigrams(context) & _count_trigrams(suffix)
    return longest / len(suffix), shared_trigrams.total() / max(1, len(suffix) - 2)


def _count_trigrams(ids: list[int]) -> collections.Counter:
    return collections.Counter(zip(ids, ids[1:], ids[2:], strict=False))


def _common_subsequence_bits(matches: Iterable[Any], width: int) -> Any:
    """Returns a bit set with as many ones as the longest common subsequence of a prefix and a suffix has tokens.

    `matches` has a bit set for each suffix token, which marks the equal tokens of a prefix of `width` tokens. The sets
    are integers or arrays of them. The recurrence keeps a row of the usual table as the places where it is flat.
    """
    flat = ones = (1 << width) - 1
    for match in matches:
        hit = flat & match & ones
        flat = (flat + hit) | (flat - hit)
    return ~flat & ones


def _shared_trigrams(matches: np.ndarray) -> np.ndarray:
    """Counts the trigrams that each suffix shares with its prefix, given the bit sets of their equal tokens.

    Each suffix trigram uses up the first equal prefix trigram still free, which clips the counts.
    """
    used = np.zeros(matches.shape[1], matches.dtype)
    for equal in matches[:-2] & (matches[1:-1] >> 1) & (matches[2:] >> 2):
        free = equal & ~used
        used |= free & -free
    return np.bitwise_count(used)
