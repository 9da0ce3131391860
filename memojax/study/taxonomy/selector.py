"""Chooses each class's windows: balanced, seeded and disjoint.

Every window has a seeded priority, and a class takes its first windows by priority. That is a fair sample of the class,
and it makes taxonomies share most of their windows. A taxonomy's selection depends on no other taxonomy.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from memojax.data.hashing import scramble, window_hashes
from memojax.data.overlap import shared_runs
from memojax.data.table import Samples
from memojax.shapes import Mask, Rows
from memojax.study.taxonomy import matching
from memojax.study.taxonomy.split import EVAL, TRAIN, deal
from memojax.study.taxonomy.taxonomy import Taxonomy

SIDES = ("train", "eval")
# When overlaps leave a class short, we look at more of its windows, up to this many times as many as it needs.
_WIDEST_LOOK = 40
_LABEL_AT_ONCE = 256
_FEWEST_EVAL = 5


class Sizes(NamedTuple):
    train: int
    eval: int


PAPER_SIZES = Sizes(4000, 2000)


class Selection(NamedTuple):
    """One entry for each chosen window."""

    rows: Rows
    classes: np.ndarray
    sides: np.ndarray


class Shortfall(NamedTuple):
    reason: str


class Selector:
    def __init__(
        self, samples: Samples, seed: int, split: str, label: Callable[[Rows], None], match_on: str | None = None
    ) -> None:
        """`label(rows)` must record the model's verdict on those rows in `samples`. It is called only as needed.

        With `match_on`, the rows that have no label yet are taken to be in every class that they might be in.
        """
        self._strata = None if match_on is None else matching.strata(samples, match_on)
        self._samples, self._split, self._label = samples, split, label
        disjoint = split == "disjoint"
        self._priority = scramble(window_hashes(samples.tokens) if disjoint else np.arange(len(samples)), seed)
        # Equal windows have equal priorities, and so count once.
        self._order = np.unique(self._priority, return_index=True)[1]
        # A claim that extraction has refuted still guides: the taxonomies that meet it replace it, each for itself.
        claims = samples.columns["claimed_memorized"]
        self._claims = np.full_like(claims, np.nan) if samples.columns["verified"].all() else claims

    def guide(self, rows: Rows | slice = slice(None)) -> np.ndarray:
        """Marks each row with 1 if it counts as memorized, 0 if not, and NaN if only the model can tell."""
        return np.where(np.isnan(self._claims[rows]), self._samples.columns["memorized"][rows], self._claims[rows])

    def candidates(self, taxonomy: Taxonomy, barred: Collection[int] = ()) -> list[Rows]:
        """Returns, for each class, the rows that are in it or may turn out to be, in the order of their priority."""
        guide, would_be = self.guide(), taxonomy.if_memorized(self._samples.columns)
        guide[list(barred)] = -1
        members: list[Mask] = [(guide == 0) | np.isnan(guide)]
        members += [(would_be == index) & ~(guide <= 0) for index in range(1, len(taxonomy.classes))]
        return [self._order[member[self._order]] for member in members]

    def sure_shortfall(self, taxonomy: Taxonomy, sizes: Sizes, candidates: list[Rows]) -> Shortfall | None:
        """Says which class is too small, if that can be told without the model."""
        index = min(range(len(candidates)), key=lambda index: len(candidates[index]))
        if len(candidates[index]) >= sum(sizes):
            return None
        bound = "at most " if np.isnan(self.guide(candidates[index])).any() else ""
        return _short(taxonomy, index, f"{bound}{len(candidates[index]):,} windows", sizes)

    def select(self, taxonomy: Taxonomy, sizes: Sizes, barred: Collection[int] = ()) -> Selection | Shortfall:
        candidates = self.candidates(taxonomy, barred)
        if shortfall := self.sure_shortfall(taxonomy, sizes, candidates):
            return shortfall
        if self._strata is not None:
            return self._matched(candidates, self._strata, sizes)
        needs = np.array([sizes] * len(candidates))
        looks = needs.sum(1)
        while True:
            pools = {}
            for index in np.argsort(list(map(len, candidates)), kind="stable"):  # The scarcest may spare us the rest.
                pools[index] = self._first(candidates[index], index > 0, looks[index])
                if len(pools[index]) < sum(sizes):
                    return _short(taxonomy, index, f"{len(pools[index]):,} windows", sizes)
            counts = np.array([len(pools[index]) for index in range(len(pools))])
            selection = self._deal(np.concatenate([pools[index] for index in range(len(pools))]), counts, needs)
            filled = np.bincount(selection.classes, minlength=len(needs))
            if not (short := filled < sum(sizes)).any():
                return selection
            if not (widen := short & (counts == looks) & (looks < _WIDEST_LOOK * sum(sizes))).any():
                index = int(filled.argmin())
                return _short(
                    taxonomy, index, f"{filled[index]:,} windows once overlaps between sides are dropped", sizes
                )
            looks[widen] += looks[widen] // 3 + 1

    def _matched(self, candidates: list[Rows], strata: np.ndarray, sizes: Sizes) -> Selection | Shortfall:
        for look in (1, 2, 4, 10, _WIDEST_LOOK):
            rows, cells, needs = matching.pools(candidates, strata, sizes, look)
            sides = self._sides(rows, cells, needs) if rows.size else rows
            chosen, fewest = matching.balance(cells, sides, len(candidates), len(needs) // len(candidates), sizes)
            if fewest == sum(sizes):
                return Selection(rows[chosen], cells[chosen] % len(candidates), sides[chosen])
        return Shortfall(f"matching leaves {fewest:,} windows a class, and each needs {sum(sizes):,}")

    def _first(self, candidates: Rows, memorized: bool, count: int) -> Rows:
        """Returns the first `count` candidates with that label, however many were labelled before."""
        reach = count
        while True:
            guide = self.guide(candidates[:reach])
            possible = np.flatnonzero((guide == memorized) | np.isnan(guide))
            if len(possible) < count and reach < len(candidates):
                reach *= 2
            elif np.isnan(guide[possible[:count]]).any():
                ahead = candidates[: reach + _LABEL_AT_ONCE]
                self._label(
                    ahead[np.isnan(self.guide(ahead))][: max(_LABEL_AT_ONCE, np.isnan(guide[possible[:count]]).sum())]
                )
            else:
                return candidates[possible[:count]]

    def _sides(self, rows: Rows, classes: np.ndarray, needs: np.ndarray) -> np.ndarray:
        runs = (
            shared_runs(self._samples.tokens[rows], self._samples.shape)
            if self._split == "disjoint"
            else sparse.csr_array((len(rows), 1))
        )
        return deal(runs, classes, scramble(self._priority[rows]) / 2.0**64, needs)

    def _deal(self, rows: Rows, counts: np.ndarray, needs: np.ndarray) -> Selection:
        classes = np.arange(len(counts)).repeat(counts)
        sides = self._sides(rows, classes, needs)
        chosen = np.concatenate(
            [
                np.flatnonzero((classes == index) & (sides == side))[: needs[index, side]]
                for side in (TRAIN, EVAL)
                for index in range(len(counts))
            ]
        )
        return Selection(rows[chosen], classes[chosen], sides[chosen])


def _short(taxonomy: Taxonomy, index: int, has: str, sizes: Sizes) -> Shortfall:
    return Shortfall(f"class {taxonomy.shown_classes[index]} is too small: it has {has}, and needs {sum(sizes):,}")


def asked_sizes(train: int | None, evaluation: int | None) -> Sizes | None:
    """One size implies the other, in the paper's ratio."""
    if train is None:
        return None if evaluation is None else Sizes(2 * evaluation, evaluation)
    return Sizes(train, evaluation or max(1, train // 2))


SMALLEST_SIZES = Sizes(2 * _FEWEST_EVAL, _FEWEST_EVAL)


def largest_sizes(fills: Callable[[Taxonomy, Sizes], bool], taxonomies: Sequence[Taxonomy]) -> Sizes:
    """Returns the paper's class sizes, or the largest in their ratio at which half of the taxonomies fill."""

    def enough(count: int) -> bool:
        return 2 * sum(fills(taxonomy, Sizes(2 * count, count)) for taxonomy in taxonomies) >= len(taxonomies)

    low, high = _FEWEST_EVAL, PAPER_SIZES.eval
    if enough(high):
        return PAPER_SIZES
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if enough(middle) else (low, middle)
    return Sizes(2 * low, low)
