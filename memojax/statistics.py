"""95% intervals for means over windows that come in groups."""

import numpy as np
import scipy
from jaxtyping import Float, Int

RESAMPLES = 1000
TAIL = 0.025


def resample(
    values: Float[np.ndarray, "window value"], classes: Int[np.ndarray, " window"], groups: Int[np.ndarray, " window"]
) -> tuple[Float[np.ndarray, "resample class value"], Float[np.ndarray, " class"]]:
    """Returns each class's mean under a Bayesian bootstrap of the groups, and its effective number of groups.

    Few groups make a bootstrap too narrow, so deviations are widened as Student's t is wider than the normal.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    weights = np.random.default_rng(0).standard_exponential((RESAMPLES, groups.max() + 1), np.float32)
    means, effective = [], []
    for index in range(classes.max() + 1):
        rows = np.flatnonzero(classes == index)
        members = scipy.sparse.csr_array((np.ones(len(rows)), (groups[rows], rows)), (weights.shape[1], len(values)))
        sizes, mean = members.sum(1), values[rows].mean(0)
        sums = weights @ np.c_[members @ values, sizes].astype(np.float32)
        count = sizes.sum() ** 2 / np.square(sizes).sum()
        enough = max(count, 2)
        widening = (
            scipy.special.stdtrit(enough - 1, TAIL) / scipy.special.ndtri(TAIL) * np.sqrt((enough + 1) / (enough - 1))
        )
        means.append(mean + widening * (sums[:, :-1] / sums[:, -1:] - mean))
        effective.append(count)
    return np.stack(means, axis=1), np.array(effective)


def bounds(resamples: Float[np.ndarray, " resample"]) -> tuple[float, float]:
    low, high = np.quantile(resamples, [TAIL, 1 - TAIL])
    return float(low), float(high)
