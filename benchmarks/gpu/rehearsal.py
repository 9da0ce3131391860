"""The stages of one model's study at the paper's sizes, on random windows: python -m benchmarks.gpu.rehearsal MODEL

The programs, the batching, the store and the checkpoints are those of `memojax run`. The weights are random.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.workloads import models, projection
from benchmarks.workloads.programs import random_model
from memojax import devices
from memojax.backends.jax.passes import Pass, Score, Shared
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.tuning import GPU
from memojax.backends.jax.windows import StudyModel
from memojax.memorization.policy import Policy
from memojax.model.architecture import Architecture
from memojax.runs.folder import RunFolder
from memojax.shapes import PAPER
from memojax.study import extraction
from memojax.study.delta.delta import delta
from memojax.study.probe import grid, linear, steps
from memojax.study.probe.capacity import capacity
from memojax.study.probe.checkpoints import save_checkpoint
from memojax.study.probe.tuning import GPU as CNN_GPU
from memojax.study.store import Store, part_name, write_part

WAVE = len(projection.CLASSES) // 2


class Sizes(NamedTuple):
    taxonomies: int  # with each number of classes
    windows: int
    train: int = projection.TRAIN
    eval: int = projection.EVAL
    epochs: int = projection.EPOCHS

    @classmethod
    def of(cls, taxonomies: int) -> "Sizes":
        """The windows shrink with the taxonomies."""
        return cls(taxonomies, projection.WINDOWS * taxonomies // WAVE)


def assumed_margins(tokens: np.ndarray) -> np.ndarray:
    """Every random window counts as memorized, and the projected share as close calls, alike in each pass."""
    close = tokens[:, :1] % 100 < 100 * projection.CLOSE_CALLS
    return np.where(close, np.float32(0.1), np.full(PAPER.suffix, 5, np.float32))


def extract(folder: RunFolder, lm: StudyModel, sizes: Sizes) -> None:
    windows = np.random.default_rng(0).integers(
        lm.architecture.vocab, size=(sizes.windows, PAPER.length), dtype=np.int32
    )
    memorized = np.arange(sizes.windows) >= sizes.windows * projection.NOT_MEMORIZED / projection.WINDOWS
    for number, (rows, suffixes, cells) in enumerate(extraction.extract(lm, Policy(), windows, memorized)):
        part = {"ids": pa.array(rows), "windows": windows[rows], "greedy_suffixes": suffixes, "cells": cells}
        folder.write(folder.root / "attention" / part_name(number), functools.partial(write_part, **part))


def train(folder: RunFolder, layers: int, memory: int, sizes: Sizes) -> None:
    store, rng = Store(folder.root / "attention", layers), np.random.default_rng(0)

    def task(number: int, classes: int) -> grid.Task:
        rows, evaluation = (rng.integers(len(store), size=classes * size) for size in (sizes.train, sizes.eval))
        return grid.Task(f"{classes}-{number}", classes, rows, rows % classes, evaluation)

    def save(done: grid.Task, trained: grid.Trained) -> None:
        epoch, place = len(trained.log_probabilities), folder.root / "checkpoints" / done.name
        writer = functools.partial(save_checkpoint, trained=trained, finished=epoch == sizes.epochs)
        folder.write(place / f"epoch-{epoch}", writer, together=True)
        for earlier in range(1, epoch):
            folder.remove(place / f"epoch-{earlier}")

    def restore(task: grid.Task) -> grid.Trained:
        raise AssertionError(f"{task.name} has no epochs done.")

    tasks = [task(number, classes) for classes in set(projection.CLASSES) for number in range(sizes.taxonomies)]
    room = capacity(layers, PAPER, CNN_GPU, 1, memory)
    settings = grid.Settings(layers, sizes.epochs, 0, "both", CNN_GPU.kernels(), *room, saves_in_background=True)
    grid.train_grid(tasks, store.read, settings, restore, save)


class _AssumingRunner(Runner):
    """Random weights have memorized nothing, so the margins that the device has computed are replaced."""

    def run(self, pass_: Pass, rows: tuple, shared: Shared = Shared()) -> Any:
        found = super().run(pass_, rows, shared)
        if isinstance(pass_, Score):
            found.scores.margins[:, : PAPER.suffix] = assumed_margins(rows[0])
        return found


def rehearse(architecture: Architecture, sizes: Sizes, root: Path) -> dict[str, float]:
    """Returns each stage's seconds on this machine's devices, with all compiling."""
    folder, layers, classes = RunFolder(root), architecture.layers, min(projection.CLASSES)

    def extract_all() -> None:
        lm = random_model(architecture, GPU.precision)
        runner = _AssumingRunner(lm.decoder, lm.runner.mesh, devices.memory())
        extract(folder, StudyModel(lm.source, runner, lm.precision, PAPER, ()), sizes)

    def localize() -> None:
        store, rows = Store(root / "attention", layers), np.arange(classes * sizes.eval)
        delta(steps.initial_state("both", layers, classes, 0).cnns, store.read, rows % len(store), rows % classes)

    def probe() -> None:
        features = linear.attention_features(Store(root / "attention", layers))
        for count in [*set(projection.CLASSES)] * sizes.taxonomies:
            rows = np.arange(count * (sizes.train + sizes.eval))
            linear.predict(features[rows % len(features)], rows[: count * sizes.train] % count)

    def seconds(work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    with folder.locked():
        return {
            "extraction": seconds(extract_all),
            "training": seconds(lambda: train(folder, layers, devices.memory(), sizes)),
            "linear probe": seconds(probe),
            "Delta": seconds(localize),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models.STUDY)
    model = parser.parse_args().model
    devices.start()
    with tempfile.TemporaryDirectory() as work:
        found = rehearse(models.architecture(models.CONFIGS[model]), Sizes.of(WAVE), Path(work, "run"))
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in found.items())
    print(f"{model} on {devices.describe()}: {sum(found.values()):.0f} s ({stages})")


if __name__ == "__main__":
    main()
