"""An audit's test of its windows, near misses included, beside `generate`: python -m benchmarks.audit"""

import numpy as np

import memojax
from benchmarks import baselines, harness, workloads
from memojax.memorization.greedy import matches, near_miss_floor
from memojax.shapes import PAPER


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), baselines.causal_model(model)
    windows, near = workloads.partly_memorized(lm, 1024), near_miss_floor(PAPER.suffix)
    batch = harness.fastest((64, 128), lambda size: baselines.generate(theirs, windows[:128], size))

    def baseline() -> np.ndarray:
        right = (baselines.generate(theirs, windows[:256], batch) == windows[:256, PAPER.prefix :]).sum(1)
        return np.where(right >= near, right, -1)

    lm.memorized(windows[:64])
    return harness.compare(
        f"Audit, {model.rpartition('/')[2]}",
        lambda: matches(lm, windows[:, : PAPER.prefix], windows[:, PAPER.prefix :], near, lm.policy.barred),
        baseline,
        lambda ours, expected: harness.require_mostly(ours[:256] == expected, "counts of right tokens"),
        flops=1024 * workloads.decoder_flops(lm.architecture, PAPER.prefix + 6, 7),
        note=f"1,024 windows, which labelling takes {harness.seconds(lambda: lm.memorized(windows)):.1f} s for; "
        f"generate at batch {batch}, timed on a quarter",
        units=(1, 1 / 4),
    )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
