"""Puts texts into rows as prefix trees, so that a shared prefix is read once for many texts, with next to no padding.

A tree stands in its row in depth-first order: each text adds the tokens that it does not share with the text before it.
"""

import bisect
import collections
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from memojax.backends.jax.sequences import round_up
from memojax.lm import Counts, Texts

_SHORTEST = 256  # A job of fewer tokens gets no program of its own.
_LONGEST = 8192  # Only a text that needs it gets a longer row, so sharing takes no more memory than a GPU's batch.
_PREFIXES_A_ROW = 6  # Each row reads its shared prefix again, so it is so many times as long as that.
_LEAST_SHARED = 1 / 4  # A text that shares less of itself is of more use in filling up some other row.

Branches = list[tuple[int, int]]  # each text's number, and how many tokens it shares with the text before it


class Packed(NamedTuple):
    tokens: Int[Any, "row slot"]
    positions: Int[Any, "row slot"]  # of each token in its text
    subtree_ends: Int[Any, "row slot"]  # the slot after the last token that follows this one in some text


def in_order(texts: Texts) -> Branches:
    """Sorts the texts, so that those with one prefix stand together. Empty texts are left out."""
    branches = []
    previous = np.empty(0)
    for number in sorted(range(len(texts)), key=lambda number: texts[number].astype(np.int32).tobytes()):
        text = texts[number]
        differs = text[: len(previous)] != previous[: len(text)]
        if len(text):
            branches.append((number, int(np.append(differs, True).argmax())))
        previous = text
    return branches


def row_length(texts: Texts, branches: Branches, usual: int) -> int:
    """Returns the `usual` length of a row, unless long texts or long shared prefixes need more, or the job less."""
    shared = np.array([count for _, count in branches])
    own = np.array([len(texts[number]) for number, _ in branches]) - shared
    wanted = min(max(usual, _PREFIXES_A_ROW * shared.mean()), _LONGEST)
    if own.sum() <= usual:
        wanted = _SHORTEST if own.sum() <= _SHORTEST else usual
    return int(round_up(max(wanted, (own + shared).max()), 2))


def fill_rows(texts: Texts, branches: Branches, size: int, most_texts: int) -> list[Branches]:
    """Cuts the sorted texts into trees, and deals those into rows of this size. The largest that fit go first."""
    waiting = _trees(texts, branches, size, most_texts)
    lengths = sorted(waiting)
    rows = []
    while lengths:
        room = size
        row: Branches = []
        while lengths and lengths[0] <= room:
            length = lengths[bisect.bisect_right(lengths, room) - 1]
            if len(row) + len(waiting[length][-1]) > most_texts:
                break
            row += waiting[length].pop()
            room -= length
            if not waiting[length]:
                lengths.remove(length)
        rows.append(row)
    return rows


def _trees(texts: Texts, branches: Branches, size: int, most_texts: int) -> dict[int, list[Branches]]:
    """Returns trees that each fit a row, by their numbers of tokens."""
    trees = collections.defaultdict(list)
    tree: Branches = []
    length = 0
    for number, shared in branches:
        own = len(texts[number]) - shared
        if shared < _LEAST_SHARED * len(texts[number]) or length + own > size or len(tree) == most_texts:
            trees[length].append(tree)
            tree = [(number, 0)]
            length = len(texts[number])
        else:
            tree.append((number, shared))
            length += own
    trees[length].append(tree)
    del trees[0]
    return trees


def packed(rows: list[Branches], size: int, texts: Texts) -> tuple[Packed, list[Counts]]:
    """Writes the trees into rows of this size. It also returns each text's slots, in the order of the rows."""
    slots = np.arange(size)
    tokens, positions = np.zeros((2, len(rows), size), np.int32)
    subtree_ends = np.tile(slots + 1, (len(rows), 1))  # Padding sees only itself.
    paths = []
    for row, branches in enumerate(rows):
        start = 0
        path = slots[:0]
        for number, shared in branches:
            text = texts[number]
            end = start + len(text) - shared
            path = np.concatenate([path[:shared], slots[start:end]])
            tokens[row, start:end] = text[shared:]
            positions[row, start:end] = slots[shared : len(text)]
            subtree_ends[row, path] = end
            paths.append(path)
            start = end
    return Packed(tokens, positions, subtree_ends), paths
