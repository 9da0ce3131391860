"""How to split a model and its batches so that they fit a device."""

from typing import NamedTuple

from memojax.errors import UserError
from memojax.lm.architecture import Architecture
from memojax.lm.weights import weight_bytes
from memojax.shapes import SUFFIX, WINDOW


class Sizing(NamedTuple):
    model_shards: int
    batch: int  # windows in one pass, on each group of devices that shares a model
    weight_bytes: int
    working_bytes: int


def window_bytes(architecture: Architecture, model_shards: int) -> int:
    """An estimate from above of what one window takes on a device, in the largest of the passes."""
    a = architecture
    cache = 2 * a.layers * WINDOW * a.groups * a.head_size
    attention = a.layers * a.heads * WINDOW**2
    block = WINDOW * (8 * a.width + (2 + a.gated) * a.hidden)
    pooled = 3 * a.layers * WINDOW**2
    return 4 * ((2 * cache + attention) // model_shards + block + pooled + SUFFIX * a.vocab)


def size_model(
    architecture: Architecture,
    precision: str,
    devices: int,
    memory: int,
    largest_batch: int,
    model_shards: int | None = None,
) -> Sizing:
    """The fewest shards that leave room for a useful batch, and the largest batch that fits beside the weights."""
    possible = [
        n for n in range(1, devices + 1) if not (devices % n or architecture.groups % n or architecture.hidden % n)
    ]
    if model_shards is not None and model_shards not in possible:
        raise UserError(
            f"model_shards={model_shards} must divide the {devices} devices and the model's "
            f"{architecture.groups} key and value heads"
        )
    for shards in [model_shards] if model_shards else possible:
        weights, window = weight_bytes(architecture, precision, shards), window_bytes(architecture, shards)
        room = int(0.9 * memory - weights) // window
        if room >= (1 if model_shards or shards == possible[-1] else min(16, largest_batch)):
            batch = largest_batch if largest_batch <= room else 1 << room.bit_length() - 1
            return Sizing(shards, batch, weights, batch * window)
    raise UserError(
        f"too little memory: split over {shards} device(s), the model's weights take {weights / 1e9:.1f} GB on each, "
        f"and a device has {memory / 1e9:.1f} GB"
    )
