"""The CRP at every point of the grid that fits search."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from memojax import progress
from memojax.heads.cmr.recall import RUNS, STARTS, crp_by_start

BETA_ENC, BETA_REC, GAMMA_FT = GRID = np.arange(1, 21) / 20, np.arange(21) / 20, np.arange(11) / 10


class Table(NamedTuple):
    """The mean and its standard error over the 20 cues."""

    mean: Float[np.ndarray, "20 21 11 lag"]
    sem: Float[np.ndarray, "20 21 11 lag"]

    def save(self, file: IO[bytes]) -> None:
        np.savez_compressed(file, mean=self.mean, sem=self.sem, beta_enc=BETA_ENC, beta_rec=BETA_REC, gamma_ft=GAMMA_FT)


def compute_table(runs: int = RUNS, seed: int = 0) -> Table:
    points, curves = list(itertools.product(*GRID)), []
    with progress.bar("Simulating", len(points), "CRP") as bar:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for curve in pool.map(functools.partial(crp_by_start, runs=runs, seed=seed), *np.transpose(points)):
                curves.append(curve)
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)
    by_start = np.reshape(curves, (*map(len, GRID), STARTS, -1))
    return Table(by_start.mean(3).astype(np.float32), (by_start.std(3, ddof=1) / np.sqrt(STARTS)).astype(np.float32))


@functools.cache
def shipped_table() -> Table:
    """Reads the table that `compute_table` gives with its defaults."""
    with (resources.files(__package__) / "crp_table.npz").open("rb") as file, np.load(file) as stored:
        return Table(stored["mean"], stored["sem"])
