"""Causal attention of grouped heads, with a sliding window, over a row of text or over its cache."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.model.architecture import Architecture

# Without this, float32 products on a GPU are TF32.
einsum = functools.partial(jnp.einsum, precision="highest")
_MOST_QUERIES_IN_ONE_PIECE = 512  # A longer row goes in blocks.
_MOST_QUERIES_IN_A_BLOCK = 256
_BANDS = 4  # The blocks go in this many loops, each of which skips the keys that come after all its queries.


class Inner(NamedTuple):
    """What a layer computes on its way, of which a pass keeps what it needs. Prefix trees give no maps."""

    scores: Float[Any, "batch head query key"]  # before the mask and the softmax
    attention: Float[Any, "batch head query key"]
    keys: Float[Array, "batch group key size"]
    values: Float[Array, "batch group key size"]


def queries_at_once(length: int) -> int:
    """Returns how many of a row's queries have their scores in memory together. All blocks are equally long."""
    if length <= _MOST_QUERIES_IN_ONE_PIECE:
        return length
    blocks = math.ceil(length / _MOST_QUERIES_IN_A_BLOCK)
    return math.ceil(length / blocks)


def attention_scores(
    queries: Float[Array, "batch group head query size"],
    keys: Float[Array, "batch group key size"],
    architecture: Architecture,
) -> Float[Array, "batch head query key"]:
    """Returns what goes into the softmax, without a mask."""
    batch, groups, _, length, size = queries.shape
    # A group's heads go through the product as one head with more queries.
    scores = einsum("bgqd,bgkd->bgqk", queries.reshape(batch, groups, -1, size), keys)
    scores = (scores * (architecture.attention_scale or size**-0.5)).reshape(batch, -1, length, keys.shape[2])
    cap = architecture.score_cap
    return cap * jnp.tanh(scores / cap) if cap else scores


def attend(
    queries: Float[Array, "batch group head query size"],
    keys: Float[Array, "batch group key size"],
    values: Float[Array, "batch group key size"],
    positions: Int[Array, "#batch query"],
    sliding_window: Int[Any, ""],
    architecture: Architecture,
) -> tuple[Float[Array, "batch query head size"], Inner]:
    """Returns each head's mix of the values. The queries have these positions, and the keys those from zero on."""
    batch, groups, _, length, size = queries.shape

    def mix(queries: Array, positions: Array, slots: int) -> tuple[Array, Inner]:
        """Attends from some of the queries to the first `slots` keys."""
        scores = attention_scores(queries, keys[:, :, :slots], architecture)
        distance = positions[:, None, :, None] - jnp.arange(slots)
        # Scores can be far below any finite mask.
        attention = jax.nn.softmax(jnp.where((distance >= 0) & (distance < sliding_window), scores, -jnp.inf))
        mixed = einsum("bgqk,bgkd->bgqd", attention.reshape(batch, groups, -1, slots), values[:, :, :slots])
        return mixed.reshape(batch, -1, positions.shape[1], size).swapaxes(1, 2), Inner(scores, attention, keys, values)

    def in_blocks(places: Int[np.ndarray, "block query"]) -> Array:
        """Mixes for one block of queries after another, without the keys that come after all of them."""
        slots = keys.shape[2] - (length - 1 - int(places.max()))
        return jax.lax.map(lambda own: mix(queries.take(own, 3, mode="clip"), positions[:, own], slots)[0], places)

    mixed, inner = mix(queries, positions, keys.shape[2])
    block = queries_at_once(length)
    if block < length:
        # Now the output does not depend on the whole matrix, so the compiler drops that unless the pass keeps it.
        places = np.arange(math.ceil(length / block) * block).reshape(-1, block).clip(0, length - 1)
        blocks = jnp.concatenate(list(map(in_blocks, np.array_split(places, min(_BANDS, len(places))))))
        mixed = jax.lax.collapse(blocks.swapaxes(0, 1), 1, 3)[:, :length]
    return mixed, inner
