"""Scales the time of one unit of each kind of device work to the paper's study."""

from collections.abc import Mapping
from typing import NamedTuple

# Half of the paper's 54 taxonomies have three classes, and half have four.
CLASSES = (3,) * 27 + (4,) * 27
# Three with three classes are twins of others, and are not trained again.
TRAINED_CLASSES = sum(CLASSES) - 3 * 3
TRAIN, EVAL, EPOCHS, BATCH = 4000, 2000, 3, 16
# The distinct windows that the taxonomies choose in `benchmarks.cpu.selection`. Those of Non-Memo must be decoded.
WINDOWS, NOT_MEMORIZED = 61_757, TRAIN + EVAL
# We assume that as many memorized windows are close calls as `benchmarks.accuracy.precision` finds for Pythia-70m.
CLOSE_CALLS = 0.14

# What one model's study asks of each program: windows, or for the CNNs batches of one taxonomy.
UNITS = {
    "extraction": WINDOWS - NOT_MEMORIZED,
    "recheck": CLOSE_CALLS * (WINDOWS - NOT_MEMORIZED),
    "decoding": NOT_MEMORIZED,
    "training": TRAINED_CLASSES * EPOCHS * TRAIN / BATCH,
    "evaluation": TRAINED_CLASSES * EPOCHS * EVAL / BATCH,
    "Delta": min(CLASSES) * EVAL,
}


class Projection(NamedTuple):
    seconds: dict[str, float]  # by program, summed over the models
    missing: list[str]  # what the sum lacks

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:,.0f} s" for name, seconds in self.seconds.items())
        lacking = f", without {', '.join(self.missing)}" if self.missing else ""
        return f"{sum(self.seconds.values()) / 60:.1f} minutes ({parts}){lacking}"


def project(unit_seconds: Mapping[str, Mapping[str, float]]) -> Projection:
    """`unit_seconds` has the seconds of one unit, by model and then by program."""
    models = unit_seconds.items()
    seconds = {name: count * sum(own.get(name, 0) for _, own in models) for name, count in UNITS.items()}
    return Projection(seconds, [f"{model}'s {name}" for model, own in models for name in UNITS if name not in own])
