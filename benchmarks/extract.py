"""Memorized windows' attention onto disk, labels verified: python -m benchmarks.extract"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

import memojax
from benchmarks import baselines, harness, workloads
from memojax.shapes import PAPER
from memojax.study.extraction import extract
from memojax.study.probe.triangle import unpack
from memojax.study.store import Store, part_name, write_part


def require_same_attention(ours: np.ndarray, per_head: np.ndarray) -> None:
    """Float32 itself moves single weights of Pythia's last layers by 0.01 and more, so we bound the mean."""
    expected = np.stack([per_head.max(2), per_head.mean(2, dtype=np.float32)], axis=1)
    harness.require_mostly(np.abs(ours - expected).mean((1, 2, 3, 4)) < 1e-4, "windows' attention")


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), baselines.causal_model(model, "eager")
    count = 256 if lm.architecture.layers <= 12 else 64
    windows = workloads.natural_windows(lm.tokenizer, count)
    windows[:, PAPER.prefix :] = lm.greedy(windows[:, : PAPER.prefix])
    with tempfile.TemporaryDirectory() as work:
        file = Path(work, "attention.h5")
        baselines.extract(theirs, windows[:4], file, 4)
        batch = harness.fastest((4, 16, 32), lambda size: baselines.extract(theirs, windows[:32], file, size))

        def ours() -> Path:
            folder = Path(tempfile.mkdtemp(dir=work))
            for number, (rows, suffixes, cells) in enumerate(extract(lm, lm.policy, windows, np.ones(count, bool))):
                write_part(folder / part_name(number), pa.array(rows), windows[rows], suffixes, cells)
            return folder

        def check(folder: Path, memorized: np.ndarray) -> None:
            store = Store(folder, lm.architecture.layers)
            harness.require_mostly((store.greedy_suffixes == windows[:, PAPER.prefix :]).all(1) == memorized, "labels")
            with h5py.File(file) as stored:
                require_same_attention(unpack(store.read(np.arange(count))), stored["attention"][:])

        return harness.compare(
            f"Extraction, {model.rpartition('/')[2]}",
            ours,
            lambda: baselines.extract(theirs, windows, file, batch),
            check,
            flops=count * workloads.decoder_flops(lm.architecture, PAPER.length),
            note=f"{count} windows; PyTorch at batch {batch}",
        )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
