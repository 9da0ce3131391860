"""Memorized windows' attention onto disk, labels verified: python -m benchmarks.cpu.extract"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.workloads import sources
from memojax.shapes import PAPER
from memojax.study.extraction import extract
from memojax.study.probe.triangle import unpack
from memojax.study.store import Store, part_name, write_part


def require_same_attention(ours: np.ndarray, pooled: np.ndarray) -> None:
    """Float32 itself moves single weights of Pythia's last layers by 0.01 and more, so we bound the mean."""
    harness.require_mostly(np.abs(ours - pooled).mean((1, 2, 3, 4), np.float32) < 1e-4, "windows' attention")


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model, "eager")
    count = 256 if lm.architecture.layers <= 12 else 64
    windows = sources.partly_memorized(lm, count + 16, share=1)
    # A few near ties fail the check. memojax would decode those anew, which is work that the baseline does not do.
    suffixes = lm.continued(windows, np.ones(len(windows), bool)).suffixes
    windows = windows[(suffixes == windows[:, PAPER.prefix :]).all(1)][:count]
    with tempfile.TemporaryDirectory() as work:
        file, settings = Path(work, "attention.npy"), itertools.product(theirs, (8, 16))
        kind, batch = harness.fastest(settings, lambda one: peer.extract(theirs[one[0]], windows[:16], one[1], file))

        def ours() -> Path:
            folder = Path(tempfile.mkdtemp(dir=work))
            for number, (rows, suffixes, cells) in enumerate(extract(lm, lm.policy, windows, np.ones(count, bool))):
                write_part(folder / part_name(number), pa.array(rows), windows[rows], suffixes, cells)
            return folder

        def check(folder: Path, memorized: np.ndarray) -> None:
            store = Store(folder, lm.architecture.layers)
            harness.require_mostly((store.greedy_suffixes == windows[:, PAPER.prefix :]).all(1) == memorized, "labels")
            require_same_attention(unpack(store.read(np.arange(count))), np.load(file))

        return harness.compare(
            f"Extraction, {model.rpartition('/')[2]}",
            ours,
            lambda: peer.extract(theirs[kind], windows, batch, file),
            check,
            note=f"{count} windows; PyTorch with {kind} at batch {batch}",
        )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
