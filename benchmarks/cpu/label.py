"""Labelling windows of which few or most are memorized: python -m benchmarks.cpu.label"""

import functools
import itertools

import numpy as np

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.workloads import sources
from memojax.shapes import PAPER


def measure(model: str) -> list[harness.Result]:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model)
    small = lm.architecture.layers <= 12

    def check(ours: np.ndarray, expected: np.ndarray) -> None:
        harness.require_mostly(ours[expected], "memorized windows")
        harness.require_mostly(ours == expected, "labels")

    def label(setting: tuple[str, int, int], windows: np.ndarray) -> np.ndarray:
        return peer.label(theirs[setting[0]], windows, *setting[1:])

    results = []
    for share, count, firsts in ((0.03, 1024 if small else 256, (2, 4)), (0.97, 256 if small else 64, (PAPER.suffix,))):
        windows = sources.partly_memorized(lm, count, share)
        settings = itertools.product(theirs, (1024, 4096) if small else (2048,), firsts)
        best = harness.fastest(
            settings, functools.partial(label, windows=windows[: min(count // 4, 128 if small else 32)])
        )
        name = f"Labelling, {share:.0%} memorized, {model.rpartition('/')[2]}"
        note = "{} windows; PyTorch with {}, {} tokens a batch, and {} suffix tokens first".format(count, *best)
        sides = functools.partial(lm.memorized, windows), functools.partial(label, best, windows)
        results.append(harness.compare(name, *sides, check, note))
    return results


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
