"""How much of the grid a device trains at once, worked out without compiling anything."""

from typing import NamedTuple

from memojax.errors import UserError
from memojax.shapes import PAPER, Shape
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.steps import BATCH
from memojax.study.probe.tuning import CnnTuning
from memojax.study.store import window_bytes


class Capacity(NamedTuple):
    per_device: int  # the most taxonomies that a device trains at once
    data_bytes: int  # the most attention that a device holds
    lanes: int  # waves that train side by side


def taxonomy_bytes(layers: int, shape: Shape, tuning: CnnTuning) -> int:
    """Estimates from above what training one taxonomy takes on a device, without its data."""
    fixed, by_layer = tuning.taxonomy_megabytes
    return int(1e6 * (fixed + by_layer * layers) * max(shape.cells, PAPER.cells) / PAPER.cells)


def capacity(
    layers: int, shape: Shape, tuning: CnnTuning, devices: int, memory: int, data_megabytes: int | None = None
) -> Capacity:
    """Works out how much training fits a device with `memory` bytes, and refuses if not even one taxonomy does."""
    one_taxonomy = taxonomy_bytes(layers, shape, tuning)
    if 2 * one_taxonomy > memory:
        raise UserError(f"too little memory: training needs {2 * one_taxonomy / 1e9:.1f} GB on a device")
    fitting = int(0.4 * memory) // (one_taxonomy + 2 * CALL_STEPS * BATCH * window_bytes(layers, shape))
    return Capacity(
        per_device=max(1, fitting) if tuning.kernels().batched else 1,
        data_bytes=int(1e6 * data_megabytes if data_megabytes else memory * tuning.data_share),
        # Several devices must all take their turns alike, so they get one lane.
        lanes=tuning.lanes if devices == 1 and 2 * tuning.lanes * one_taxonomy <= memory else 1,
    )
