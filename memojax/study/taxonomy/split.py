"""Deals windows to training and evaluation so that the two sides share no long run of tokens."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from memojax.data.overlap import overlap_groups, run_graph

TRAIN, EVAL, DROPPED = 0, 1, -1

Sides = Int[np.ndarray, " window"]
Quotas = Int[np.ndarray, "class side"]


def deal(runs: sparse.csr_array, classes: np.ndarray, coins: Float[np.ndarray, " window"], quotas: Quotas) -> Sides:
    """Gives each group of overlapping windows to one side, the largest first, and cuts a group that fits neither.

    `runs` marks the runs of tokens that each window holds. `coins` are seeded and uniform in [0, 1), and decide where
    nothing else does.
    """
    groups = overlap_groups(runs)
    sizes = np.bincount(groups)
    eval_share = quotas[:, EVAL].sum() / quotas.sum()
    sides = (coins < eval_share).astype(np.int8)
    lacking = quotas.copy()

    def filled_by(option: Sides) -> Quotas:
        """Counts how much of what is lacking this way to deal the group `rows` would fill."""
        counts = np.bincount((2 * classes[rows] + option)[option != DROPPED], minlength=quotas.size)
        return np.minimum(counts.reshape(-1, 2), lacking)

    by_group = groups.argsort(kind="stable")
    ends = sizes.cumsum()
    for group in np.argsort(-sizes, kind="stable")[: np.sum(sizes > 1)]:
        rows = by_group[: ends[group]][-sizes[group] :]
        by_coin = sides[rows[:1]].repeat(len(rows))
        options = [by_coin, 1 - by_coin]
        useful = np.minimum(np.bincount(classes[rows], minlength=len(quotas)), lacking.sum(1)).sum()
        if all(filled_by(option).sum() < useful for option in options):
            options += [_cut(runs[rows], classes[rows], first, lacking[:, first]) for first in (EVAL, TRAIN)]
        sides[rows] = max(options, key=lambda option: filled_by(option).sum())
        lacking -= filled_by(sides[rows])

    for index, (train, evaluation) in enumerate(lacking):
        alone = np.flatnonzero((sizes[groups] == 1) & (classes == index))
        alone = alone[coins[alone].argsort()]
        count = max(evaluation, min(round(eval_share * len(alone)), len(alone) - train))
        sides[alone] = TRAIN
        sides[alone[:count]] = EVAL
    return sides


def _cut(runs: sparse.csr_array, classes: np.ndarray, first: int, wanted: Int[np.ndarray, " class"]) -> Sides:
    """Cuts a group of overlapping windows in two.

    The side `first` grows from one end of the group until it has what it wants. The other side gets the windows that
    don't touch it, and those that touch both are dropped.
    """
    runs = runs[:, np.unique(runs.indices)]
    graph = run_graph(runs)
    order = [0]
    for _ in range(2):  # The first walk ends far from the middle, where a cut has one edge and not two.
        nodes, _ = sparse.csgraph.breadth_first_order(graph, order[-1])
        order = nodes[nodes < len(classes)]
    inner = np.zeros(len(classes), bool)
    for index, limit in enumerate(wanted):
        inner[np.extract(classes[order] == index, order)[:limit]] = True

    def touching(members: np.ndarray) -> np.ndarray:
        return members | (members @ runs @ runs.T > 0)

    outer = ~touching(inner)
    return np.select([outer, touching(outer)], [1 - first, DROPPED], first)
