"""Scores that tell the records a model was trained on from others, and how well each does."""

import dataclasses

import numpy as np
import pyarrow as pa
from scipy import sparse

from memojax.shapes import Mask
from memojax.statistics import RESAMPLES, bounds

FROM_THE_MODEL = ("loss", "min_k", "min_k_plus_plus")
TEXT_ONLY = "text_only"
# Each score's column, and its name in the report.
SCORES = {
    "loss": "Loss",
    "zlib": "Loss over zlib length",
    "reference": "Loss less the reference model's",
    "min_k": "Min-K%",
    "min_k_plus_plus": "Min-K%++",
    TEXT_ONLY: "The text alone, without the model",
}
_LOWER_FOR_MEMBERS = ("loss", "zlib", "reference")  # For the others, a higher value speaks for a member.
_LOWEST_SHARE = 0.2  # the K of Min-K%
_FALSE_POSITIVE_RATE = 0.01
_FOLDS = 5
_MOST_RESAMPLED = 20_000  # Intervals come from at most this many records of each side, so they err on the wide side.


@dataclasses.dataclass
class Separation:
    """How well a score tells members, which are training records, from held-out ones, with 95% intervals."""

    auc: float
    auc_low: float
    auc_high: float
    tpr: float  # the share of members that is found when 1% of the others are falsely accused
    tpr_low: float
    tpr_high: float


def from_the_model(losses: np.ndarray, zscores: np.ndarray) -> tuple[float, float, float]:
    """Returns a record's loss, its Min-K% (Shi and others) and its Min-K%++ (Zhang and others).

    It takes each token's loss, and the z-score of its log-probability under the model's distribution at its place.
    """
    if np.isnan(losses).any():
        return np.nan, np.nan, np.nan
    count = max(1, int(_LOWEST_SHARE * len(losses)))
    return losses.mean(), np.sort(-losses)[:count].mean(), np.sort(zscores)[:count].mean()


def text_only(texts: list[np.ndarray], is_member: Mask, keys: np.ndarray, seed: int) -> np.ndarray:
    """Scores each record without the model, by how much commoner its tokens are among members than among others.

    The weights of a fold's tokens come from the other folds. Copies, which have one key, share a fold and count once.
    """
    vocabularies = list(map(np.unique, texts))
    tokens = np.concatenate(vocabularies)
    has_token = sparse.csr_array((np.ones(len(tokens), np.float32), tokens, np.cumsum([0, *map(len, vocabularies)])))
    _, distinct, copy_of, _ = np.unique_all(keys)
    sides = is_member[distinct], ~is_member[distinct]
    rng = np.random.default_rng(seed)
    folds = np.empty(len(distinct), int)
    for side in sides:
        folds[side] = rng.permutation(side.sum()) % _FOLDS
    scores = np.empty(len(texts))
    for fold in range(_FOLDS):
        members, others = (distinct[side & (folds != fold)] for side in sides)
        # Both sides are smoothed towards the share of all records, so a rare token favours neither by their sizes.
        share = (has_token[distinct[folds != fold]].sum(0) + 0.5) / (len(members) + len(others) + 1)
        ours, theirs = ((has_token[rows].sum(0) + 10 * share) / (len(rows) + 10) for rows in (members, others))
        weights = (ours - theirs) / (share * (1 - share))
        is_scored = folds[copy_of] == fold
        scores[is_scored] = has_token[is_scored] @ weights - share @ weights
    return scores


def separations(scores: pa.Table) -> dict[str, Separation]:
    """Rates each score in a table of distinct records, if both members and others have finite values of it."""
    found = {}
    is_member = np.array(scores["member"], bool)
    for name in SCORES:
        if name in scores.column_names:
            values = np.array(scores[name]) * (-1 if name in _LOWER_FOR_MEMBERS else 1)
            members, others = (values[side & np.isfinite(values)] for side in (is_member, ~is_member))
            if members.size and others.size:
                found[name] = separation(members, others, fitted=name == TEXT_ONLY)
    return found


def separation(members: np.ndarray, others: np.ndarray, fitted: bool = False) -> Separation:
    """Says how well a score, which is higher for members, tells them from the others. Intervals are bootstrapped.

    If the scores were `fitted` in folds, each pair of records counts twice, once with either in training. That
    doubles the variance, and resampling does not see it.
    """
    rng = np.random.default_rng(0)
    auc, tpr = estimate = _auc_and_tpr(members, others)
    resampled = [
        _auc_and_tpr(*(rng.choice(side, min(len(side), _MOST_RESAMPLED)) for side in (members, others)))
        for _ in range(RESAMPLES)
    ]
    widened = estimate + (resampled - estimate) * (2**0.5 if fitted else 1)
    (auc_low, auc_high), (tpr_low, tpr_high) = map(bounds, widened.clip(0, 1).T)
    # Resampling cannot move a perfect score, though so few records could give one by luck.
    most_proved = 0.025 ** (1 / min(len(members), len(others)))
    return Separation(
        auc,
        min(auc_low, auc, (1 + most_proved) / 2),
        max(auc_high, auc),
        tpr,
        min(tpr_low, tpr, most_proved),
        max(tpr_high, tpr),
    )


def _auc_and_tpr(members: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the area under the ROC curve, in which a tie counts half, and the true-positive rate at 1% false ones."""
    others = np.sort(others)
    others_below = (others.searchsorted(members, "left") + others.searchsorted(members, "right")) / 2
    threshold = others[-1 - int(_FALSE_POSITIVE_RATE * len(others))]
    return np.r_[others_below.mean() / len(others), np.mean(members > threshold)]
