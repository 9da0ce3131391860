"""The paper's scores, from confusion matrices summed over variants, epochs and models."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Tally(NamedTuple):
    """All that the scores need."""

    confusion: Int[np.ndarray, "epoch true predicted"]
    loss: float  # summed over the predictions


def tally(
    log_probabilities: Float[np.ndarray, "epoch variant window class"], labels: Int[np.ndarray, " window"]
) -> Tally:
    """Counts each epoch's predictions by true and predicted class, and sums their losses."""
    classes = log_probabilities.shape[-1]
    pairs = labels * classes + log_probabilities.argmax(-1)
    confusion = np.stack([np.bincount(epoch.ravel(), minlength=classes**2) for epoch in pairs])
    loss = -log_probabilities[:, :, np.arange(len(labels)), labels].sum(dtype=np.float64)
    return Tally(confusion.reshape(-1, classes, classes), float(loss))


def per_class(confusion: Float[np.ndarray, "... true predicted"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns precision, recall and F1. A class that is never predicted has precision 0."""
    right = np.linalg.diagonal(confusion)
    predicted = confusion.sum(-2)
    true = confusion.sum(-1)
    return right / predicted.clip(1), right / true.clip(1), 2 * right / (predicted + true).clip(1)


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


def normalized(score: float, classes: int) -> float:
    """Rescales a score so that chance is 0 and the best is 1."""
    return (score - 1 / classes) / (1 - 1 / classes)


def scores(result: Tally) -> dict[str, float]:
    """Returns each of `SCORES`. Minima and means are taken over the classes."""
    confusion = result.confusion.sum(0)
    precision, recall, f1 = per_class(confusion)
    _, _, last_f1 = per_class(result.confusion[-1])
    values = (
        f1.min(),
        last_f1.min(),
        normalized(f1.min(), len(f1)),
        f1.mean(),
        precision.min(),
        precision.mean(),
        recall.min(),
        recall.mean(),
        result.loss / confusion.sum(),
    )
    return dict(zip(SCORES, map(float, values), strict=True))
