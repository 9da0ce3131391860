"""The CRP at every point of the grid that fits search."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from memojax import progress
from memojax.heads.cmr.recall import RUNS, STARTS, crp_by_start

BETA_ENC, BETA_REC, GAMMA_FT = GRID = np.arange(1, 21) / 20, np.arange(21) / 20, np.arange(11) / 10
GRID_POINTS = np.array([*itertools.product(*GRID)])


class Table(NamedTuple):
    """The CRP at each point of the grid, as the mean and its standard error over the 20 cues."""

    mean: Float[np.ndarray, "20 21 11 lag"]
    sem: Float[np.ndarray, "20 21 11 lag"]

    def save(self, file: IO[bytes]) -> None:
        np.savez_compressed(file, **self._asdict(), beta_enc=BETA_ENC, beta_rec=BETA_REC, gamma_ft=GAMMA_FT)


def compute_table(seed: int = 0) -> Table:
    """Simulates recall at each point of the grid, on all cores."""
    curves = []
    with progress.bar("Simulating", len(GRID_POINTS), "CRP") as bar:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for curve in pool.map(functools.partial(crp_by_start, runs=RUNS, seed=seed), *GRID_POINTS.T):
                curves.append(curve)
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)
    by_start = np.reshape(curves, (*map(len, GRID), STARTS, -1))
    return Table(by_start.mean(3).astype(np.float32), scipy.stats.sem(by_start, 3).astype(np.float32))


@functools.cache
def shipped_table() -> Table:
    """Reads the table that `compute_table` gives with seed 0."""
    with np.load(Path(__file__).with_name("crp_table.npz")) as stored:
        return Table(stored["mean"], stored["sem"])
