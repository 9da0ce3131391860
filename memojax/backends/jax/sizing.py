"""How to split a model and its batches so that they fit a device, worked out without compiling anything.

A run takes its batches from the compiler's own figure (see `Runner`). The estimates here choose the number of shards,
which must be known before the weights are loaded, and they are what `memojax plan` prints.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from memojax.backends.jax.passes import Generate, Pass, Score
from memojax.backends.jax.tuning import Tuning
from memojax.backends.jax.weights import describe
from memojax.devices import MODEL
from memojax.errors import UserError
from memojax.kernels import matmul
from memojax.model.architecture import Architecture
from memojax.model.attention import queries_at_once
from memojax.shapes import PAPER, Shape

_USEFUL_BATCH = 16
RECHECK_DIVISOR = 4  # Few rows are close calls, so the exact pass over them has smaller batches.


class Sizing(NamedTuple):
    model_shards: int
    batch: int  # rows in the pass that needs most memory, on each group of devices that shares a model
    weight_bytes: int
    working_bytes: int


class Footprint(NamedTuple):
    """What decides how much of a model one device holds."""

    architecture: Architecture
    matrix_type: str
    model_shards: int
    tuning: Tuning

    def weight_bytes(self) -> int:
        return sum(
            math.prod(weight.shape)
            * (jnp.dtype(self.matrix_type).itemsize if weight.matrix else 4)
            // (self.model_shards if MODEL in weight.spec else 1)
            for weight in describe(self.architecture)
        )

    def working_bytes(self, pass_: Score | Generate, batch: int) -> int:
        """Estimates from above what the pass takes beside the weights: its scratch space and its results."""
        a = self.architecture
        shards = self.model_shards
        size = jnp.dtype(self.matrix_type).itemsize
        if isinstance(pass_, Generate):
            generating, slots, judged = True, pass_.length + pass_.room, batch
        else:
            generating, slots, judged = False, pass_.length, batch * pass_.scored
        exact_pieces = matmul.pieces(jnp.dtype(self.matrix_type))
        pieces = exact_pieces if pass_.exact else 1
        fused = (a.heads + 2 * a.num_kv_heads) * a.head_size

        # These terms follow the buffers that XLA holds at once on a GPU, and `make gpu-check` compares them with it.
        # A matrix is copied out of its stack while it is used, and a decoding step may overlap two such copies.
        copies = (1 + generating) * size * a.hidden_size * max(a.intermediate_size, fused) // shards
        mlp = (4 * (1 + a.gated) + size) * a.intermediate_size * pieces
        attention = fused * (2 + 4 * pieces) + 8 * a.heads * queries_at_once(pass_.length)
        block = copies + batch * pass_.length * (6 * a.hidden_size * pieces + max(mlp, attention) // shards)
        band = self.tuning.unembedding.band_size(a.vocab, judged)
        logits = band * (4 * exact_pieces * judged + max(4 * judged, size * a.hidden_size * (band < a.vocab)))
        logits += 4 * (exact_pieces + 1) * judged * a.hidden_size
        cache = generating * 8 * batch * (a.layers + 1) * slots * a.num_kv_heads * a.head_size // shards
        maps = 0 if pass_.attention_from is None else 10 * batch * a.layers * slots**2
        return max(block, logits) + cache + maps


def matrix_type(stored: str, precision: str) -> str:
    """Returns the type in which the devices hold the matrices.

    Mixed precision keeps the checkpoint's own, since narrowing it would leave nothing to check close calls with.
    """
    return stored if precision == "mixed" else "float32"


def usable(memory: int) -> int:
    """Returns the bytes that we may fill. A tenth is left for libraries' work space and for fragmentation."""
    return int(0.9 * memory)


def wanted_batch(pass_: Pass, tuning: Tuning, batch_size: int | None) -> int:
    """Returns the rows that a device takes at once if memory allows, which is never more than the user's limit."""
    rows = max(1, pass_.full_batch(tuning) // pass_.batch_divisor)
    return min(rows, batch_size or rows)


def smaller_batch(batch: int, share: float) -> int:
    """Returns about that share of the batch, in the multiples of 8 that tensor cores work in where it can."""
    rows = max(1, min(batch - 1, int(batch * share)))
    return rows if rows < 8 else rows // 8 * 8


def largest_passes(precision: str, shape: Shape) -> dict[str, Score | Generate]:
    """Returns those passes of a study that may need most memory."""
    passes: dict[str, Score | Generate] = {
        "extraction": Score(shape.length, shape.suffix, attention_from=0, exact=precision == "float32"),
        "decoding": Generate(*shape, attention_from=0),
    }
    if precision == "mixed":
        passes["recheck"] = Score(shape.length, shape.suffix, batch_divisor=RECHECK_DIVISOR)
    return passes


def size_study(
    architecture: Architecture,
    precision: str,
    tuning: Tuning,
    devices: int,
    memory: int,
    batch_size: int | None = None,
    model_shards: int | None = None,
    shape: Shape = PAPER,
) -> Sizing:
    """Returns the fewest shards that leave room for a useful batch of each of a study's passes, and what they need."""
    if architecture.context < shape.length:
        raise UserError(f"the model's context of {architecture.context} tokens is shorter than a window")
    divisible = math.gcd(devices, architecture.num_kv_heads, architecture.intermediate_size)
    if model_shards and divisible % model_shards:
        raise UserError(
            f"model_shards={model_shards} must divide the {devices} devices and the model's "
            f"{architecture.num_kv_heads} key and value heads"
        )
    choices = [model_shards] if model_shards else [n for n in range(1, divisible + 1) if divisible % n == 0]
    batches = {pass_: wanted_batch(pass_, tuning, batch_size) for pass_ in largest_passes(precision, shape).values()}
    for shards in choices:
        footprint = Footprint(architecture, matrix_type(architecture.weight_type, precision), shards, tuning)
        weights = footprint.weight_bytes()
        room = usable(memory) - weights
        least = 1 if shards == choices[-1] else _USEFUL_BATCH
        if all(footprint.working_bytes(pass_, min(least, batch)) <= room for pass_, batch in batches.items()):
            largest, batch = max(batches.items(), key=lambda pair: footprint.working_bytes(*pair))
            working = min(room, footprint.working_bytes(largest, batch))
            while footprint.working_bytes(largest, batch) > room:
                batch = smaller_batch(batch, room / footprint.working_bytes(largest, batch))
            return Sizing(shards, batch, weights, working)
    raise UserError(
        f"too little memory: split over {shards} device(s), the model's weights take {weights / 1e9:.1f} GB on each, "
        f"and a device has {memory / 1e9:.1f} GB"
    )
