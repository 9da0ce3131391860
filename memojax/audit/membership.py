"""Scores that tell the records a model was trained on from others, and how well each does."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from memojax.shapes import Mask
from memojax.statistics import RESAMPLES, bounds

FROM_THE_MODEL = ("loss", "min_k", "min_k_plus_plus")
TEXT_ONLY = "text_only"
# Each score's name in the report, and its sign: 1 if a higher value speaks for a member, and -1 if a lower one does.
SCORES = {
    "loss": ("Loss", -1),
    "zlib": ("Loss over zlib length", -1),
    "reference": ("Loss less the reference model's", -1),
    "min_k": ("Min-K%", 1),
    "min_k_plus_plus": ("Min-K%++", 1),
    TEXT_ONLY: ("The text alone, without the model", 1),
}
_LOWEST, _FALSE_POSITIVES, _FOLDS = 0.2, 0.01, 5
_MOST_RESAMPLED = 20_000  # Intervals come from at most this many records of each side, so they err on the wide side.


@dataclasses.dataclass
class Separation:
    auc: float
    auc_low: float
    auc_high: float
    tpr: float  # the share of members that is found when 1% of the others are falsely accused
    tpr_low: float
    tpr_high: float


def from_the_model(losses: np.ndarray, surprises: np.ndarray) -> tuple[float, float, float]:
    """Returns a record's loss, its Min-K% (Shi and others) and its Min-K%++ (Zhang and others)."""
    count = max(1, int(_LOWEST * len(losses)))
    lowest = (np.nan if np.isnan(losses).any() else np.sort(values)[:count].mean() for values in (-losses, surprises))
    return losses.mean(), next(lowest), next(lowest)


def zlib_length(text: str) -> int:
    return len(zlib.compress(text.encode()))


def text_only(texts: Sequence[np.ndarray], members: Mask, keys: np.ndarray, seed: int) -> np.ndarray:
    """Scores a record by how much commoner its tokens are among the members of other folds. Copies share a fold."""
    distinct = [np.unique(ids) for ids in texts]
    columns, starts = np.concatenate(distinct), np.cumsum([0, *map(len, distinct)])
    has = sparse.csr_array((np.ones(len(columns), np.float32), columns, starts))
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    rng, folds, scores = np.random.default_rng(seed), np.empty(len(first), int), np.empty(len(texts))
    for side in (members[first], ~members[first]):
        folds[side] = rng.permutation(side.sum()) % _FOLDS
    for fold in range(_FOLDS):
        sides = [has[first[(folds != fold) & (members[first] == side)]] for side in (True, False)]
        # Both sides are smoothed towards the share of all records, so a rare token favours neither by their sizes.
        common = (sides[0].sum(0) + sides[1].sum(0) + 0.5) / (sides[0].shape[0] + sides[1].shape[0] + 1)
        ours, theirs = ((side.sum(0) + 10 * common) / (side.shape[0] + 10) for side in sides)
        weights = (ours - theirs) / (common * (1 - common))
        rows = np.flatnonzero(folds[copy_of] == fold)
        scores[rows] = has[rows] @ weights - common @ weights
    return scores


def _curve(members: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """Returns the area under the ROC curve, in which a tie counts half, and the true-positive rate."""
    others = np.sort(others)
    below = np.searchsorted(others, members, side="left") + np.searchsorted(others, members, side="right")
    return below.mean() / (2 * len(others)), (members > others[-1 - int(_FALSE_POSITIVES * len(others))]).mean()


def separation(members: np.ndarray, others: np.ndarray, fitted: bool = False) -> Separation:
    """A higher score speaks for a member. The 95% intervals come from resampling both sides.

    If the scores were `fitted` in folds, each pair of records counts twice, once with either in training. That
    doubles the variance, and resampling does not see it.
    """
    rng, (auc, tpr) = np.random.default_rng(0), _curve(members, others)
    sides = members, others
    resampled = [
        _curve(*(rng.choice(side, min(len(side), _MOST_RESAMPLED)) for side in sides)) for _ in range(RESAMPLES)
    ]
    (auc_low, auc_high), (tpr_low, tpr_high) = map(
        bounds, np.clip(((np.array(resampled) - (auc, tpr)) * (1 + fitted) ** 0.5 + (auc, tpr)).T, 0, 1)
    )
    # Resampling cannot move a perfect score, though so few records could give one by luck.
    sure = 0.025 ** (1 / min(len(members), len(others)))
    return Separation(
        float(auc),
        min(auc_low, auc, (1 + sure) / 2),
        max(auc_high, auc),
        float(tpr),
        min(tpr_low, tpr, sure),
        max(tpr_high, tpr),
    )
