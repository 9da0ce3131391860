"""The baseline for CMR: a constant plus a Gaussian, at its best.

For a centre and a width the other two parameters are a linear regression, whose error over the curve's variance is
1 - r^2. So we search centres and widths alone: on a grid, and then on ever finer ones about the best points.
"""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from memojax.heads.cmr.fitting import checked_curves

# A point of the search is the logarithm of a width, and a centre.
_COARSE_GRID = np.array([*product(np.linspace(np.log(0.1), np.log(100), 48), np.linspace(-12, 12, 193))])
_NEIGHBOURHOOD = np.array([*product(np.linspace(-1, 1, 5), repeat=2)])
_STEP_SIZES = 0.3 * 0.7 ** np.arange(14)


def _standardized(curves: np.ndarray) -> np.ndarray:
    """Centres each curve and gives it length 1, so that the dot product of two is their correlation."""
    curves = curves - curves.mean(-1, keepdims=True)
    return curves / np.linalg.norm(curves, axis=-1, keepdims=True).clip(1e-300)


def gaussian_distance(curves: ArrayLike, lags: ArrayLike | None = None) -> Any:
    """Returns the least mean squared error of c1 + c2 exp(-(lag - mu)^2 / 2 sigma^2), over the curve's variance."""
    values, lags, known = checked_curves(curves, lags)

    def gaussians(points: np.ndarray) -> np.ndarray:
        """Returns each point's standardized Gaussian. Its peak is divided out first, or a far one would underflow."""
        log_width, centre = np.split(points, 2, axis=-1)
        exponents = -0.5 * np.square((lags[known] - centre) / np.exp(log_width))
        return _standardized(np.expm1(exponents - exponents.max(-1, keepdims=True)))

    targets = _standardized(values)
    coarse = gaussians(_COARSE_GRID).T.copy()  # This layout multiplies faster.
    best = _COARSE_GRID[[abs(target @ coarse).argmax() for target in targets]]
    for step_size in _STEP_SIZES:
        moves = step_size * _NEIGHBOURHOOD
        explained = np.einsum("cml,cl->cm", gaussians(best[:, None] + moves), targets) ** 2
        best += moves[explained.argmax(1)]
    distances = (1 - explained.max(1)).clip(0)
    return distances if np.ndim(curves) == 2 else distances[0]
