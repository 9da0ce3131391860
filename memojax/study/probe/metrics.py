"""The paper's scores, from confusion matrices summed over variants, epochs and models."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Confusion = Int[np.ndarray, "... true predicted"]


class Tally(NamedTuple):
    """All that the scores need, in a form that adds up over models."""

    confusion: Int[np.ndarray, "epoch true predicted"]
    loss: float  # summed over the predictions


def tally(
    log_probabilities: Float[np.ndarray, "epoch variant window class"], labels: Int[np.ndarray, " window"]
) -> Tally:
    classes = log_probabilities.shape[-1]
    pairs = labels * classes + log_probabilities.argmax(-1)
    confusion = np.stack([np.bincount(epoch.ravel(), minlength=classes**2) for epoch in pairs])
    loss = -log_probabilities[:, :, np.arange(len(labels)), labels].sum(dtype=np.float64)
    return Tally(confusion.reshape(-1, classes, classes), float(loss))


def pool(tallies: list[Tally]) -> Tally:
    return Tally(np.sum([one.confusion for one in tallies], axis=0), sum(one.loss for one in tallies))


def per_class(confusion: Confusion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns precision, recall and F1. A class that is never predicted has precision 0."""
    right, predicted, true = np.diagonal(confusion, 0, -2, -1), confusion.sum(-2), confusion.sum(-1)
    return right / np.maximum(predicted, 1), right / np.maximum(true, 1), 2 * right / np.maximum(predicted + true, 1)


SCORES = (
    "min_f1",
    "min_f1_last_epoch",
    "min_f1_normalized",
    "mean_f1",
    "min_precision",
    "mean_precision",
    "min_recall",
    "mean_recall",
    "mean_loss",
)


def scores(result: Tally) -> dict[str, float]:
    precision, recall, f1 = per_class(result.confusion.sum(0))
    chance = 1 / len(f1)
    values = (
        f1.min(),
        per_class(result.confusion[-1])[2].min(),
        (f1.min() - chance) / (1 - chance),
        f1.mean(),
        precision.min(),
        precision.mean(),
        recall.min(),
        recall.mean(),
        result.loss / result.confusion.sum(),
    )
    return dict(zip(SCORES, map(float, values), strict=True))
