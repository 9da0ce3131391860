"""Fits CMR to a lag curve, by finding the nearest CRP in the table."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from memojax.errors import UserError
from memojax.heads.cmr.recall import LAGS
from memojax.heads.cmr.table import GRID_POINTS, shipped_table

FIT_LAGS = np.arange(-5, 6)
CMR_LIKE = 0.5  # A head is CMR-like below this distance.
# A range that is less than this share of the values is float32's rounding.
_FLAT = 1e-6

Curves = Float[np.ndarray, "curve lag"]


class Fit(NamedTuple):
    """The best fit. It holds numbers for one curve, and arrays for several."""

    distance: Any  # the mean squared error, over the curve's variance
    beta_enc: Any
    beta_rec: Any
    gamma_ft: Any
    inverse_temperature: Any
    fitted: np.ndarray  # the CRP at the curve's lags, in the curve's units


def is_flat(curves: Curves) -> np.ndarray:
    """Marks the curves that are constant but for rounding, and so have no shape to fit."""
    return np.ptp(curves, axis=1) <= _FLAT * abs(curves).max(1)


def checked_curves(curves: ArrayLike, lags: ArrayLike | None) -> tuple[Curves, np.ndarray, np.ndarray]:
    """Checks a user's curves. Returns them without their blank lags, then all lags, then a mask of those not blank."""
    values = np.atleast_2d(np.asarray(curves, float))
    length = values.shape[1]
    if lags is None:
        if length % 2 == 0:
            raise UserError(f"a curve of {length} values has no middle to be lag 0; give its lags")
        lags = np.arange(length) - length // 2
    if np.shape(lags) != values.shape[1:] or len(np.intersect1d(lags, LAGS)) != length:
        raise UserError(f"give one lag for each value of a curve, each once and from {LAGS[0]} to {LAGS[-1]}")
    known = np.isfinite(values).all(0)
    if known.sum() < 3 or not np.isnan(values[:, ~known]).all():
        raise UserError("curves must be finite, with values at three lags or more, and blank (NaN) at the same lags")
    values = values[:, known]
    if is_flat(values).any():
        raise UserError(f"curve {is_flat(values).argmax()} is flat, so it has no shape to fit")
    return values, np.asarray(lags, int), known


def _low_and_span(curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """Returns each curve's least value and its range, as columns."""
    return curves.min(1, keepdims=True), np.ptp(curves, axis=1, keepdims=True)


def fit(curves: ArrayLike, lags: ArrayLike | None = None, table: ArrayLike | None = None) -> Fit:
    """Fits CMR to one curve [lag] or to several [curve, lag]. A curve may be a head's scores, or a CRP of your own.

    `lags` default to those centred on 0. A lag whose value is NaN, as 0 is in human CRPs, is left out. The CRP is
    shifted and scaled to the curve's range. `table` is another `Table.mean`.
    """
    values, lags, known = checked_curves(curves, lags)
    shipped = shipped_table().mean
    crps = np.asarray(shipped if table is None else table, float)
    if crps.shape != shipped.shape:
        raise UserError(f"a CRP table has the shape {shipped.shape}, not {crps.shape}")
    crps = crps.reshape(-1, len(LAGS))[:, lags - LAGS[0]]
    usable = ~is_flat(crps[:, known])
    crps = crps[usable]
    crps /= crps[:, known].sum(1, keepdims=True)

    # Both sides are scaled to run from 0 to 1.
    crp_low, crp_span = _low_and_span(crps[:, known])
    low, span = _low_and_span(values)
    shapes = (crps - crp_low) / crp_span
    targets = (values - low) / span
    candidates = shapes.compress(known, axis=1)
    # Not a matrix product, whose rounding would break the ties between equal CRPs at random.
    best = [scipy.spatial.distance.cdist([target], candidates, "sqeuclidean").argmin() for target in targets]

    distance = np.square(candidates[best] - targets).mean(1) / targets.var(1)
    beta_enc, beta_rec, gamma_ft = GRID_POINTS[usable][best].T
    inverse_temperature = np.ravel(span / crp_span[best])
    result = Fit(distance, beta_enc, beta_rec, gamma_ft, inverse_temperature, low + span * shapes[best])
    return result if np.ndim(curves) == 2 else Fit(*(field[0] for field in result))
