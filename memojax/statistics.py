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
    means, effective_counts = [], []
    for index in range(classes.max() + 1):
        rows = np.flatnonzero(classes == index)
        members = scipy.sparse.csr_array((np.ones(len(rows)), (groups[rows], rows)), (weights.shape[1], len(values)))
        group_sizes = members.sum(1)
        sums = weights @ np.c_[members @ values, group_sizes].astype(np.float32)
        resampled = sums[:, :-1] / sums[:, -1:]
        effective_count = len(rows) ** 2 / (group_sizes @ group_sizes)  # Kish's formula
        count = max(effective_count, 2)
        t_over_normal = scipy.special.stdtrit(count - 1, TAIL) / scipy.special.ndtri(TAIL)
        widening = t_over_normal * np.sqrt((count + 1) / (count - 1))
        mean = values[rows].mean(0)
        means.append(mean + widening * (resampled - mean))
        effective_counts.append(effective_count)
    return np.stack(means, axis=1), np.array(effective_counts)


def bounds(resamples: Float[np.ndarray, " resample"]) -> tuple[float, float]:
    """Returns the ends of the central 95% of the resamples."""
    low, high = np.quantile(resamples, [TAIL, 1 - TAIL])
    return float(low), float(high)
