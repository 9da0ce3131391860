"""Labelling a table of which 3% is memorized, beside `generate`: python -m benchmarks.label"""

import numpy as np

import memojax
from benchmarks import baselines, harness, workloads
from memojax.memorization.greedy import FIRST_TRY, RIVALS
from memojax.shapes import PAPER


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), baselines.causal_model(model)
    count, batches = (512, (64, 128, 256)) if lm.architecture.layers <= 12 else (128, (64, 128))
    windows = workloads.partly_memorized(lm, count)
    baselines.generate(theirs, windows[:2], 2)
    batch = harness.fastest(batches, lambda size: baselines.generate(theirs, windows[: batches[-1]], size))

    def baseline() -> np.ndarray:
        return (baselines.generate(theirs, windows, batch) == windows[:, PAPER.prefix :]).all(1)

    def check(ours: np.ndarray, expected: np.ndarray) -> None:
        harness.require_mostly(ours[expected], "memorized windows")
        harness.require_mostly(ours == expected, "labels")

    few = windows[: count // 4]
    lm.losses(few[:1])
    losses = 4 * harness.seconds(lambda: lm.losses(few))
    first_try = workloads.decoder_flops(lm.architecture, PAPER.prefix + FIRST_TRY - 1, FIRST_TRY, RIVALS)
    return harness.compare(
        f"Labelling, {model.rpartition('/')[2]}",
        lambda: lm.memorized(windows),
        baseline,
        check,
        flops=count * (first_try + 0.03 * workloads.decoder_flops(lm.architecture, PAPER.length - 1)),
        note=f"{count} windows; generate at batch {batch}; their losses take {losses:.1f} s, timed on a quarter",
    )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
