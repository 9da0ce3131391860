"""What we ask of the decoder. Each function is one compiled program over one device's batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.devices import MODEL
from memojax.lm.decoder import Decoder
from memojax.shapes import PREFIX, SUFFIX, WINDOW

Pooled = Float[Array, "batch pooling layer query key"]
# What `choose` gives where the logits are not finite.
NO_TOKEN = -1
# Logits are the largest array of a pass, so only this many rows exist at a time.
_LOGIT_ROWS = 128


def choose(decoder: Decoder, hidden: Float[Array, "... width"]) -> Int[Array, "..."]:
    """The greedy token. End-of-text is barred, as in Pythia's own evaluation."""
    vocab, barred = decoder.architecture.vocab, np.array(decoder.architecture.end_of_text, np.int32)
    size = max(divisor for divisor in range(1, 257) if vocab % divisor == 0)

    def one(vector: Float[Array, " width"]) -> Array:
        # XLA's CPU argmax is a scalar loop. A vectorised maximum of each block leaves it little to do.
        blocks = decoder.logits(vector).reshape(-1, size)

        def allowed(block: int | Array) -> Array:
            return jnp.where(jnp.isin(block * size + jnp.arange(size), barred), -jnp.inf, blocks[block])

        peaks = blocks.max(-1)
        for block in np.unique(barred[barred < vocab] // size).tolist():
            peaks = peaks.at[block].set(allowed(block).max())
        best = peaks.argmax()
        return jnp.where(jnp.isfinite(vector).all(), best * size + allowed(best).argmax(), NO_TOKEN)

    return jax.lax.map(one, hidden.reshape(-1, hidden.shape[-1]), batch_size=_LOGIT_ROWS).reshape(hidden.shape[:-1])


def pool_heads(decoder: Decoder, attention: list[Float[Array, "batch head query key"]]) -> Pooled:
    most = jax.lax.pmax(jnp.stack([maps.max(1) for maps in attention], axis=1), MODEL)
    total = jax.lax.psum(jnp.stack([maps.sum(1) for maps in attention], axis=1), MODEL)
    return jnp.stack([most, total / decoder.architecture.heads], axis=1).astype(jnp.float16)


def attention(decoder: Decoder, tokens: Int[Array, "batch position"]) -> Float[Array, "batch layer head query key"]:
    return jax.lax.all_gather(jnp.stack(decoder(tokens).attention, axis=1), MODEL, axis=2, tiled=True)


def logits(decoder: Decoder, tokens: Int[Array, "batch position"]) -> Float[Array, "batch position vocab"]:
    return decoder.logits(decoder(tokens).hidden)


def predict(decoder: Decoder, tokens: Int[Array, "batch position"]) -> Int[Array, "batch suffix"]:
    """The greedy token at each place after the prefix, given the true tokens before it."""
    return choose(decoder, decoder(tokens[:, :-1], wanted=slice(PREFIX - 1, None)).hidden)


def teacher_forced(decoder: Decoder, windows: Int[Array, "batch 64"]) -> tuple[Int[Array, "batch 32"], Pooled]:
    """`predict`, with the window's attention."""
    trace = decoder(windows, wanted=slice(PREFIX - 1, WINDOW - 1))
    return choose(decoder, trace.hidden), pool_heads(decoder, trace.attention)


def greedy(decoder: Decoder, prefixes: Int[Array, "batch 32"]) -> tuple[Int[Array, "batch 32"], Pooled]:
    """The greedy suffix, and the attention of prefix and suffix together, a row a step."""
    trace = decoder(prefixes, wanted=slice(-1, None))
    cache = jax.tree.map(lambda part: jnp.pad(part, ((0, 0), (0, 0), (0, SUFFIX), (0, 0))), trace.cache)

    def step(carry: Any, position: Any) -> tuple[Any, Any]:
        token = choose(decoder, carry[0])
        trace = decoder(token, start=position, cache=carry[1])
        return (trace.hidden, trace.cache), (token[:, 0], pool_heads(decoder, trace.attention)[..., 0, :])

    _, (suffix, rows) = jax.lax.scan(step, (trace.hidden, cache), jnp.arange(PREFIX, WINDOW))
    top = jnp.pad(pool_heads(decoder, trace.attention), [(0, 0)] * 4 + [(0, SUFFIX)])
    return suffix.T, jnp.concatenate([top, jnp.moveaxis(rows, 0, 3)], axis=3)
