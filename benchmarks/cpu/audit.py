"""An audit's test of its windows, near misses included: python -m benchmarks.cpu.audit"""

import numpy as np

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.workloads import sources
from memojax.backends.jax.decoding import BOUNDED
from memojax.backends.jax.sequences import candidate_ids
from memojax.lm import Comparison, Sampling
from memojax.memorization.greedy import matches, near_miss_floor
from memojax.shapes import PAPER


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model)
    windows, near = sources.partly_memorized(lm, 1024), near_miss_floor(PAPER.suffix)
    table = theirs["default products"].get_output_embeddings().weight.detach()
    bounding = table, candidate_ids(windows, lm.architecture.vocab), BOUNDED
    kind = harness.fastest(theirs, lambda one: peer.matches(theirs[one], windows[:32], 32, near, *bounding))
    batch = harness.fastest((64, 128, 256), lambda one: peer.matches(theirs[kind], windows[:256], one, near, *bounding))
    lengths = np.full(len(windows), PAPER.suffix)
    prefixes, suffixes = map(list, np.hsplit(windows, [PAPER.prefix]))

    def check(ours: Comparison, expected: np.ndarray) -> None:
        harness.require_mostly(matches(ours, lengths) == expected[:, 0], "counts of right tokens")
        harness.require_mostly(np.isclose(ours.log_probability_bounds, expected[:, 1], atol=0.05), "bounds")

    return harness.compare(
        f"Near misses, {model.rpartition('/')[2]}",
        lambda: lm.compare_greedily(prefixes, suffixes, lengths - near, Sampling()),
        lambda: peer.matches(theirs[kind], windows, batch, near, *bounding),
        check,
        note=f"1,024 windows; PyTorch with {kind}, in batches of {batch}",
    )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
