"""Shows whether the host keeps up with a card whose work is replaced by waits: python -m benchmarks.host PROJECTION"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks import models, projection
from benchmarks.cards import CARDS, Card
from benchmarks.waiting import Device, WaitingRunner, waiting_grid
from memojax.kernels.tuning import GPU
from memojax.memorization.policy import Policy
from memojax.model.architecture import Architecture
from memojax.model.model import LanguageModel
from memojax.model.source import Source
from memojax.runs.folder import RunFolder
from memojax.shapes import PAPER
from memojax.study.extraction import extract
from memojax.study.probe import grid
from memojax.study.probe.capacity import capacity
from memojax.study.probe.checkpoints import save_checkpoint
from memojax.study.store import Store, part_name, write_part

LIMIT = 0.2  # The host may add this share to the waits.
_WAVE = len(projection.CLASSES) // 2


class Sizes(NamedTuple):
    taxonomies: int  # with each number of classes
    windows: int
    train: int = projection.TRAIN
    eval: int = projection.EVAL
    epochs: int = projection.EPOCHS


def _extract(folder: RunFolder, architecture: Architecture, sizes: Sizes, device: Device) -> None:
    lm = LanguageModel(Source("a waiting model", Path(os.devnull)), WaitingRunner(architecture, device), GPU.precision)
    windows = np.random.default_rng(0).integers(architecture.vocab, size=(sizes.windows, PAPER.length), dtype=np.int32)
    memorized = np.arange(sizes.windows) >= sizes.windows * projection.NOT_MEMORIZED / projection.WINDOWS
    for number, (rows, suffixes, cells) in enumerate(extract(lm, Policy(), windows, memorized)):
        part = {"ids": pa.array(rows), "windows": windows[rows], "greedy_suffixes": suffixes, "cells": cells}
        folder.write(folder.root / "attention" / part_name(number), functools.partial(write_part, **part))


def _train(folder: RunFolder, layers: int, card: Card, sizes: Sizes, device: Device) -> None:
    store, rng = Store(folder.root / "attention", layers), np.random.default_rng(0)

    def task(number: int, classes: int) -> grid.Task:
        train, evaluation = (rng.integers(len(store), size=classes * size) for size in (sizes.train, sizes.eval))
        return grid.Task(f"{classes}-{number}", classes, train, train % classes, evaluation)

    def save(done: grid.Task, trained: grid.Trained) -> None:
        epoch, place = len(trained.log_probabilities), folder.root / "checkpoints" / done.name
        writer = functools.partial(save_checkpoint, trained=trained, finished=epoch == sizes.epochs)
        folder.write(place / f"epoch-{epoch}", writer, together=True)
        folder.remove(place / f"epoch-{epoch - 1}")

    def restore(task: grid.Task) -> grid.Trained:
        raise AssertionError(f"{task.name} has no epochs done.")

    tasks = [task(number, classes) for classes in set(projection.CLASSES) for number in range(sizes.taxonomies)]
    room = capacity(layers, PAPER, GPU, 1, card.memory)
    settings = grid.Settings(layers, sizes.epochs, 0, "both", GPU.kernels(), *room, GPU.saves_in_background)
    with waiting_grid(device):
        grid.train_grid(tasks, store.read, settings, restore, save)


def measure(
    architecture: Architecture, card: Card, sizes: Sizes, unit_seconds: Mapping[str, float], root: Path
) -> dict[str, tuple[float, ...]]:
    """Returns each stage's seconds: those that the card was busy, those that it took, and those of the host's cores."""

    def stage(work: Callable[[Device], None]) -> tuple[float, ...]:
        device, start, used = Device(unit_seconds), time.perf_counter(), time.process_time()
        work(device)
        return device.waited, time.perf_counter() - start, time.process_time() - used

    folder = RunFolder(root)
    with folder.locked():
        return {
            "extraction": stage(functools.partial(_extract, folder, architecture, sizes)),
            "training": stage(functools.partial(_train, folder, architecture.layers, card, sizes)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projection", type=Path, help="`make gpu-check` writes it as .venv/cuda/projection.json.")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--model", choices=models.STUDY, default=models.STUDY[0])
    parser.add_argument(
        "--taxonomies",
        type=int,
        choices=range(1, _WAVE + 1),
        default=_WAVE,
        metavar=f"1..{_WAVE}",
        help="Taxonomies in each of the two waves. The store shrinks with them, from the paper's 16 to 19 GB.",
    )
    given = parser.parse_args()
    sizes = Sizes(given.taxonomies, projection.WINDOWS * given.taxonomies // _WAVE)
    architecture = models.architecture(models.CONFIGS[given.model])
    unit_seconds = json.loads(given.projection.read_text())[given.card][given.model]
    with tempfile.TemporaryDirectory() as work:
        found = measure(architecture, CARDS[given.card], sizes, unit_seconds, Path(work, "run"))
    print(f"{given.model} on one {given.card}: {2 * sizes.taxonomies} taxonomies and {sizes.windows:,} windows")
    waited, took, _ = found["in all"] = tuple(np.sum(list(found.values()), axis=0))
    for name, (waits, seconds, used) in found.items():
        more = seconds / waits - 1
        print(
            f"{name:12}{waits:7.1f} s of waits took {seconds:.1f} s, or {more:.0%} more, and {used:.1f} s of CPU time"
        )
    if took > (1 + LIMIT) * waited:
        sys.exit(f"The host adds more than {LIMIT:.0%}.")


if __name__ == "__main__":
    main()
