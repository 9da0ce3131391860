"""The linear probe: a few sums over each attention map, and a linear discriminant on them.

The features and the penalty were chosen on a pilot of the randomized experiment, which had a seed of its own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from memojax.lanes import read_ahead
from memojax.study.probe.baselines import Predictions
from memojax.study.probe.triangle import as_images
from memojax.study.store import Store

Features = Float[np.ndarray, "window layer feature"]

_DISTANCES = (1, 2, 9)  # from query to key, at which a new band of keys starts. The first key is a band of its own.
_PENALTY = 30  # It is added to the diagonal of the standardized features' scatter.
_FOLDS = 5
_CHUNK = 64
_READING_THREADS = 4


@functools.partial(jax.jit, static_argnames="prefix")
def _summarize(cells: Float[Array, "window pooling layer cell"], prefix: int) -> Float[Array, "window layer feature"]:
    """Says of each map where its queries attend and how sharply, for those of the prefix and of the suffix apart."""
    windows, _, layers, count = cells.shape
    maps = as_images(cells.swapaxes(1, 2).reshape(windows, -1, count))
    query, key = np.indices(maps.shape[:2])
    in_band = jax.nn.one_hot(np.where(key, 1 + np.digitize(query - key, _DISTANCES), 0), len(_DISTANCES) + 2)
    by_band = [jnp.einsum("qkb,qkmw->qbmw", in_band, power, precision="highest") for power in (maps, maps**2)]
    by_query = jnp.hstack([*by_band, jnp.sqrt(maps).sum(1, keepdims=True), maps.max(1, keepdims=True)])
    return jnp.vstack([by_query[:prefix].sum(0), by_query[prefix:].sum(0)]).T.reshape(windows, layers, -1)


def attention_features(store: Store) -> Features:
    """Returns the features of every row of the store."""
    # The last chunk is filled up with the first rows, so that one compiled program serves all.
    chunks = [np.arange(start, start + _CHUNK) % len(store) for start in range(0, len(store), _CHUNK)]
    parts = [
        np.asarray(_summarize(cells, store.shape.prefix)) for cells in read_ahead(store.read, chunks, _READING_THREADS)
    ]
    return np.concatenate(parts)[: len(store)]


def _logits(train: np.ndarray, members: Float[np.ndarray, "window class"], others: np.ndarray) -> np.ndarray:
    """Fits Gaussians with one shared covariance to the classes of `train`, and scores `others` under each.

    `members` has a one-hot row for each training window. The closed form is what makes many taxonomies cheap.
    """
    train, others = (part.reshape(len(part), -1) for part in (train, others))
    centre = train.mean(0)
    train = train - centre
    sums = members.T @ train
    means = sums / members.sum(0).clip(1)[:, None]
    scatter = train.T @ train
    # Scaling the penalty by each feature's variance does what standardizing would, without a pass over the windows.
    penalty = _PENALTY * (np.diag(scatter) / len(train) + 1e-12)
    weights = len(train) * np.linalg.solve(scatter - means.T @ sums + np.diag(penalty), means.T)
    return (others - centre) @ weights - np.diag(means @ weights) / 2


def _one_hot(labels: np.ndarray) -> np.ndarray:
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def predict(features: Features, train_labels: np.ndarray) -> Predictions:
    """Fits the probe to the first windows, and predicts the rest."""
    train, others = np.split(features, [len(train_labels)])
    return scipy.special.log_softmax(_logits(train, _one_hot(train_labels), others), axis=1)[None, None]


def held_out_logits(features: Features, train_labels: np.ndarray) -> Float[np.ndarray, "window class"]:
    """Scores every window by a probe that was not fitted to it, so another classifier can learn from the scores."""
    train, others = np.split(features, [len(train_labels)])
    members = _one_hot(train_labels)
    folds = np.arange(len(train)) % _FOLDS
    logits = np.empty_like(members)
    for fold in np.unique(folds):
        is_held = folds == fold
        logits[is_held] = _logits(train[~is_held], members[~is_held], train[is_held])
    return np.vstack([logits, _logits(train, members, others)])
