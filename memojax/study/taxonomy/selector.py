"""Chooses each class's windows: balanced, seeded and disjoint.

Every window has a seeded priority, and a class takes its first windows by priority. That is a fair sample of the class,
and it makes taxonomies share most of their windows. A taxonomy's selection depends on no other taxonomy.
"""

import bisect
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from memojax.data.hashing import scramble, window_hashes
from memojax.data.overlap import shared_runs
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.shapes import Rows
from memojax.study.taxonomy.split import EVAL, TRAIN, Quotas, deal
from memojax.study.taxonomy.taxonomy import Taxonomy

SIDES = ("train", "eval")
# When overlaps leave a class short, we look at more of its windows, up to this many times as many as it needs.
_WIDEST_LOOK = 40
_LABEL_AT_ONCE = 256
_MOST_STRATA = 1000


class Sizes(NamedTuple):
    """How many windows each class gets on each side."""

    train: int
    eval: int


PAPER_SIZES = Sizes(4000, 2000)
SMALLEST_SIZES = Sizes(10, 5)


class Selection(NamedTuple):
    """One entry for each chosen window."""

    rows: Rows
    classes: np.ndarray
    sides: np.ndarray


class Shortfall(NamedTuple):
    """Why a taxonomy's classes cannot be filled."""

    reason: str


class Selector:
    def __init__(
        self, samples: Samples, seed: int, split: str, label: Callable[[Rows], None], match_on: str | None = None
    ) -> None:
        """`label(rows)` must record the model's verdict on those rows in `samples`. It is called only as needed.

        With `match_on`, the rows that have no label yet are taken to be in every class that they might be in.
        """
        self._samples = samples
        self._label = label
        self._strata = None if match_on is None else _strata(samples, match_on)
        self._disjoint = split != "rows"
        self._priority = scramble(window_hashes(samples.tokens) if self._disjoint else np.arange(len(samples)), seed)
        # Equal windows have equal priorities, and so count once.
        _, self._order = np.unique(self._priority, return_index=True)
        # A claim that extraction has refuted still guides: the taxonomies that meet it replace it, each for itself.
        self._claims = samples.columns["memorized" if samples.columns["verified"].all() else "claimed_memorized"]

    def guide(self, rows: Rows | slice = slice(None)) -> np.ndarray:
        """Marks each row with 1 if it counts as memorized, 0 if not, and NaN if only the model can tell."""
        claims = self._claims[rows]
        return np.where(np.isnan(claims), self._samples.columns["memorized"][rows], claims)

    def candidates(self, taxonomy: Taxonomy, excluded: Collection[int] = ()) -> list[Rows]:
        """Returns, for each class, the rows that are in it or may turn out to be, in the order of their priority."""
        guide = self.guide()
        would_be = taxonomy.if_memorized(self._samples.columns)
        members = [guide != 1] + [(guide != 0) & (would_be == index) for index in range(1, len(taxonomy.classes))]
        order = np.setdiff1d(self._order, list(excluded), assume_unique=True)
        return [order[member[order]] for member in members]

    def sure_shortfall(self, taxonomy: Taxonomy, sizes: Sizes, candidates: list[Rows]) -> Shortfall | None:
        """Says which class is too small, if that can be told without the model."""
        scarcest = np.argmin(_lengths(candidates))
        rows = candidates[scarcest]
        if len(rows) >= sum(sizes):
            return None
        bound = "at most " if np.isnan(self.guide(rows)).any() else ""
        return _too_small(taxonomy.shown_classes[scarcest], f"{bound}{len(rows):,} windows", sizes)

    def select(self, taxonomy: Taxonomy, sizes: Sizes, excluded: Collection[int] = ()) -> Selection | Shortfall:
        """Chooses the taxonomy's windows, but none of the rows `excluded`, or says why its classes cannot be filled."""
        opposite = taxonomy.nodes[0].opposite if len(taxonomy.nodes) == 1 else None
        if opposite:  # The two are one partition. With the same windows, they are trained only once.
            mirrored = self.select(Taxonomy((opposite,)), sizes, excluded)
            if isinstance(mirrored, Selection):
                return mirrored._replace(classes=np.take([0, 2, 1], mirrored.classes))
        candidates = self.candidates(taxonomy, excluded)
        shortfall = self.sure_shortfall(taxonomy, sizes, candidates)
        if shortfall:
            return shortfall
        if self._strata is not None:
            return self._select_matched(candidates, self._strata, sizes)
        names = taxonomy.shown_classes
        needed = sum(sizes)
        quotas = np.array([sizes] * len(names))
        looks = quotas.sum(1)  # how many windows of each class are dealt
        pools = candidates.copy()
        while True:
            for index in _lengths(candidates).argsort(kind="stable"):  # The scarcest may spare us labelling the rest.
                pools[index] = self._first_with_label(candidates[index], index > 0, looks[index])
                if len(pools[index]) < needed:
                    return _too_small(names[index], f"{len(pools[index]):,} windows", sizes)
            selection = _within_quotas(self._deal(*_joined(pools), quotas), quotas)
            filled = np.bincount(selection.classes, minlength=len(names))
            if filled.min() == needed:
                return selection
            widen = (filled < needed) & (_lengths(pools) == looks) & (looks < _WIDEST_LOOK * needed)
            if not widen.any():
                left = f"{filled.min():,} windows once overlaps between sides are dropped"
                return _too_small(names[filled.argmin()], left, sizes)
            looks[widen] += looks[widen] // 3 + 1

    def _select_matched(self, candidates: list[Rows], strata: np.ndarray, sizes: Sizes) -> Selection | Shortfall:
        """Chooses windows so that on each side every class has equally many of each stratum.

        A stratum is a value of the column `match_on`. Each pair of a stratum and a class is dealt as one class.
        """
        class_count = len(candidates)
        rows, classes = _joined(candidates)
        pairs = strata[rows] * class_count + classes

        def by_stratum(available_pairs: np.ndarray, total: int) -> np.ndarray:
            available = np.bincount(available_pairs, minlength=(strata.max() + 1) * class_count)
            return _apportion(total, available.reshape(-1, class_count).min(1))

        wanted = by_stratum(pairs, sum(sizes))
        for_eval = _apportion(sizes.eval, wanted)
        quotas = np.column_stack([wanted - for_eval, for_eval]).repeat(class_count, axis=0)
        filled = 0
        for look in (1, 2, 4, 10, _WIDEST_LOOK) if wanted.any() else ():
            pool = _earlier_equals(pairs) < look * wanted[strata[rows]]
            dealt = self._deal(rows[pool], pairs[pool], quotas)
            kept = np.column_stack(
                [by_stratum(dealt.classes[dealt.sides == side], sizes[side]) for side in (TRAIN, EVAL)]
            )
            filled = kept.sum()
            if filled == sum(sizes):
                chosen = _within_quotas(dealt, kept.repeat(class_count, axis=0))
                return chosen._replace(classes=chosen.classes % class_count)
        return Shortfall(f"matching leaves {filled:,} windows a class, and each needs {sum(sizes):,}")

    def _first_with_label(self, candidates: Rows, memorized: bool, count: int) -> Rows:
        """Returns the first `count` candidates that have this label, and asks the model about as few as it can."""
        horizon = count
        while True:
            nearest = candidates[:horizon]
            first = nearest[self.guide(nearest) != (not memorized)][:count]
            unlabelled = np.isnan(self.guide(first)).sum()
            if len(first) < count and horizon < len(candidates):
                horizon *= 2
            elif unlabelled:
                ahead = candidates[: horizon + _LABEL_AT_ONCE]
                self._label(ahead[np.isnan(self.guide(ahead))][: max(_LABEL_AT_ONCE, unlabelled)])
            else:
                return first

    def _deal(self, rows: Rows, classes: np.ndarray, quotas: Quotas) -> Selection:
        """Gives each row a side, or drops it. A side may get more than its quota."""
        if self._disjoint:
            runs = shared_runs(self._samples.tokens[rows], self._samples.shape)
        else:
            runs = sparse.csr_array((len(rows), 1))
        coins = scramble(self._priority[rows]) / 2.0**64
        return Selection(rows, classes, deal(runs, classes, coins, quotas))


