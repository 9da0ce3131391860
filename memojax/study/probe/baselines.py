"""What can be told of a window's class without its attention."""

import numpy as np
import scipy
from jaxtyping import Float, Int
from scipy import sparse

from memojax.shapes import POOLINGS, Windows
from memojax.study.store import Cells

# Log-probabilities in the shape of the CNNs', as if of one epoch and one variant.
Predictions = Float[np.ndarray, "1 1 window class"]

_RUNS = (1, 2, 3, 5, 8)  # the lengths of the runs of tokens whose repeats are counted
_FLOOR = 1e-3  # It is added to a loss before the logarithm.


def repetition_cells(windows: Windows) -> Cells:
    """Returns, in place of attention, one layer that is 1 where query and key are the same token."""
    queries, keys = np.tril_indices(windows.shape[1])
    same = (windows[:, queries] == windows[:, keys]).astype(np.float16)
    return same[:, None, None].repeat(len(POOLINGS), axis=1)


def from_value(values: Int[np.ndarray, " window"], train_labels: np.ndarray) -> Predictions:
    """Counts how often each class has each value in the first windows, and predicts the rest. Ties go by chance."""
    train_values, other_values = np.split(values, [len(train_labels)])
    counts = np.ones((values.max() + 1, train_labels.max() + 1))
    np.add.at(counts, (train_values, train_labels), 1)
    seen = counts[other_values]
    seen += 1e-6 * np.random.default_rng(0).random(seen.shape)
    return np.log(seen / seen.sum(1, keepdims=True))[None, None]


def token_features(windows: Windows, prefix: int) -> sparse.csr_array:
    """Tells which tokens each window holds, and how much of it repeats, by shares of the prefix's and suffix's runs."""
    same = windows[:, :, None] == windows[:, None]
    shares = []
    for length in range(1, min(max(_RUNS), prefix, windows.shape[1] - prefix) + 1):
        # Now `same` marks the pairs of places at which equal runs of this length start.
        earlier = np.tril(same, -1)
        if length in _RUNS:
            in_prefix = prefix - length + 1
            parts = earlier[:, :in_prefix], earlier[:, prefix:], earlier[:, prefix:, :in_prefix]
            shares += [part.any(2).mean(1) for part in parts]
        same = same[:, :-1, :-1] & same[:, 1:, 1:]
    _, ids = np.unique(windows.ravel(), return_inverse=True)
    counts = sparse.csr_array((np.ones(ids.size), (np.arange(ids.size) // windows.shape[1], ids)))
    present = (counts > 0) / np.sqrt(np.diff(counts.indptr))[:, None]
    return sparse.hstack([3 * present, _standardized(np.transpose(shares))], format="csr")


def loss_features(losses: Float[np.ndarray, "window token"], suffix: int) -> sparse.csr_array:
    """Describes the losses of the prefix and of the suffix by the logarithms of their mean and quartiles."""
    summaries = []
    for part in np.hsplit(losses.clip(0), [-suffix]):
        if part.size:
            summaries += [part.mean(1), *np.quantile(part, [0.25, 0.5, 0.75, 1], axis=1)]
    logarithms = _standardized(np.log(np.transpose(summaries) + _FLOOR))
    return sparse.csr_array(np.hstack([logarithms, logarithms**2]))


def with_logits(features: sparse.csr_array, logits: Float[np.ndarray, "window class"]) -> sparse.csr_array:
    """Adds another classifier's logits to the features."""
    return sparse.hstack([features, _standardized(logits - logits.mean(1, keepdims=True))], format="csr")


def _standardized(columns: Float[np.ndarray, "window feature"]) -> np.ndarray:
    return (columns - columns.mean(0)) / (columns.std(0) + 1e-9)


def from_features(features: sparse.csr_array, train_labels: np.ndarray) -> Predictions:
    """Fits a logistic regression with an L2 penalty to the first windows, and predicts the rest."""
    with_intercept = sparse.hstack([features, np.ones((features.shape[0], 1))], format="csr")
    train = with_intercept[: len(train_labels)]
    classes = train_labels.max() + 1
    targets = np.eye(classes)[train_labels]

    def predict(rows: sparse.csr_array, weights: np.ndarray) -> np.ndarray:
        return scipy.special.log_softmax(rows @ weights.reshape(-1, classes), axis=1)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = predict(train, weights)
        loss = weights @ weights / 2 - (targets * log_probabilities).sum()
        return loss, weights + (train.T @ (np.exp(log_probabilities) - targets)).ravel()

    fit = scipy.optimize.minimize(loss_and_gradient, np.zeros(train.shape[1] * classes), jac=True, method="L-BFGS-B")
    return predict(with_intercept[len(train_labels) :], fit.x)[None, None]
