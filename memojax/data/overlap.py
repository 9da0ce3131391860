"""Which windows share text. Such windows are not independent, so splits and intervals treat them as one group."""

import numpy as np
from jaxtyping import Int
from scipy import sparse

from memojax.data.hashing import run_hashes
from memojax.shapes import Shape, Windows


def shared_runs(windows: Windows, shape: Shape) -> sparse.csr_array:
    """Returns a matrix [window, run] that marks which windows hold each run that occurs more than once."""
    hashes = run_hashes(windows[:, shape.compared], shape.overlap)
    _, run, counts = np.unique(hashes.ravel(), return_inverse=True, return_counts=True)
    shared = np.flatnonzero(counts[run] > 1)
    columns = np.cumsum(counts > 1)[run[shared]] - 1
    size = (len(windows), max(1, int((counts > 1).sum())))
    return sparse.csr_array((np.ones(len(shared), np.float32), (shared // hashes.shape[1], columns)), size)


def run_graph(runs: sparse.csr_array) -> sparse.csr_array:
    """Returns a graph whose nodes are the windows and then the runs. Linking windows directly could take n^2 edges."""
    return sparse.block_array([[None, runs], [runs.T, None]], format="csr")


def overlap_groups(runs: sparse.csr_array) -> Int[np.ndarray, " window"]:
    """Numbers the groups of windows that chains of shared runs connect, and returns each window's group."""
    return sparse.csgraph.connected_components(run_graph(runs), directed=False)[1][: runs.shape[0]]
