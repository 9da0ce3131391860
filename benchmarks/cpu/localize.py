"""Delta at Pythia-12B's shape, 36 layers of 40 heads: python -m benchmarks.cpu.localize"""

import numpy as np
import torch
from absl import flags

from benchmarks import harness
from benchmarks.cpu.train_step import LAYERS
from benchmarks.peers import baselines, guided
from benchmarks.workloads import sources
from memojax.shapes import POOLINGS
from memojax.study.delta.delta import delta
from memojax.study.probe.cnn import Cnn, variants
from memojax.study.probe.steps import BATCH
from memojax.study.probe.triangle import pack

WINDOWS = flags.DEFINE_integer("windows", 16, "The windows, which PyTorch takes 16 at a time.", lower_bound=3)
HEADS = 40
CLASSES = 3


def measure() -> harness.Result:
    rows = np.arange(WINDOWS.value)
    labels = rows % CLASSES
    attention = sources.random_attention(len(rows), LAYERS.value, HEADS)
    # In float32, so that the check compares the formulas. The cost of float16 is in docs/results.md.
    pooled = np.stack([attention.max(2), attention.mean(2)], axis=1)
    cells = np.ascontiguousarray(pack(pooled))  # as the store gives them
    cnns = [Cnn(variant, LAYERS.value, CLASSES, seed=0) for variant in variants()]
    nets = [(POOLINGS.index(cnn.variant.pooling), baselines.network(cnn)) for cnn in cnns]

    def baseline(layout: torch.memory_format) -> np.ndarray:
        total = torch.zeros(CLASSES, *pooled.shape[2:], device=baselines.DEVICE)
        for start in rows[::BATCH]:
            batch = torch.from_numpy(pooled[start : start + BATCH]).to(baselines.DEVICE)
            maps = [one.contiguous(memory_format=layout) for one in batch.unbind(1)]
            total += guided.delta(nets, maps, baselines.tensor(labels[start : start + BATCH]))
        return total.cpu().numpy() / np.bincount(labels)[:, None, None, None]

    best = harness.fastest((torch.contiguous_format, torch.channels_last), baseline)
    return harness.compare(
        f"Delta, {LAYERS.value} layers",
        lambda: delta(cnns, cells.__getitem__, rows, labels),
        lambda: baseline(best),
        lambda ours, theirs: harness.require_close(ours, theirs, 0.01),
        note=f"{len(rows)} windows; PyTorch with {str(best).removeprefix('torch.')}",
        repeats=9,
    )


if __name__ == "__main__":
    harness.main(measure)
