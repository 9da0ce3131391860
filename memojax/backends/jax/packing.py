"""Puts texts into rows as prefix trees, so that a shared prefix is read once for many texts, with next to no padding.

A tree stands in its row in depth-first order: each text adds the tokens that it does not share with the text before it.
"""

import bisect
import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from memojax.backends.jax.sequences import round_up
from memojax.lm import Counts, Texts

_SHORTEST = 128  # Attention over a row of this length costs too little to be worth a program for shorter ones.
_LONGEST = 8192  # Only a text that needs it gets a longer row, so sharing takes no more memory than a GPU's batch.
_LEAST_SHARED = 1 / 4  # A text that shares less of itself is of more use in filling up some other row.

Branches = list[tuple[int, int]]  # each text's number, and how many tokens it shares with the text before it


class Packed(NamedTuple):
    tokens: Int[np.ndarray, "row slot"]
    starts: Int[np.ndarray, "row slot"]  # each token's slot less its position in its text
    subtree_ends: Int[np.ndarray, "row slot"]  # the slot after the last token that follows this one in some text
    first_scored: Counts  # the least position that is scored in each row
    parents: Int[np.ndarray, " scored"]  # the slot before each scored token, counted through all the rows


def packs(texts: Texts, context_length: int, share: bool) -> dict[int, list[Branches]]:
    """Returns the rows of each length. The largest tree left opens a row, and the largest that fit fill it up.

    Unless texts may `share` a row, each gets its own. Empty texts are left out.
    """
    sizes = round_up(np.arange(context_length + 1).clip(_SHORTEST if share else 0), 2).clip(max=context_length).tolist()
    waiting = _trees(texts, sizes, share)
    lengths = sorted(waiting)
    found = collections.defaultdict(list)
    while lengths:
        size = room = sizes[lengths[-1]]
        row: Branches = []
        while (share or not row) and lengths and lengths[0] <= room:
            length = lengths[bisect.bisect_right(lengths, room) - 1]
            row += waiting[length].pop()
            room -= length
            if not waiting[length]:
                lengths.remove(length)
        found[size].append(row)
    return found


def _trees(texts: Texts, sizes: list[int], share: bool) -> dict[int, list[Branches]]:
    """Sorts the texts, and cuts them into trees, which it lists by their numbers of tokens.

    Each cut reads a prefix again, but attention costs more in a longer row. So a tree may grow to the row that holds
    the next text and its shared prefix twice more, or fill the row that it needs anyway. `sizes` rounds up to a row.
    """
    trees = collections.defaultdict(list)
    tree: Branches = []
    length = 0
    previous = np.empty(0)
    for number in sorted(range(len(texts)), key=lambda number: texts[number].astype(np.int32).tobytes()):
        text = texts[number]
        differs = text[: len(previous)] != previous[: len(text)]
        shared = int(np.append(differs, True).argmax())
        size = sizes[max(length, min(len(text) + 2 * shared, _LONGEST, len(sizes) - 1))]
        if not share or shared < _LEAST_SHARED * len(text) or length + len(text) - shared > size:
            trees[length].append(tree)
            tree = []
            length = shared = 0
        tree.append((number, shared))
        length += len(text) - shared
        previous = text
    trees[length].append(tree)
    del trees[0]
    return trees


def packed(rows: list[Branches], size: int, texts: Texts, positions: Texts) -> Packed:
    """Writes the trees into rows of this size, and finds the slot from which each of the `positions` is predicted."""
    slots = np.arange(size)
    tokens, starts = np.zeros((2, len(rows), size), int)
    subtree_ends = np.tile(slots + 1, (len(rows), 1))  # Padding sees only itself.
    path = np.empty(size, int)  # the slots of the latest text's tokens
    parents = []
    for row, branches in enumerate(rows):
        start = 0
        for number, shared in branches:
            text = texts[number]
            end = start + len(text) - shared
            tokens[row, start:end] = text[shared:]
            starts[row, start:end] = start - shared
            path[shared : len(text)] = slots[start:end]
            subtree_ends[row][path[: len(text)]] = end
            parents.append(path[positions[number] - 1] + row * size)
            start = end
    first_scored = np.array([min(positions[number][0] for number, _ in branches) for branches in rows])
    return Packed(tokens, starts, subtree_ends, first_scored, np.concatenate(parents))
