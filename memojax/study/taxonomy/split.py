"""Deals windows to training and evaluation so that the two sides share no long run of tokens."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from memojax.data.overlap import overlap_groups, run_graph

TRAIN, EVAL, DROPPED = 0, 1, -1

Sides = Int[np.ndarray, " window"]
Needs = Int[np.ndarray, "class side"]


def deal(
    runs: sparse.csr_array, classes: Int[np.ndarray, " window"], coins: Float[np.ndarray, " window"], needs: Needs
) -> Sides:
    """Each group of overlapping windows goes to one side, the largest first. A group that fits neither is cut.

    `coins` are seeded and uniform in [0, 1). They decide where nothing else does.
    """
    groups = overlap_groups(runs)
    sizes = np.bincount(groups)
    eval_share = needs[:, EVAL].sum() / needs.sum()
    sides = (coins < eval_share).astype(np.int8)
    lacking = needs.copy()

    def tally(rows: np.ndarray, dealt: Sides) -> Needs:
        counts = np.bincount((2 * classes[rows] + dealt)[dealt != DROPPED], minlength=needs.size)
        return np.minimum(counts.reshape(needs.shape), lacking)

    grouped = np.flatnonzero(sizes[groups] > 1)
    grouped = grouped[np.lexsort((groups[grouped], -sizes[groups[grouped]]))]
    for rows in np.split(grouped, np.flatnonzero(np.diff(groups[grouped])) + 1) if grouped.size else ():
        side = sides[rows[0]]
        options = [np.full(len(rows), side), np.full(len(rows), 1 - side)]
        useful = np.minimum(np.bincount(classes[rows], minlength=len(needs)), lacking.sum(1)).sum()
        if max(tally(rows, option).sum() for option in options) < useful:
            options += [_cut(runs[rows], classes[rows], first, lacking[:, first]) for first in (EVAL, TRAIN)]
        sides[rows] = max(options, key=lambda option: tally(rows, option).sum())
        lacking -= tally(rows, sides[rows])

    for index, (train, evaluation) in enumerate(lacking):
        alone = np.flatnonzero((sizes[groups] == 1) & (classes == index))
        alone = alone[np.argsort(coins[alone])]
        count = max(evaluation, min(round(eval_share * len(alone)), len(alone) - train))
        sides[alone[:count]], sides[alone[count:]] = EVAL, TRAIN
    return sides


def _cut(runs: sparse.csr_array, classes: np.ndarray, first: int, wanted: Int[np.ndarray, " class"]) -> Sides:
    """Grow the `first` side outwards from one end of the group until it has what it wants. The other side gets the
    windows that don't touch it, and those that touch both are dropped."""
    runs = runs[:, np.unique(runs.indices)]
    graph, count = run_graph(runs), len(classes)
    order = np.zeros(1, np.int64)
    for _ in range(2):  # The first walk ends far from the middle, where a cut has one edge and not two.
        order = sparse.csgraph.breadth_first_order(graph, order[-1], return_predecessors=False)
        order = order[order < count]
    inner = np.zeros(count, bool)
    for index, limit in enumerate(wanted):
        inner[order[classes[order] == index][:limit]] = True

    def touching(members: np.ndarray) -> np.ndarray:
        return members | (runs @ (runs.T @ members.astype(np.float32)) > 0)

    outer = ~touching(inner)
    return np.select([outer, touching(outer)], [1 - first, DROPPED], first)
