"""What we ask of the decoder. Each function is one compiled program over one device's batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from memojax.devices import MODEL, on_cpu
from memojax.lm.decoder import Cache, Decoder, Knockout
from memojax.lm.unembed import all_logits, choose, confirm, judge
from memojax.shapes import PREFIX, SUFFIX, WINDOW

Pooled = Float[Array, "batch pooling layer query key"]
Tokens = Int[Array, "batch position"]
_CPU_PREFILL = 16  # rows at a time, whose activations then stay in the cache


def pool_heads(decoder: Decoder, attention: list[Float[Array, "batch head query key"]]) -> Pooled:
    most = jax.lax.pmax(jnp.stack([maps.max(1) for maps in attention], axis=1), MODEL)
    total = jax.lax.psum(jnp.stack([maps.sum(1) for maps in attention], axis=1), MODEL)
    return jnp.stack([most, total / decoder.architecture.heads], axis=1).astype(jnp.float16)


def attention(decoder: Decoder, tokens: Tokens) -> Float[Array, "batch layer head query key"]:
    return jax.lax.all_gather(jnp.stack(decoder(tokens).attention, axis=1), MODEL, axis=2, tiled=True)


def scores(decoder: Decoder, tokens: Tokens) -> Float[Array, "batch layer head query key"]:
    return jax.lax.all_gather(jnp.stack(decoder(tokens).scores, axis=1), MODEL, axis=2, tiled=True)


def logits(decoder: Decoder, tokens: Tokens) -> Float[Array, "batch position vocab"]:
    return all_logits(decoder, decoder(tokens).hidden)


def predict(decoder: Decoder, tokens: Tokens, rivals: Int[Array, " rival"] | None = None) -> Int[Array, "batch suffix"]:
    """Whether each token after the prefix beats its rivals (default: all tokens), given the true tokens before it."""
    hidden = decoder(tokens[:, :-1], wanted=slice(PREFIX - 1, None)).hidden
    return confirm(decoder, hidden, tokens[:, PREFIX:], rivals)


def losses(
    decoder: Decoder, tokens: Tokens, knockout: Knockout, targets: tuple[int, ...]
) -> tuple[Float[Array, "batch target"], Bool[Array, "batch target"]]:
    """For the tokens at the positions `targets`: each one's loss, and whether it is the greedy token."""
    places = np.array(targets)
    hidden = decoder(tokens[:, : places.max()], wanted=places - 1, knockout=knockout).hidden
    loss, chosen = judge(decoder, hidden, tokens[:, places])
    return loss, chosen == tokens[:, places]


def teacher_forced(decoder: Decoder, windows: Int[Array, "batch 64"]) -> tuple[Int[Array, "batch 32"], Pooled]:
    """`predict`, with the window's attention."""
    trace = decoder(windows, wanted=slice(PREFIX - 1, WINDOW - 1))
    return confirm(decoder, trace.hidden, windows[:, PREFIX:]), pool_heads(decoder, trace.attention)


def decode(decoder: Decoder, prefixes: Tokens, steps: int) -> Int[Array, "batch step"]:
    """The first greedy tokens after prefixes of any length."""
    hidden, cache, _ = _prefill(decoder, prefixes, max(1, steps - 1))

    def step(carry: Any, position: Any) -> tuple[Any, Any]:
        token = choose(decoder, carry[0])
        trace = decoder(token, start=position, cache=carry[1])
        return (trace.hidden, trace.cache), token[:, 0]

    positions = prefixes.shape[1] + jnp.arange(steps - 1)
    (hidden, _), tokens = jax.lax.scan(step, (hidden, cache), positions)
    return jnp.hstack([tokens.T, choose(decoder, hidden)])


def _prefill(decoder: Decoder, prefixes: Tokens, room: int) -> tuple[Array, list[Cache], Pooled]:
    """The last hidden state, a cache with `room` for more tokens, and the attention."""

    def some(rows: Tokens) -> Any:
        trace = decoder(rows, wanted=slice(-1, None))
        cache = jax.tree.map(lambda part: jnp.pad(part, ((0, 0), (0, 0), (0, room), (0, 0))), trace.cache)
        return trace.hidden, cache, pool_heads(decoder, trace.attention)

    size = math.gcd(len(prefixes), _CPU_PREFILL) if on_cpu() else len(prefixes)
    parts = jax.lax.map(some, prefixes.reshape(-1, size, prefixes.shape[1]))
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), parts)


def greedy(decoder: Decoder, prefixes: Int[Array, "batch 32"]) -> tuple[Int[Array, "batch 32"], Pooled]:
    """The greedy suffix, and the attention of prefix and suffix together, a row a step."""
    hidden, cache, pooled = _prefill(decoder, prefixes, SUFFIX)

    def step(carry: Any, position: Any) -> tuple[Any, Any]:
        token = choose(decoder, carry[0])
        trace = decoder(token, start=position, cache=carry[1])
        return (trace.hidden, trace.cache), (token[:, 0], pool_heads(decoder, trace.attention)[..., 0, :])

    _, (suffix, rows) = jax.lax.scan(step, (hidden, cache), jnp.arange(PREFIX, WINDOW))
    top = jnp.pad(pooled, [(0, 0)] * 4 + [(0, SUFFIX)])
    return suffix.T, jnp.concatenate([top, jnp.moveaxis(rows, 0, 3)], axis=3)
