"""Rotary positions, which turn each pair of a head's dimensions by an angle that grows with the token's position."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from memojax.model.architecture import Architecture

# The cosine and the sine of each angle.
Waves = tuple[Float[Array, "#batch 1 1 position pair"], Float[Array, "#batch 1 1 position pair"]]


class Rotary(NamedTuple):
    """One layer's settings."""

    rates: Float[Any, " pair"]  # the angle from one position to the next, in a text within the original context
    scaled: Bool[Any, ""]  # whether the model's scaling applies to this layer


def plain_rates(base: float, size: int) -> Float[np.ndarray, " pair"]:
    """Returns the angle by which each pair turns from one position to the next, without any scaling."""
    return base ** -(np.arange(0, size, 2) / (size or 1))


def by_layer(architecture: Architecture, layers: Int[np.ndarray, " layer"]) -> Rotary:
    """Returns the settings of these layers along a first axis."""
    rates = plain_rates(architecture.rotary_base, architecture.rotary_size) / (architecture.rotary_divisors or 1)
    if architecture.rotary_scaling:
        # Slow waves are slowed further, fast ones are left, and those between get a blend.
        factor, low, high, context = architecture.rotary_scaling
        kept = np.clip((context * rates / (2 * np.pi) - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / factor)
    scaled = ~np.isin(layers, architecture.local_layers)
    local = (
        plain_rates(architecture.local_rotary_base, architecture.rotary_size) if architecture.local_rotary_base else 0
    )
    return Rotary(np.where(scaled[:, None], rates, local).astype(np.float32), scaled)


def _long_rates(architecture: Architecture, rates: Array, lengths: Int[Array, "#batch position 1"]) -> Array:
    """Returns the rates in texts that are longer than the original context, under LongRoPE or dynamic scaling."""
    if architecture.long_divisors:
        unscaled = plain_rates(architecture.rotary_base, architecture.rotary_size)
        return jnp.asarray(unscaled / architecture.long_divisors, jnp.float32)
    # Dynamic scaling raises the base, so that the slowest pair is slowed by `stretch` and the fastest not at all.
    stretch = 1 + architecture.dynamic_factor * jnp.maximum(lengths / architecture.original_context - 1, 0)
    return rates * stretch ** -np.linspace(0, 1, len(rates), dtype=np.float32)


def waves(
    positions: Int[Array, "#batch position"], together: Int[Array, "#batch"], rotary: Rotary, architecture: Architecture
) -> Waves:
    """Returns the cosines and sines of the angles at these positions.

    Rates may depend on the length of the text. The first `together` tokens of a row count as read at once, and each
    later one as read when it was the last.
    """
    rates = rotary.rates
    if architecture.original_context:
        lengths = jnp.maximum(positions + 1, together[:, None])[..., None]
        is_long = rotary.scaled & (lengths > architecture.original_context)
        rates = jnp.where(is_long, _long_rates(architecture, rates, lengths), rates)[:, None, None]
    angles = positions[:, None, None, :, None] * rates
    gain = jnp.where(rotary.scaled, architecture.rotary_gain, 1)
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(vectors: Float[Array, "batch group head position size"], by: Waves) -> Array:
    """Turns each pair of dimensions of queries or keys by its angle. Dimensions past the pairs stay as they are."""
    cos, sin = by
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    # Writing the turned part back with `.at[].set` gave wrong values on a CPU with jax 0.10.2.
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
