"""Delta at Pythia-12B's shape, 36 layers of 40 heads: python -m benchmarks.localize"""

import numpy as np

from benchmarks import baselines, harness, workloads
from memojax.study.delta.delta import delta
from memojax.study.probe.cnn import Cnn, variants
from memojax.study.probe.triangle import pack

LAYERS, HEADS, CLASSES, WINDOWS = 36, 40, 3, 16


def measure() -> harness.Result:
    attention, labels = workloads.random_attention(WINDOWS, LAYERS, HEADS), np.arange(WINDOWS) % CLASSES
    # In float32, so that the check compares the formulas. The cost of float16 is in docs/results.md.
    cells = pack(np.stack([attention.max(2), attention.mean(2)], axis=1))
    cnns = [Cnn(variant, LAYERS, CLASSES, seed=0) for variant in variants()]
    nets = [(cnn.variant.pooling, baselines.guide(baselines.network(cnn).eval().requires_grad_(False))) for cnn in cnns]
    heads, targets = baselines.tensor(attention), baselines.tensor(labels)

    def baseline(batch: int, count: int = WINDOWS) -> np.ndarray:
        parts = zip(heads[:count].split(batch), targets[:count].split(batch), strict=True)
        total = np.sum([baselines.per_head_delta(nets, *part).cpu().numpy() for part in parts], axis=0)
        return total / np.bincount(labels)[:, None, None, None]

    baseline(1, 1)
    batch = harness.fastest((1, 4), lambda size: baseline(size, 4))
    return harness.compare(
        f"Delta, {LAYERS} layers of {HEADS} heads",
        lambda: delta(cnns, cells.__getitem__, np.arange(WINDOWS), labels),
        lambda: baseline(batch),
        lambda ours, theirs: harness.require_close(ours, theirs, 0.01),
        flops=WINDOWS * workloads.cnn_flops(LAYERS, first=2, rest=1 + CLASSES),
        note=f"{WINDOWS} windows; PyTorch at batch {batch}",
        repeats=9,
    )


if __name__ == "__main__":
    harness.main(measure)
