"""95% intervals for the scores, and whether one taxonomy's lead over another is more than noise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from memojax.shapes import POOLINGS
from memojax.statistics import TAIL, bounds, resample
from memojax.study.probe import metrics

BY_POOLING = tuple(f"min_f1_{pooling}_pooling" for pooling in POOLINGS)
COLUMNS = (*BY_POOLING, *(f"{name}_{end}" for name in metrics.SCORES + BY_POOLING for end in ("low", "high")), "groups")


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


def scores_with_intervals(
    parts: Sequence[Evaluated], groups: Int[np.ndarray, " window"], poolings: Sequence[str] = ()
) -> dict[str, Any]:
    """Scores all parts together. `groups` covers their windows in turn, and `poolings` has each variant's pooling.

    A window's predictions, and the windows of a group, are resampled as one. If a class is one group, there are no
    intervals.
    """
    log_probabilities = np.dstack([part.log_probabilities for part in parts])
    labels = np.hstack([part.labels for part in parts])
    classes = log_probabilities.shape[-1]
    row = metrics.scores(metrics.tally(log_probabilities, labels))
    # Each of these columns is the minimum F1 of a subset of the predictions.
    subsets = {"min_f1": log_probabilities, "min_f1_last_epoch": log_probabilities[-1:]}
    for name, pooling in zip(BY_POOLING, POOLINGS, strict=True):
        if pooling in poolings:
            subsets[name] = log_probabilities[:, np.array(poolings) == pooling]
            row[name] = metrics.scores(metrics.tally(subsets[name], labels))["min_f1"]

    votes = [np.eye(classes, dtype=bool)[subset.argmax(-1)].mean((0, 1)) for subset in subsets.values()]
    losses = -log_probabilities[..., np.arange(len(labels)), labels].mean((0, 1))
    means, effective_groups = resample(np.column_stack([*votes, losses]), labels, groups)
    row["groups"] = round(float(effective_groups.min()), 1)
    if effective_groups.min() == 1:
        return row

    class_shares = np.bincount(labels) / len(labels)
    ends = {"mean_loss": bounds(means[..., -1].clip(0) @ class_shares)}
    for name, vote_shares in zip(subsets, np.dsplit(means[..., :-1].clip(1e-9), len(subsets)), strict=True):
        confusions = 1e9 * class_shares[:, None] * vote_shares / vote_shares.sum(-1, keepdims=True)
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
