"""Balances classes on a column: on each side, every class gets equally many windows of each stratum (each value).

A cell is a stratum and a class, numbered stratum * classes + class.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.shapes import Rows

MOST_STRATA = 1000


def strata(samples: Samples, name: str) -> np.ndarray:
    column = samples.column(name)
    samples.require_values(name, np.array(column.is_null(nan_is_null=True)))
    if pa.types.is_nested(column.type) or len(values := pc.unique(column)) > MOST_STRATA:
        raise UserError(f"match_on: `{name}` must hold at most {MOST_STRATA:,} different plain values")
    return np.array(pc.index_in(column, values.sort()))


def _shares(available: np.ndarray, total: int) -> np.ndarray:
    """`total` in proportion to what is available, or all of that if it is less."""
    edges = np.r_[0, available.cumsum()] * min(total, available.sum()) // max(1, available.sum())
    return np.diff(edges)


def _turn(cells: np.ndarray) -> np.ndarray:
    """Counts, for each row, how many rows before it are in the same cell."""
    order = np.argsort(cells, kind="stable")
    turn = np.empty(len(cells), np.int64)
    turn[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return turn


def pools(
    candidates: list[Rows], stratum: np.ndarray, sizes: tuple[int, int], look: int
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Returns `look` times as many of each cell's first rows as it needs, their cells, and the needs [cell, side]."""
    rows, classes = np.concatenate(candidates), len(candidates)
    cells = stratum[rows] * classes + np.arange(classes).repeat(list(map(len, candidates)))
    available = np.bincount(cells, minlength=(stratum.max() + 1) * classes).reshape(-1, classes).min(1)
    quotas = _shares(available, sum(sizes))
    evaluation = _shares(quotas, sizes[1])
    kept = _turn(cells) < look * quotas[cells // classes]
    return rows[kept], cells[kept], np.stack([quotas - evaluation, evaluation], axis=1).repeat(classes, axis=0)


def balance(
    cells: np.ndarray, sides: np.ndarray, classes: int, strata: int, sizes: tuple[int, int]
) -> tuple[Rows, int]:
    """Chooses which of the dealt rows to keep, the training side first, and counts them in each class."""
    chosen = []
    for side, size in enumerate(sizes):
        here = np.flatnonzero(sides == side)
        quotas = _shares(np.bincount(cells[here], minlength=strata * classes).reshape(-1, classes).min(1), size)
        chosen.append(here[_turn(cells[here]) < quotas[cells[here] // classes]])
    return np.concatenate(chosen), sum(map(len, chosen)) // classes