def _lengths(by_class: list[Rows]) -> np.ndarray:
    return np.array(list(map(len, by_class)))


def _joined(by_class: list[Rows]) -> tuple[Rows, np.ndarray]:
    """Returns all classes' rows in turn, and the class of each."""
    return np.concatenate(by_class), np.arange(len(by_class)).repeat(_lengths(by_class))


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """Counts, for each value, how many before it are equal to it."""
    order = values.argsort(kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - values[order].searchsorted(values[order])
    return counts


def _within_quotas(dealt: Selection, quotas: Quotas) -> Selection:
    """Keeps each class's first rows on each side, up to its quota there. The training side comes first."""
    by_side = []
    for side in (TRAIN, EVAL):
        on_side = np.flatnonzero(dealt.sides == side)
        classes = dealt.classes[on_side]
        by_side.append(on_side[_earlier_equals(classes) < quotas[classes, side]])
    chosen = np.hstack(by_side)
    return Selection(*(column[chosen] for column in dealt))


def _strata(samples: Samples, name: str) -> np.ndarray:
    """Numbers the distinct values of a column in their order, and returns each row's number."""
    column = samples.column(name)
    samples.require_values(name, np.array(column.is_null(nan_is_null=True)))
    if pa.types.is_nested(column.type) or len(column.unique()) > _MOST_STRATA:
        raise UserError(f"match_on: `{name}` must hold at most {_MOST_STRATA:,} different plain values")
    return np.array(pc.index_in(column, column.unique().sort()))


def _apportion(total: int, available: np.ndarray) -> np.ndarray:
    """Divides `total` in proportion to what is available, or takes all of that if it is less."""
    return np.diff(available.cumsum() * total // max(total, available.sum()), prepend=0)


def _too_small(class_name: str, has: str, sizes: Sizes) -> Shortfall:
    return Shortfall(f"class {class_name} is too small: it has {has}, and needs {sum(sizes):,}")


def asked_sizes(train: int | None, evaluation: int | None) -> Sizes | None:
    """Returns the class sizes that the user gave, if any. One size implies the other, in the paper's ratio."""
    if train is None:
        return None if evaluation is None else Sizes(2 * evaluation, evaluation)
    return Sizes(train, evaluation or max(1, train // 2))


def largest_sizes(fills: Callable[[Taxonomy, Sizes], bool], taxonomies: Collection[Taxonomy]) -> Sizes:
    """Returns the paper's class sizes, or the largest in their ratio at which half of the taxonomies fill."""

    def half_fill(sizes: Sizes) -> bool:
        return 2 * sum(fills(taxonomy, sizes) for taxonomy in taxonomies) >= len(taxonomies)

    if half_fill(PAPER_SIZES):
        return PAPER_SIZES
    descending = [Sizes(2 * count, count) for count in range(PAPER_SIZES.eval - 1, SMALLEST_SIZES.eval - 1, -1)]
    return descending[bisect.bisect_left(descending, True, hi=len(descending) - 1, key=half_fill)]
