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
    return base ** -(np.arange(0, size, 2) / (size or 1))


def by_layer(architecture: Architecture, layers: Int[np.ndarray, " layer"]) -> Rotary:
    """Returns the settings of these layers along a first axis."""
    a = architecture
    rates = plain_rates(a.rotary_base, a.rotary_size) / np.array(a.rotary_divisors or 1)
    if a.rotary_scaling:
        # Slow waves are slowed further, fast ones are left, and those between get a blend.
        factor, low, high, context = a.rotary_scaling
        kept = np.clip((context * rates / (2 * np.pi) - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / factor)
    scaled = ~np.isin(layers, a.local_layers)
    local = plain_rates(a.local_rotary_base, a.rotary_size) if a.local_rotary_base else 0
    return Rotary(np.where(scaled[:, None], rates, local).astype(np.float32), scaled)


def _long_rates(a: Architecture, rates: Array, lengths: Int[Array, "#batch position 1"]) -> Array:
    if a.long_divisors:
        return jnp.asarray(plain_rates(a.rotary_base, a.rotary_size) / np.array(a.long_divisors), jnp.float32)
    # Dynamic scaling raises the base, so that the slowest pair is slowed by `stretch` and the fastest not at all.
    stretch = 1 + a.dynamic_factor * jnp.maximum(lengths / a.original_context - 1, 0)
    return rates * stretch ** -np.linspace(0, 1, len(rates), dtype=np.float32)


def waves(
    positions: Int[Array, "#batch position"], together: Int[Array, "#batch"], rotary: Rotary, architecture: Architecture
) -> Waves:
    """The first `together` tokens of a row are read at once, and each later one when it is the last of the text."""
    a, rates = architecture, rotary.rates
    if a.original_context:
        lengths = jnp.maximum(positions + 1, together[:, None])[..., None]
        long = rotary.scaled & (lengths > a.original_context)
        rates = jnp.where(long, _long_rates(a, rates, lengths), rates)[:, None, None]
    angles, gain = positions[:, None, None, :, None] * rates, jnp.where(rotary.scaled, a.rotary_gain, 1)
    return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(vectors: Float[Array, "batch group head position size"], by: Waves) -> Array:
    (cos, sin), pairs = by, by[0].shape[-1]
    first, second, rest = jnp.split(vectors, [pairs, 2 * pairs], axis=-1)
    # Writing the turned part back with `.at[].set` gave wrong values on a CPU with jax 0.10.2.
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
