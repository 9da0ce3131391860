"""Attention in rows that hold prefix trees, where a token sees only its ancestors.

A tree stands in its row in depth-first order. The ancestors of a token are then the slots up to its own in whose
subtrees it stands.
"""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from memojax.model.architecture import Architecture
from memojax.model.attention import attention_scores, einsum

Queries = Float[Array, "batch group head query size"]
Keys = Float[Array, "batch group key size"]
Mixed = Float[Array, "batch query head size"]


class Trees(NamedTuple):
    subtree_ends: Int[Array, "batch slot"]  # the slot after the last token that follows this one in some text
    # For each block of queries, all slots in chunks. The first chunks have those that any of its queries can see.
    key_slots: Int[Array, "batch block chunk key"]
    chunk_counts: Int[Array, "batch block"]  # how many chunks have such a slot


def shares_prefixes(architecture: Architecture) -> bool:
    """Tells whether texts may share a row. They may not if rotary rates depend on the length of the text."""
    return not architecture.original_context


def plan_trees(subtree_ends: Int[Array, "batch slot"], block: int) -> Trees:
    """Lists the keys for each block of queries: its own, and before those the ancestors of its first token."""
    batch, length = subtree_ends.shape
    block = math.gcd(length, block)
    firsts = jnp.arange(0, length, block)[:, None]
    is_seen = (jnp.arange(length) < firsts + block) & (subtree_ends[:, None] > firsts)
    key_slots = is_seen.argsort(stable=True)[..., ::-1].reshape(batch, len(firsts), -1, block)
    return Trees(subtree_ends, key_slots, -(-is_seen.sum(-1) // block))


def attend_in_blocks(
    queries: Queries,
    keys: Keys,
    values: Keys,
    positions: Int[Array, "batch slot"],
    trees: Trees,
    sliding_window: Int[Array, ""],
    architecture: Architecture,
) -> Mixed:
    """Attends from one block of queries at a time, with a running softmax over the chunks of keys that it needs.

    So a token costs as much as in a row of its own, however long the row of trees is.
    """
    batch, groups, heads, length, size = queries.shape
    _, blocks, _, block = trees.key_slots.shape

    def attend_from(index: Array) -> Array:
        row, number = divmod(index, blocks)
        query_slots = number * block + jnp.arange(block)
        own = jax.lax.dynamic_slice(queries, (row, 0, 0, number * block, 0), (1, groups, heads, block, size))

        def visit(chunk: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, mass, mixed = sums
            slots = trees.key_slots[row, number, chunk]
            distance = positions[row, query_slots, None] - positions[row, slots]
            sees = _is_ancestor(slots, trees.subtree_ends[row, slots], query_slots) & (distance < sliding_window)
            some_keys, some_values = (part[row, :, slots].swapaxes(0, 1)[None] for part in (keys, values))
            scores = jnp.where(sees, attention_scores(own, some_keys, architecture)[0], -jnp.inf)
            # The first chunk has each query's own key, so no peak is infinite.
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - peak)
            added = einsum("gqk,gkd->gqd", weights.reshape(groups, -1, block), some_values[0]).reshape(mixed.shape)
            decay = jnp.exp(old_peak - peak)
            return peak, decay * mass + weights.sum(-1, keepdims=True), decay * mixed + added

        mass = jnp.zeros((groups * heads, block, 1))
        start = mass - jnp.inf, mass, jnp.zeros((groups * heads, block, size))
        chunks = trees.chunk_counts[row, number] if blocks > 1 else 1  # A loop of fixed length has a gradient.
        _, mass, mixed = jax.lax.fori_loop(0, chunks, visit, start)
        return (mixed / mass).swapaxes(0, 1)

    return jax.lax.map(attend_from, jnp.arange(batch * blocks)).reshape(batch, length, groups * heads, size)


def can_fuse(architecture: Architecture) -> bool:
    """Tells whether cuDNN's kernel covers the model's attention, and whether 16 bits can hold its scores.

    It leaves out models that turn only a part of each key or none, since Pythia's scores among those grow too large.
    """
    has_plain_scores = not architecture.score_cap and architecture.rotary_size == architecture.head_size
    return has_plain_scores and architecture.head_size <= 128 and architecture.head_size % 8 == 0


def attend_fused(
    queries: Queries,
    keys: Keys,
    values: Keys,
    positions: Int[Array, "batch slot"],
    trees: Trees,
    sliding_window: Int[Array, ""],
    architecture: Architecture,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Mixed:
    """Gives nearly what `attend_in_blocks` does, from operands in bfloat16 and in one kernel of a GPU."""
    slots = jnp.arange(positions.shape[1])
    sees = jax.vmap(functools.partial(_is_ancestor, slots, query_slots=slots))(trees.subtree_ends)
    if architecture.sliding_window:
        sees &= positions[:, :, None] - positions[:, None] < sliding_window
    queries = jax.lax.collapse(queries, 1, 3)
    queries, keys, values = (part.swapaxes(1, 2).astype(jnp.bfloat16) for part in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=sees[:, None],
        scale=architecture.attention_scale or None,
        is_causal=True,
        implementation=implementation,
    )
    return mixed.astype(jnp.float32)


def _is_ancestor(key_slots: Array, subtree_ends: Array, query_slots: Array) -> Bool[Array, "query key"]:
    return (key_slots <= query_slots[:, None]) & (query_slots[:, None] < subtree_ends)
