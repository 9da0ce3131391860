"""An audit's test of its windows, near misses included: python -m benchmarks.cpu.audit"""

import numpy as np

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.workloads import sources
from memojax.lm import Sampling
from memojax.memorization.greedy import matches, near_miss_floor
from memojax.shapes import PAPER


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model)
    windows, near = sources.partly_memorized(lm, 1024), near_miss_floor(PAPER.suffix)
    kind = harness.fastest(theirs, lambda one: peer.matches(theirs[one], windows[:128], 128, near))
    lengths = np.full(len(windows), PAPER.suffix)
    prefixes, suffixes = map(list, np.hsplit(windows, [PAPER.prefix]))
    return harness.compare(
        f"Near misses, {model.rpartition('/')[2]}",
        lambda: matches(lm.compare_greedily(prefixes, suffixes, lengths - near, Sampling()), lengths),
        lambda: peer.matches(theirs[kind], windows, 512, near),
        lambda ours, expected: harness.require_mostly(ours == expected, "counts of right tokens"),
        note=f"1,024 windows; PyTorch with {kind}",
    )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
