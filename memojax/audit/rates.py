"""An audit's numbers, as run.json keeps them."""

import dataclasses

import numpy as np
from scipy import stats

from memojax.audit.outcome import CHANGES, Outcome
from memojax.shapes import Mask

# The highest duplicate count of each band but the last.
_BANDS = (1, 2, 5, 10, 20, 50, 100, 1000)


@dataclasses.dataclass
class Rate:
    count: int
    share: float
    low: float | None  # A sample has Clopper and Pearson's 95% interval.
    high: float | None


@dataclasses.dataclass
class Band:
    duplicates: str
    tested: int
    rates: dict[str, Rate]


@dataclasses.dataclass
class Rates:
    documents: int
    tokens: int
    short_documents: int
    short_tokens: int
    tokens_tested: int
    windows: int
    tested: int
    rates: dict[str, Rate]
    counts: dict[str, int]  # what was passed over in the files, and how often


def _rates(outcome: Outcome, rows: Mask | slice = slice(None)) -> dict[str, Rate]:
    kinds = {"memorized": outcome.memorized, "Guess": outcome.categories == 1, "Recall": outcome.categories == 2}
    kinds["near misses"] = outcome.near_misses
    if outcome.before is not None:
        kinds |= {name: outcome.changes == index for index, name in enumerate(CHANGES) if index}
    found, sampled = {}, len(outcome.windows) < outcome.windows.total
    for kind, hits in kinds.items():
        count, total = int(hits[rows].sum()), len(hits[rows])
        low, high = map(float, stats.binomtest(count, total).proportion_ci()) if sampled else (None, None)
        found[kind] = Rate(count, count / total, low, high)
    return found


def by_duplicates(outcome: Outcome) -> list[Band]:
    found, bands = [], np.searchsorted(_BANDS, outcome.duplicates)
    for band in np.unique(bands).tolist():
        least, most = (0, *_BANDS)[band] + 1, (*_BANDS, None)[band]
        name = f"{least} or more" if most is None else str(least) if least == most else f"{least} to {most}"
        found.append(Band(name, int((bands == band).sum()), _rates(outcome, bands == band)))
    return found


def rates(outcome: Outcome, length: int, counts: dict[str, int]) -> Rates:
    """`length` is that of a whole window."""
    windows, lengths = outcome.windows, outcome.windows.corpus.lengths
    tested = int((windows.ends - np.maximum(windows.splits, np.r_[0, windows.ends][:-1])).sum())
    sizes = len(lengths), int(lengths.sum()), int((lengths < length).sum()), int(lengths[lengths < length].sum())
    return Rates(*sizes, tested, windows.total, len(windows), _rates(outcome), dict(counts))
