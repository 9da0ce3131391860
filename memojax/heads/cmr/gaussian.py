"""The baseline for CMR: a constant plus a Gaussian, at its best.

For a centre and a width the other two parameters are a linear regression, whose error over the curve's variance is
1 - r^2. So we search centres and widths alone: on a grid, and then on ever finer ones about the best points.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from memojax.heads.cmr.fitting import checked, known_part

_CENTRES, _LOG_WIDTHS = np.linspace(-12, 12, 193), np.linspace(np.log(0.1), np.log(100), 48)
_AROUND = np.linspace(-1, 1, 5)
_REFINEMENTS = 14
_AT_ONCE = 256


def _standardized(rows: np.ndarray) -> np.ndarray:
    rows = rows - rows.mean(-1, keepdims=True)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-300)


def _bells(lags: np.ndarray, centres: np.ndarray, log_widths: np.ndarray) -> np.ndarray:
    exponents = -0.5 * np.square((lags - centres[..., None]) / np.exp(log_widths)[..., None])
    return _standardized(np.expm1(exponents - exponents.max(-1, keepdims=True)))


def _search(targets: np.ndarray, lags: np.ndarray) -> np.ndarray:
    centres, widths = (axis.ravel() for axis in np.meshgrid(_CENTRES, _LOG_WIDTHS))
    best = np.abs(targets @ _bells(lags, centres, widths).T).argmax(1)
    centre, width, rows = centres[best], widths[best], np.arange(len(targets))
    offsets = [axis.ravel() for axis in np.meshgrid(_AROUND, _AROUND)]
    for refinement in range(_REFINEMENTS):
        reach = 0.3 * 0.7**refinement
        centres, widths = centre[:, None] + reach * offsets[0], width[:, None] + reach * offsets[1]
        explained = np.square((_bells(lags, centres, widths) * targets[:, None]).sum(-1))
        centre, width = centres[rows, explained.argmax(1)], widths[rows, explained.argmax(1)]
    return np.maximum(1 - explained.max(1), 0)


def gaussian_distance(curves: ArrayLike, lags: ArrayLike | None = None) -> Any:
    """Returns the least mean squared error of c1 + c2 exp(-(lag - mu)^2 / 2 sigma^2), over the curve's variance."""
    values, places = checked(curves, lags)
    known = known_part(values)
    blocks = np.split(_standardized(values[:, known]), range(_AT_ONCE, len(values), _AT_ONCE))
    distances = np.concatenate([_search(block, places[known]) for block in blocks])
    return distances if np.ndim(curves) == 2 else distances[0]
