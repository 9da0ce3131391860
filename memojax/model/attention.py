"""Causal attention of grouped heads, with a sliding window, in rows that may hold padding or prefix trees."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.model.architecture import Architecture

# Without this, float32 products on a GPU are TF32.
_einsum = functools.partial(jnp.einsum, precision="highest")
_MOST_QUERIES_IN_ONE_PIECE = 512  # A longer row goes in blocks.
_MOST_QUERIES_IN_A_BLOCK = 256
_BANDS = 4  # The blocks go in this many loops, each of which skips the keys that come after all its queries.


class Inner(NamedTuple):
    """What a layer computes on its way, of which a pass keeps what it needs."""

    scores: Float[Array, "batch head query key"]  # before the mask and the softmax
    attention: Float[Array, "batch head query key"]
    keys: Float[Array, "batch group key size"]
    values: Float[Array, "batch group key size"]


def queries_at_once(length: int) -> int:
    """Returns how many of a row's queries have their scores in memory together. All blocks are equally long."""
    if length <= _MOST_QUERIES_IN_ONE_PIECE:
        return length
    blocks = math.ceil(length / _MOST_QUERIES_IN_A_BLOCK)
    return math.ceil(length / blocks)


def attend(
    queries: Float[Array, "batch group head query size"],
    keys: Float[Array, "batch group key size"],
    values: Float[Array, "batch group key size"],
    query_slots: Int[Array, " query"],
    starts: Int[Any, "#batch #query"],
    subtree_ends: Int[Any, "batch key"] | None,
    sliding_window: Int[Any, ""],
    architecture: Architecture,
) -> tuple[Float[Array, "batch query head size"], Inner]:
    """Returns each head's mix of the values. A query sees its sliding window, but nothing before its start.

    With `subtree_ends`, a row holds prefix trees in depth-first order. A query then sees only the keys in whose subtree
    it stands, and its window counts positions, which are slots less `starts`.
    """
    batch, groups, _, length, size = queries.shape
    cap = architecture.score_cap
    starts = jnp.broadcast_to(starts, (len(starts), length))

    def mix(queries: Array, query_slots: Array, query_starts: Array, slots: int) -> tuple[Array, Inner]:
        """Attends from some of the queries to the first `slots` keys."""
        # A group's heads go through the products as one head with more queries.
        scores = _einsum("bgqd,bgkd->bgqk", queries.reshape(batch, groups, -1, size), keys[:, :, :slots])
        scores = (scores * (architecture.attention_scale or size**-0.5)).reshape(batch, -1, len(query_slots), slots)
        if cap:
            scores = cap * jnp.tanh(scores / cap)
        distance = query_slots[:, None] - jnp.arange(slots)
        if subtree_ends is None:
            # Padding sees itself, since a softmax over nothing would spread NaN.
            real = (jnp.arange(slots) >= query_starts[:, None, :, None]) | (distance == 0)
        else:
            real = (distance >= 0) & (query_slots[:, None] < subtree_ends[:, None, None, :slots])
            distance += starts[:, None, None, :slots] - query_starts[:, None, :, None]
        # Scores can be far below any finite mask.
        attention = jax.nn.softmax(jnp.where((distance >= 0) & (distance < sliding_window) & real, scores, -jnp.inf))
        mixed = _einsum("bgqk,bgkd->bgqd", attention.reshape(batch, groups, -1, slots), values[:, :, :slots])
        return mixed.reshape(batch, -1, len(query_slots), size).swapaxes(1, 2), Inner(scores, attention, keys, values)

    def in_blocks(places: Int[np.ndarray, "block query"]) -> Array:
        """Mixes for one block of queries after another, without the keys that come after all of them."""
        slots = keys.shape[2] - (length - 1 - int(places.max()))
        return jax.lax.map(
            lambda own: mix(queries.take(own, 3, mode="clip"), query_slots[own], starts[:, own], slots)[0], places
        )

    mixed, inner = mix(queries, query_slots, starts, keys.shape[2])
    block = queries_at_once(length)
    if block < length:
        # Now the output does not depend on the whole matrix, so the compiler drops that unless the pass keeps it.
        places = np.arange(math.ceil(length / block) * block).reshape(-1, block).clip(0, length - 1)
        blocks = jnp.concatenate(list(map(in_blocks, np.array_split(places, min(_BANDS, len(places))))))
        mixed = jax.lax.collapse(blocks.swapaxes(0, 1), 1, 3)[:, :length]
    return mixed, inner
