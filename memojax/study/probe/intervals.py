"""95% intervals for the scores, and whether one taxonomy's lead over another is more than noise."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from memojax.shapes import POOLINGS
from memojax.statistics import TAIL, bounds, resample
from memojax.study.probe import metrics

BY_POOLING = tuple(f"min_f1_{pooling}_pooling" for pooling in POOLINGS)
PROBE_SCORE = "probe_min_f1"
COLUMNS = (*BY_POOLING, *(f"{name}_{end}" for name in metrics.SCORES + BY_POOLING for end in ("low", "high")), "groups")
_ROUNDING = 1e-4


class Evaluated(NamedTuple):
    """What was predicted for some windows, and their true classes."""

    log_probabilities: Float[np.ndarray, "epoch variant window class"]
    labels: Int[np.ndarray, " window"]


def _minimum_bounds(resamples: Float[np.ndarray, "resample class"]) -> tuple[float, float]:
    """Returns an interval for the lowest of the classes' scores.

    Resampling a minimum biases it downwards where classes are close. So each class is bounded alone, and the upper
    tail is shared among those that might be the lowest.
    """
    low, high = np.quantile(resamples, [TAIL, 1 - TAIL], axis=0)
    might_be_lowest = (low <= high.min()).sum()
    return low.min(), np.quantile(resamples, 1 - TAIL / might_be_lowest, axis=0).min()


def joined(parts: Iterable[Evaluated]) -> Evaluated:
    """Pools the windows of several seeds or models."""
    log_probabilities, labels = zip(*parts, strict=True)
    return Evaluated(np.dstack(log_probabilities), np.hstack(labels))


def _min_f1(log_probabilities: np.ndarray, labels: np.ndarray) -> float:
    return metrics.scores(metrics.tally(log_probabilities, labels))["min_f1"]


def _votes(log_probabilities: np.ndarray) -> Float[np.ndarray, "window class"]:
    """Returns the share of each window's predictions that go to each class."""
    return np.eye(log_probabilities.shape[-1], dtype=bool)[log_probabilities.argmax(-1)].mean((0, 1))


def _confusions(
    votes: Float[np.ndarray, "resample true vote"],
    labels: np.ndarray,
    effective_groups: Float[np.ndarray, " class"],
    are_compared: bool = False,
) -> Float[np.ndarray, "classifier resample true predicted"]:
    """Turns the resampled votes of several classifiers, side by side, into their confusion matrices.

    Resampling shows no doubt about a class that is one group, or whose windows all get the same votes. Such a class
    gets one more group, whose votes are unknown: a Dirichlet prior. Classifiers that `are_compared` may differ in it.
    Others get the same draws, so that equal predictions have equal intervals in every table.
    """
    rng = np.random.default_rng(1)
    classes = len(effective_groups)
    seen = np.stack(np.dsplit(votes.clip(1e-9), votes.shape[-1] // classes))
    weights = rng.gamma(effective_groups, size=votes.shape[:2])[..., None]
    shows_no_doubt = seen.std(1, keepdims=True).max(-1, keepdims=True) < _ROUNDING
    prior = rng.gamma(1 / classes, size=seen.shape if are_compared else seen.shape[1:])
    unknown = np.where(shows_no_doubt, prior, 0)
    shares = weights * seen + unknown
    return 1e9 * np.bincount(labels)[:, None] * shares / shares.sum(-1, keepdims=True)


def gain(parts: Sequence[Evaluated], baseline: Sequence[Evaluated], groups: Int[np.ndarray, " window"]) -> dict:
    """Returns by how much the minimum F1 exceeds the baseline's on the same windows, with a paired interval."""
    both = joined(parts), joined(baseline)
    labels = both[0].labels
    votes, effective_groups = resample(np.hstack([_votes(one.log_probabilities) for one in both]), labels, groups)
    _, _, f1 = metrics.per_class(_confusions(votes, labels, effective_groups, are_compared=True))
    low, high = bounds(np.subtract(*f1.min(-1)))
    found = _min_f1(*both[0]) - _min_f1(*both[1])
    return {"gain": found, "gain_low": min(low, found), "gain_high": max(high, found)}


def scores_with_intervals(
    parts: Sequence[Evaluated],
    groups: Int[np.ndarray, " window"],
    poolings: Sequence[str] = (),
    probed: Sequence[Evaluated] = (),
) -> dict[str, Any]:
    """Scores all parts together. A window's predictions, and the windows of a group, are resampled as one.

    `groups` covers the parts' windows in turn, `poolings` has each variant's pooling, and `probed` has the linear
    probe's predictions for the same windows.
    """
    log_probabilities, labels = joined(parts)
    classes = log_probabilities.shape[-1]
    # Each of these columns is the minimum F1 of some predictions.
    subsets = {"min_f1": log_probabilities, "min_f1_last_epoch": log_probabilities[-1:]}
    for name, pooling in zip(BY_POOLING, POOLINGS, strict=True):
        if pooling in poolings:
            subsets[name] = log_probabilities[:, np.array(poolings) == pooling]
    if probed:
        subsets[PROBE_SCORE] = joined(probed).log_probabilities
    row = metrics.scores(metrics.tally(log_probabilities, labels))
    row |= {name: _min_f1(subset, labels) for name, subset in subsets.items()}

    losses = -log_probabilities[..., np.arange(len(labels)), labels].mean((0, 1))
    means, effective_groups = resample(np.column_stack([*map(_votes, subsets.values()), losses]), labels, groups)
    row["groups"] = round(float(effective_groups.min()), 1)
    ends = {}
    if effective_groups.min() > 1:
        ends["mean_loss"] = bounds(means[..., -1].clip(0) @ np.bincount(labels) / len(labels))
    for name, confusions in zip(subsets, _confusions(means[..., :-1], labels, effective_groups), strict=True):
        precision, recall, f1 = metrics.per_class(confusions)
        ends[name] = _minimum_bounds(f1)
        if name == "min_f1":
            for score, resamples in {"precision": precision, "recall": recall, "f1": f1}.items():
                ends[f"min_{score}"] = _minimum_bounds(resamples)
                ends[f"mean_{score}"] = bounds(resamples.mean(1))
    low, high = ends["min_f1"]
    ends["min_f1_normalized"] = metrics.normalized(low, classes), metrics.normalized(high, classes)
    for name, (low, high) in ends.items():
        row[f"{name}_low"] = float(min(low, row[name]))
        row[f"{name}_high"] = float(max(high, row[name]))
    return row


def lead_is_real(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool | None:
    """Compares two rows of a ranking by Welch's test at 5%. It returns None unless both have seeds and intervals."""
    variance = variance_error = 0
    for row in (first, second):
        if row.get("min_f1_seed_sd") is None or row.get("min_f1_low") is None:
            return None
        from_seeds = row["min_f1_seed_sd"] ** 2 / row["repeats"]
        from_windows = ((row["min_f1_high"] - row["min_f1_low"]) / (2 * scipy.special.ndtri(TAIL))) ** 2
        variance += from_seeds + from_windows
        variance_error += from_seeds**2 / (row["repeats"] - 1)
    freedom = variance**2 / variance_error if variance_error else np.inf
    return bool(first["min_f1"] - second["min_f1"] > scipy.special.stdtrit(freedom, 1 - TAIL) * variance**0.5)
