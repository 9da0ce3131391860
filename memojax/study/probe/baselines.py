"""What can be told of a window's class without its attention."""

import numpy as np
from jaxtyping import Float, Int

from memojax.shapes import POOLINGS, Windows
from memojax.study.store import Cells


def repetition_cells(windows: Windows) -> Cells:
    """In place of attention, one layer that is 1 where query and key are the same token."""
    queries, keys = np.tril_indices(windows.shape[1])
    same = (windows[:, queries] == windows[:, keys]).astype(np.float16)
    return same[:, None, None].repeat(len(POOLINGS), axis=1)


def from_value(
    train_values: Int[np.ndarray, " row"], train_labels: Int[np.ndarray, " row"], values: Int[np.ndarray, " window"]
) -> Float[np.ndarray, "1 1 window class"]:
    """Log-probabilities from how often each class had that value in training. Ties are broken at random."""
    counts = np.ones((max(train_values.max(), values.max()) + 1, train_labels.max() + 1))
    np.add.at(counts, (train_values, train_labels), 1)
    seen = counts[values] + 1e-6 * np.random.default_rng(0).random((len(values), counts.shape[1]))
    return np.log(seen / seen.sum(1, keepdims=True))[None, None]
