"""Puts several texts into one row, so that a few lengths of row serve all texts with next to no padding."""

import bisect
import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from memojax.backends.jax.sequences import round_up
from memojax.lm import Counts, Texts

_SHORTEST = 128  # Attention over a row of this length costs too little to be worth a program for shorter ones.

Pack = list[int]  # the numbers of the texts in one row


class Packed(NamedTuple):
    tokens: Int[np.ndarray, "row position"]
    starts: Int[np.ndarray, "row position"]  # where each token's own text begins
    positions: Int[np.ndarray, "row position"]  # those that are to be scored, and then the last of them again and again
    is_asked: Bool[np.ndarray, "row position"]  # marks the `positions` that are no such repeats


def packs(lengths: Counts, context_length: int, share: bool) -> dict[int, list[Pack]]:
    """Returns the rows of each length. The longest text left opens a row, and the longest that fit fill it up.

    Unless texts may `share` a row, each gets its own.
    """
    sizes = round_up(lengths.clip(_SHORTEST if share else 0), 2).clip(max=context_length).tolist()
    length_of = lengths.tolist().__getitem__
    waiting = np.argsort(lengths, kind="stable").tolist()
    found = collections.defaultdict(list)
    while waiting:
        first = waiting.pop()
        pack = [first]
        room = sizes[first] - length_of(first) if share else 0
        while fitting := bisect.bisect_right(waiting, room, key=length_of):
            pack.append(waiting.pop(fitting - 1))
            room -= length_of(pack[-1])
        found[sizes[first]].append(pack)
    return found


def packed(rows: list[Pack], size: int, texts: Texts, positions: Texts) -> Packed:
    """Writes the texts of each pack into a row of this size, and moves their `positions` along with them."""
    result = Packed(*(np.zeros((len(rows), size), kind) for kind in (int, int, int, bool)))
    for row, pack in enumerate(rows):
        start = count = 0
        for text in pack:
            end = start + len(texts[text])
            result.tokens[row, start:end] = texts[text]
            result.starts[row, start:] = start
            result.positions[row, count:] = start + positions[text].max(initial=0)
            result.positions[row, count : count + len(positions[text])] = start + positions[text]
            count += len(positions[text])
            start = end
        result.is_asked[row, :count] = True
    return result
