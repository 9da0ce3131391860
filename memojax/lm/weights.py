"""From a checkpoint's tensors to a decoder on its devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from memojax.devices import MODEL
from memojax.errors import UserError
from memojax.lm import layouts
from memojax.lm.architecture import Architecture
from memojax.lm.checkpoint import Checkpoint
from memojax.lm.decoder import Decoder, Weight


def describe(architecture: Architecture) -> list[Weight]:
    weights: list[Weight] = []
    Decoder(architecture, weights.append)
    return weights


def weight_bytes(architecture: Architecture, precision: str, model_shards: int) -> int:
    """What one device holds."""
    return sum(
        math.prod(weight.shape)
        * (2 if weight.operand and precision == "mixed" else 4)
        // (model_shards if MODEL in weight.spec else 1)
        for weight in describe(architecture)
    )


def load_decoder(name: str, architecture: Architecture, checkpoint: Checkpoint, precision: str, mesh: Mesh) -> Decoder:
    """The host holds one tensor at a time, and each device gets only its shard of it."""
    present = checkpoint.names
    sources = {weight.name: layouts.sources(weight.name, architecture, present) for weight in describe(architecture)}
    needed = {source for names in sources.values() for source in names}
    if missing := sorted(needed - present):
        raise UserError(f"{name}: the checkpoint lacks the tensor {missing[0]}")
    if spare := sorted(present - needed):
        raise UserError(f"{name}: the checkpoint has a tensor that its config does not explain: {spare[0]}")

    def provide(weight: Weight) -> jax.Array:
        misfit = UserError(f"{name}: the shape of {' or '.join(sources[weight.name])} does not fit its config")
        try:
            tensor = layouts.arrange(weight.name, architecture, sources[weight.name], checkpoint.read)
        except ValueError as error:
            raise misfit from error
        if tensor.shape != weight.shape:
            raise misfit
        dtype: np.dtype = np.dtype(np.float32)
        if weight.operand and precision == "mixed":
            dtype = tensor.dtype if tensor.dtype == jnp.bfloat16 else np.dtype(np.float16)
        sharding = NamedSharding(mesh, weight.spec)
        return jax.make_array_from_callback(weight.shape, sharding, lambda part: tensor[part].astype(dtype, order="C"))

    return Decoder(architecture, provide)
