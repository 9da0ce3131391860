"""Delta at Pythia-12B's shape, 36 layers of 40 heads: python -m benchmarks.cpu.localize"""

import numpy as np
import torch

from benchmarks import harness
from benchmarks.peers import baselines, peer
from benchmarks.workloads import sources
from memojax.shapes import POOLINGS
from memojax.study.delta.delta import delta
from memojax.study.probe.cnn import Cnn, variants
from memojax.study.probe.triangle import pack

LAYERS, HEADS, CLASSES, WINDOWS = 36, 40, 3, 16


def measure() -> harness.Result:
    attention, labels = sources.random_attention(WINDOWS, LAYERS, HEADS), np.arange(WINDOWS) % CLASSES
    # In float32, so that the check compares the formulas. The cost of float16 is in docs/results.md.
    cells = pack(pooled := np.stack([attention.max(2), attention.mean(2)], axis=1))
    cnns = [Cnn(variant, LAYERS, CLASSES, seed=0) for variant in variants()]
    nets = [
        (POOLINGS.index(cnn.variant.pooling), baselines.guide(baselines.network(cnn).eval().requires_grad_(False)))
        for cnn in cnns
    ]

    def baseline(layout: torch.memory_format) -> np.ndarray:
        maps = [baselines.tensor(pooled[:, index]).contiguous(memory_format=layout) for index in (0, 1)]
        return peer.delta(nets, maps, baselines.tensor(labels)).cpu().numpy() / np.bincount(labels)[:, None, None, None]

    best = harness.fastest((torch.contiguous_format, torch.channels_last), baseline)
    return harness.compare(
        f"Delta, {LAYERS} layers",
        lambda: delta(cnns, cells.__getitem__, np.arange(WINDOWS), labels),
        lambda: baseline(best),
        lambda ours, theirs: harness.require_close(ours, theirs, 0.01),
        note=f"{WINDOWS} windows; PyTorch with {str(best).removeprefix('torch.')}",
        repeats=9,
    )


if __name__ == "__main__":
    harness.main(measure)
