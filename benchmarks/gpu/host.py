"""Shows whether the host keeps up with a card whose work is replaced by waits.

python -m benchmarks.gpu.host PROJECTION
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.gpu import rehearsal
from benchmarks.gpu.rehearsal import WAVE, Sizes
from benchmarks.gpu.waiting import Device, WaitingRunner, waiting_grid
from benchmarks.gpu_check.cards import CARDS, Card
from benchmarks.workloads import models
from memojax.backends.jax.tuning import GPU
from memojax.backends.jax.windows import StudyModel
from memojax.model.architecture import Architecture
from memojax.model.source import Source
from memojax.runs.folder import RunFolder
from memojax.shapes import PAPER

LIMIT = 0.2  # The host may add this share to the waits.


def measure(
    architecture: Architecture, card: Card, sizes: Sizes, unit_seconds: Mapping[str, float], root: Path
) -> dict[str, tuple[float, ...]]:
    """Returns each stage's seconds: those that the card was busy, those that it took, and those of the host's cores."""

    def stage(work: Callable[[Device], None]) -> tuple[float, ...]:
        device, start, used = Device(unit_seconds), time.perf_counter(), time.process_time()
        work(device)
        return device.waited, time.perf_counter() - start, time.process_time() - used

    def extract(device: Device) -> None:
        source = Source("a waiting model", Path(os.devnull))
        rehearsal.extract(
            folder, StudyModel(source, WaitingRunner(architecture, device), GPU.precision, PAPER, ()), sizes
        )

    def train(device: Device) -> None:
        with waiting_grid(device):
            rehearsal.train(folder, architecture.layers, card.memory, sizes)

    with (folder := RunFolder(root)).locked():
        return {"extraction": stage(extract), "training": stage(train)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projection", type=Path, help="`make gpu-check` writes it as .venv/cuda/projection.json.")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--model", choices=models.STUDY, default=models.STUDY[0])
    parser.add_argument(
        "--taxonomies",
        type=int,
        choices=range(1, WAVE + 1),
        default=WAVE,
        metavar=f"1..{WAVE}",
        help="Taxonomies in each of the two waves. The store shrinks with them, from the paper's 16 to 19 GB.",
    )
    given = parser.parse_args()
    sizes = Sizes.of(given.taxonomies)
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
