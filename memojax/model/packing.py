"""Puts several texts into one row, so that a few lengths of row serve all texts with next to no padding."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from memojax.model.sequences import round_up

_SHORTEST = 128  # Attention over a row of this length costs too little to be worth a program for shorter ones.

Pack = list[int]  # the numbers of the texts in one row


class Packed(NamedTuple):
    tokens: Int[np.ndarray, "row position"]
    starts: Int[np.ndarray, "row position"]  # where each token's own text begins
    places: Int[np.ndarray, "row position"]  # those that are wanted, and then the last of them again and again
    asked: Bool[np.ndarray, "row position"]  # marks the `places` that are no such repeats


def packs(lengths: Int[np.ndarray, " text"], context: int, share: bool) -> dict[int, list[Pack]]:
    """Returns the rows of each length. The longest text left opens a row, and the longest that fit fill it up."""
    waiting, found = np.argsort(lengths, kind="stable").tolist(), dict[int, list[Pack]]()
    sizes, own = np.minimum(round_up(lengths.clip(_SHORTEST * share), 2), context).tolist(), lengths.tolist()
    while waiting:
        pack = [waiting.pop()]
        room = (sizes[pack[0]] - own[pack[0]]) * share
        while fitting := bisect.bisect_right(waiting, room, key=own.__getitem__):
            pack.append(waiting.pop(fitting - 1))
            room -= own[pack[-1]]
        found.setdefault(sizes[pack[0]], []).append(pack)
    return found


def packed(rows: list[Pack], size: int, texts: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> Packed:
    """`wanted` has the places in each text that are asked about."""
    result = Packed(*(np.zeros((len(rows), size), kind) for kind in (int, int, int, bool)))
    for pack, tokens, starts, places, asked in zip(rows, *result, strict=True):
        start = count = 0
        for text in pack:
            tokens[start : start + len(texts[text])], starts[start:] = texts[text], start
            places[count : count + len(wanted[text])] = start + wanted[text]
            start, count = start + len(texts[text]), count + len(wanted[text])
        places[count:], asked[:count] = places[count - 1], True
    return result
