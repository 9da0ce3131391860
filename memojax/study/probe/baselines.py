"""What can be told of a window's class without its attention."""

import numpy as np
import scipy
from jaxtyping import Float, Int
from scipy import sparse

from memojax.shapes import POOLINGS, Windows
from memojax.study.store import Cells

_RUNS = (1, 2, 3, 5, 8)  # the lengths of the runs of tokens whose repeats are counted
_FLOOR = 1e-3  # It is added to a loss before the logarithm.


def repetition_cells(windows: Windows) -> Cells:
    """In place of attention, one layer that is 1 where query and key are the same token."""
    queries, keys = np.tril_indices(windows.shape[1])
    same = (windows[:, queries] == windows[:, keys]).astype(np.float16)
    return same[:, None, None].repeat(len(POOLINGS), axis=1)


def from_value(
    train_values: Int[np.ndarray, " row"], train_labels: Int[np.ndarray, " row"], values: Int[np.ndarray, " window"]
) -> Float[np.ndarray, "1 1 window class"]:
    """Returns log-probabilities from how often each class had that value in training. Ties are broken at random."""
    counts = np.ones((max(train_values.max(), values.max()) + 1, train_labels.max() + 1))
    np.add.at(counts, (train_values, train_labels), 1)
    seen = counts[values] + 1e-6 * np.random.default_rng(0).random((len(values), counts.shape[1]))
    return np.log(seen / seen.sum(1, keepdims=True))[None, None]


def token_features(windows: Windows, prefix: int) -> sparse.csr_array:
    """Tells which tokens each window holds, and how much of it repeats, by shares of the prefix's and suffix's runs."""
    same, shares = windows[:, :, None] == windows[:, None, :], []
    for length in range(1, min(max(_RUNS), prefix, windows.shape[1] - prefix) + 1):
        # Now `same` marks the pairs of places at which equal runs of this length start.
        earlier = np.tril(same, -1)
        if length in _RUNS:
            parts = earlier[:, : prefix - length + 1], earlier[:, prefix:], earlier[:, prefix:, : prefix - length + 1]
            shares += [part.any(2).mean(1) for part in parts]
        same = same[:, :-1, :-1] & same[:, 1:, 1:]
    ids = np.unique(windows, return_inverse=True)[1].reshape(windows.shape)
    counts = sparse.csr_array((np.ones(ids.size), (np.indices(ids.shape)[0].ravel(), ids.ravel())))
    present = (counts > 0) / np.sqrt(np.diff(counts.indptr))[:, None]
    return sparse.hstack([3 * present, _standardized(np.transpose(shares))], format="csr")


def loss_features(losses: Float[np.ndarray, "window token"], suffix: int) -> sparse.csr_array:
    """Describes the losses of the prefix and of the suffix by the logarithms of their mean and quartiles."""
    parts = np.hsplit(losses.clip(0), [-suffix]) if losses.shape[1] > suffix else [losses.clip(0)]
    summaries = [np.vstack([part.mean(1), np.quantile(part, [0.25, 0.5, 0.75, 1], axis=1)]) for part in parts]
    logarithms = _standardized(np.log(np.vstack(summaries).T + _FLOOR))
    return sparse.csr_array(np.hstack([logarithms, logarithms**2]))


def _standardized(columns: Float[np.ndarray, "window feature"]) -> np.ndarray:
    return (columns - columns.mean(0)) / (columns.std(0) + 1e-9)


def from_features(
    features: sparse.csr_array, train_labels: Int[np.ndarray, " row"]
) -> Float[np.ndarray, "1 1 window class"]:
    """Fits a logistic regression to the first rows, and returns log-probabilities for the rest."""
    rows = sparse.hstack([features, np.ones((features.shape[0], 1))], format="csr")
    train, targets = rows[: len(train_labels)], np.eye(train_labels.max() + 1)[train_labels]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(train @ flat.reshape(rows.shape[1], -1), axis=1)
        return flat @ flat / 2 - (targets * logs).sum(), flat + (train.T @ (np.exp(logs) - targets)).ravel()

    start = np.zeros(rows.shape[1] * targets.shape[1])
    weights = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x.reshape(rows.shape[1], -1)
    return scipy.special.log_softmax(rows[len(train_labels) :] @ weights, axis=1)[None, None]
