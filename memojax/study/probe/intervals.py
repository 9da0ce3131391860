"""95% intervals for the scores, and whether one taxonomy's lead over another is more than noise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from memojax.shapes import POOLINGS
from memojax.statistics import RESAMPLES, TAIL, bounds, resample
from memojax.study.probe import metrics

BY_POOLING = tuple(f"min_f1_{pooling}_pooling" for pooling in POOLINGS)
BOUNDED = (*metrics.SCORES, *BY_POOLING)
COLUMNS = (*BY_POOLING, *(f"{name}_{end}" for name in BOUNDED for end in ("low", "high")), "groups")


class Evaluated(NamedTuple):
    log_probabilities: Float[np.ndarray, "epoch variant window class"]
    labels: Int[np.ndarray, " window"]


def _minimum_bounds(resamples: Float[np.ndarray, "resample class"]) -> tuple[float, float]:
    """Resampling a minimum biases it downwards where classes are close. So each class is bounded alone, and the upper
    tail is shared among those that might be the lowest."""
    low, high = np.quantile(resamples, [TAIL, 1 - TAIL], axis=0)
    rivals = (low <= high.min()).sum()
    return float(low.min()), float(np.quantile(resamples, 1 - TAIL / rivals, axis=0).min())


def scores_with_intervals(
    parts: Sequence[Evaluated], groups: Int[np.ndarray, " window"], poolings: Sequence[str] = ()
) -> dict[str, Any]:
    """Scores all parts together. `groups` covers their windows in turn, and `poolings` has each variant's pooling.

    A window's predictions, and the windows of a group, are resampled as one. If a class is one group, there are no
    intervals.
    """
    log_probabilities = np.concatenate([part.log_probabilities for part in parts], axis=2)
    labels, classes = np.concatenate([part.labels for part in parts]), log_probabilities.shape[-1]
    row: dict[str, Any] = metrics.scores(metrics.tally(log_probabilities, labels))
    views = {"min_f1": log_probabilities, "min_f1_last_epoch": log_probabilities[-1:]}
    for name, pooling in zip(BY_POOLING, POOLINGS, strict=True):
        if pooling in poolings:
            views[name] = log_probabilities[:, np.array(poolings) == pooling]
            row[name] = metrics.scores(metrics.tally(views[name], labels))["min_f1"]

    votes = [(view.argmax(-1)[..., None] == np.arange(classes)).mean((0, 1)) for view in views.values()]
    losses = -log_probabilities[:, :, np.arange(len(labels)), labels].mean((0, 1))
    means, effective = resample(np.column_stack([*votes, losses]), labels, groups)
    row["groups"] = round(float(effective.min()), 1)
    if effective.min() == 1:
        return row
    sizes = np.bincount(labels) / len(labels)
    shares = means[..., :-1].clip(1e-9).reshape(RESAMPLES, classes, len(views), classes).transpose(2, 0, 1, 3)
    confusions = 1e9 * sizes[:, None] * shares / shares.sum(-1, keepdims=True)
    found = {name: _minimum_bounds(metrics.per_class(view)[2]) for name, view in zip(views, confusions, strict=True)}
    for name, values in zip(("precision", "recall", "f1"), metrics.per_class(confusions[0]), strict=True):
        found |= {f"min_{name}": _minimum_bounds(values), f"mean_{name}": bounds(values.mean(1))}
    low, high = (np.array(found["min_f1"]) - 1 / classes) / (1 - 1 / classes)
    found |= {"min_f1_normalized": (float(low), float(high)), "mean_loss": bounds(means[..., -1].clip(0) @ sizes)}
    for name, (low, high) in found.items():
        row[f"{name}_low"], row[f"{name}_high"] = min(low, row[name]), max(high, row[name])
    return row


def lead_is_real(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool | None:
    """Compares two rows of a ranking by Welch's test at 5%. It returns None unless both have seeds and intervals."""
    rows = (first, second)
    if any(row.get("min_f1_seed_sd") is None or row.get("min_f1_low") is None for row in rows):
        return None
    seeds = [row["min_f1_seed_sd"] ** 2 / row["repeats"] for row in rows]
    windows = [((row["min_f1_high"] - row["min_f1_low"]) / (2 * scipy.special.ndtri(1 - TAIL))) ** 2 for row in rows]
    variance = sum(seeds) + sum(windows)
    doubt = sum(part**2 / (row["repeats"] - 1) for part, row in zip(seeds, rows, strict=True))
    freedom = variance**2 / doubt if doubt else np.inf
    return bool(first["min_f1"] - second["min_f1"] > scipy.special.stdtrit(freedom, 1 - TAIL) * np.sqrt(variance))
