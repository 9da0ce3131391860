"""Times the linear probe's parts at the paper's size, on random attention: python -m benchmarks.cpu.probe"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from memojax.shapes import PAPER, POOLINGS
from memojax.study.probe import linear
from memojax.study.store import Store, part_name, write_part

LAYERS = 36
STORED = 512
TRAIN, EVAL = 4000, 2000


def report(name: str, work: Callable[[], object]) -> None:
    """Prints the CPU time of the second call, summed over all threads."""
    work()
    start = time.process_time()
    work()
    print(f"{name:44}{time.process_time() - start:7.3f} core-seconds")


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        cells = rng.random((STORED, len(POOLINGS), LAYERS, PAPER.cells), np.float32).astype(np.float16)
        windows = np.zeros((STORED, PAPER.length), np.int32)
        write_part(Path(folder, part_name(0)), pa.array(range(STORED)), windows, windows[:, PAPER.prefix :], cells)
        store = Store(Path(folder), LAYERS)
        report(f"Reading {STORED} windows", lambda: [store.read(rows) for rows in np.arange(STORED).reshape(8, -1)])
        report("Reading them and computing their features", lambda: linear.attention_features(store))
        shape = linear.attention_features(store).shape[1:]
    features = rng.random((4 * (TRAIN + EVAL), *shape), np.float32)
    labels = np.arange(4 * TRAIN) % 4
    report("One taxonomy of four classes", lambda: linear.predict(features, labels))
    report("Its held-out logits, for the gain", lambda: linear.held_out_logits(features, labels))


if __name__ == "__main__":
    main()
