"""The parts that a decoder block is made of, and the one description of a weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax.devices import MODEL
from memojax.kernels.products import Product
from memojax.model.architecture import Architecture


class Weight(NamedTuple):
    """One description of a weight serves loading, sharding and planning."""

    name: str
    shape: tuple[int, ...]
    spec: P
    matrix: bool = False  # In mixed precision a matrix keeps the checkpoint's type. All else is float32.
    layers: range | None = None  # For a block's weight, these are the layers along its first axis.


Provider = Callable[[Weight], Any]


class Dense(nnx.Module):
    """A matrix [output, input], as most checkpoints store it, and a bias.

    It is split over devices by its outputs or, if it `reduces`, by its inputs.
    """

    def __init__(self, provide: Provider, name: str, shape: tuple[int, int], reduces: bool, bias: bool = True) -> None:
        self.reduces = reduces
        self.kernel = nnx.Param(provide(Weight(f"{name}.kernel", shape, P(None, MODEL) if reduces else P(MODEL), True)))
        self.bias = (
            nnx.Param(provide(Weight(f"{name}.bias", shape[:1], P() if reduces else P(MODEL)))) if bias else None
        )

    def __call__(self, inputs: Array, product: Product) -> Array:
        outputs = product(inputs, self.kernel[...])
        if self.reduces:
            outputs = jax.lax.psum(outputs, MODEL)
        return outputs if self.bias is None else outputs + self.bias[...]


class Norm(nnx.Module):
    """LayerNorm, or RMSNorm, which is the same without the centring and the bias."""

    def __init__(self, provide: Provider, name: str, architecture: Architecture) -> None:
        self.epsilon, shape = architecture.epsilon, (architecture.width,)
        self.scale = nnx.Param(provide(Weight(f"{name}.scale", shape, P())))
        self.bias = None if architecture.rms_norm else nnx.Param(provide(Weight(f"{name}.bias", shape, P())))

    def __call__(self, stream: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.bias is not None:
            stream = stream - stream.mean(-1, keepdims=True)
        stream = stream * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True) + self.epsilon) * self.scale[...]
        return stream if self.bias is None else stream + self.bias[...]


def rotary_rates(architecture: Architecture) -> Float[np.ndarray, " pair"]:
    """Returns the angle by which each pair of a head's dimensions turns from one position to the next."""
    rates = architecture.rotary_base ** -(np.arange(0, architecture.rotary_size, 2) / (architecture.rotary_size or 1))
    if architecture.rotary_scaling:
        # Slow waves are slowed further, fast ones are left, and those between get a blend.
        factor, low, high, context = architecture.rotary_scaling
        kept = np.clip((context * rates / (2 * np.pi) - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / factor)
    return rates.astype(np.float32)


def rotate(
    vectors: Float[Array, "batch group head position size"],
    positions: Int[Array, "#batch position"],
    rates: Float[Array, " pair"],
) -> Array:
    if not len(rates):
        return vectors
    angles = positions[:, None, None, :, None] * rates
    first, second, rest = jnp.split(vectors, [len(rates), 2 * len(rates)], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Writing the turned part back with `.at[].set` gave wrong values on a CPU with jax 0.10.2.
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
