"""The point of the CRP table that is nearest to a curve."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from memojax.errors import UserError
from memojax.heads.cmr.recall import LAGS
from memojax.heads.cmr.table import GRID, shipped_table

FIT_LAGS = np.arange(-5, 6)
CMR_LIKE = 0.5  # A head is CMR-like below this distance.
# A range that is less than this share of the values is float32's rounding.
_FLAT = 1e-6
_AT_ONCE = 1024

Curves = Float[np.ndarray, "curve lag"]


class Fit(NamedTuple):
    """Numbers for one curve, and arrays for several."""

    distance: Any  # the mean squared error, over the curve's variance
    beta_enc: Any
    beta_rec: Any
    gamma_ft: Any
    inverse_temperature: Any
    fitted: np.ndarray  # the CRP at the curve's lags, in the curve's units


def is_flat(curves: Curves) -> np.ndarray:
    return np.ptp(curves, axis=-1) <= _FLAT * np.abs(curves).max(-1)


def checked(curves: ArrayLike, lags: ArrayLike | None) -> tuple[Curves, np.ndarray]:
    values = np.atleast_2d(np.asarray(curves, np.float64))
    places = np.arange(values.shape[1]) - values.shape[1] // 2 if lags is None else np.asarray(lags)
    if lags is None and len(places) % 2 == 0:
        raise UserError(f"a curve of {len(places)} values has no middle to be lag 0; give its lags")
    if values.ndim != 2 or places.shape != values.shape[1:] or len(set(places.tolist()) & set(LAGS)) != len(places):
        raise UserError(f"give one lag for each value of a curve, each once and from {LAGS[0]} to {LAGS[-1]}")
    if np.isinf(values).any() or (np.isnan(values) != np.isnan(values[:1])).any():
        raise UserError("curves must be finite, and blank (NaN) only at the same lags")
    return values, places.astype(int)


def known_part(values: Curves) -> np.ndarray:
    """Marks the lags that have values."""
    known = ~np.isnan(values).any(0)
    if known.sum() < 3:
        raise UserError("a curve needs values at three lags or more")
    if (flat := np.flatnonzero(is_flat(values[:, known]))).size:
        raise UserError(f"curve {flat[0]} is flat, so it has no shape to fit")
    return known


def fit(curves: ArrayLike, lags: ArrayLike | None = None, table: ArrayLike | None = None) -> Fit:
    """Fits CMR to one curve [lag] or to several [curve, lag]. A curve may be a head's scores, or a CRP of your own.

    `lags` default to those centred on 0. A lag whose value is NaN, as 0 is in human CRPs, is left out. The CRP is
    shifted and scaled to the curve's range. `table` is another `Table.mean`.
    """
    values, places = checked(curves, lags)
    known = known_part(values)
    crps = np.asarray(shipped_table().mean if table is None else table, np.float64)
    if crps.shape != (*map(len, GRID), len(LAGS)):
        raise UserError(f"a CRP table has the shape {(*map(len, GRID), len(LAGS))}, not {crps.shape}")
    crps = crps.reshape(-1, len(LAGS))[:, places - LAGS[0]]
    usable = np.flatnonzero(~is_flat(crps[:, known]))
    crps = crps[usable] / crps[usable][:, known].sum(1, keepdims=True)

    def unit(rows: Curves) -> Curves:
        return (rows - rows[:, known].min(1, keepdims=True)) / np.ptp(rows[:, known], axis=1, keepdims=True)

    shapes, targets = unit(crps), unit(values)[:, known]
    # Not a matrix product, whose rounding would break the ties between equal CRPs at random.
    blocks = np.split(targets, range(_AT_ONCE, len(targets), _AT_ONCE))
    best = np.concatenate(
        [scipy.spatial.distance.cdist(block, shapes[:, known], "sqeuclidean").argmin(1) for block in blocks]
    )
    spans, lows = np.ptp(values[:, known], axis=1), values[:, known].min(1)
    point = np.unravel_index(usable[best], tuple(map(len, GRID)))
    result = Fit(
        np.square(shapes[best][:, known] - targets).mean(1) / targets.var(1),
        GRID[0][point[0]],
        GRID[1][point[1]],
        GRID[2][point[2]],
        spans / np.ptp(crps[best][:, known], axis=1),
        lows[:, None] + spans[:, None] * shapes[best],
    )
    return result if np.ndim(curves) == 2 else Fit(*(field[0] for field in result))
