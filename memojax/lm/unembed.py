"""From hidden states to tokens and losses. Logits are the largest array of a pass, so few exist at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax import devices
from memojax.lm.decoder import Decoder

# What `choose` and `confirm` give where the logits are not finite.
NOT_FINITE = -1
# Logits at a time. A CPU wants them in its cache.
_CPU_BAND, _BAND = 1 << 18, 1 << 26
_HUGE = np.float32(1e30)
# A lead in logits that is not rounding. Between passes of two lengths, Pythia-70m's winning leads move by up to 0.08.
_CLEAR = 0.25

Hidden = Float[Array, "... width"]
Band = Float[Array, "token row"]


def all_logits(decoder: Decoder, hidden: Hidden) -> Float[Array, "... vocab"]:
    return jnp.einsum("...w,vw->...v", hidden, decoder.unembedding[...], precision="highest")


def _over_bands(decoder: Decoder, hidden: Hidden, summarize: Callable[[Band, Array, Array], Any]) -> Any:
    """`summarize(logits, ids, fresh)` for each band. Ids that the band before had too are not `fresh`."""
    vocab, columns = decoder.architecture.vocab, hidden.reshape(-1, hidden.shape[-1]).T
    count = -(-vocab // max(256, (_CPU_BAND if devices.on_cpu() else _BAND) // columns.shape[1]))
    size = -(-vocab // count)

    def one(index: Array) -> Any:
        start = jnp.minimum(index * size, vocab - size)
        ids = start + jnp.arange(size)[:, None]
        band = jax.lax.dynamic_slice_in_dim(decoder.unembedding[...], start, size)
        return summarize(jnp.matmul(band, columns, precision="highest"), ids, ids >= index * size)

    with jax.named_scope("unembed"):
        return jax.lax.map(one, jnp.arange(count))


def _best(decoder: Decoder, logits: Band, ids: Array) -> tuple[Array, Array]:
    """XLA's CPU argmax is a scalar loop; a maximum and a minimum down the rows are vectorised."""
    allowed = jnp.where(jnp.isin(ids, np.array(decoder.architecture.end_of_text, np.int32)), -jnp.inf, logits)
    peak = allowed.max(0)
    return peak, jnp.where(allowed == peak, ids.astype(jnp.float32), jnp.inf).min(0)


def _winner(hidden: Hidden, peaks: Array, ids: Array) -> Int[Array, "..."]:
    chosen = jnp.take_along_axis(ids, peaks.argmax(0)[None], axis=0).reshape(hidden.shape[:-1])
    return jnp.where(jnp.isfinite(hidden).all(-1) & jnp.isfinite(chosen), chosen, NOT_FINITE).astype(jnp.int32)


def choose(decoder: Decoder, hidden: Hidden) -> Int[Array, "..."]:
    """The greedy token. End-of-text is barred, as in Pythia's own evaluation."""
    return _winner(hidden, *_over_bands(decoder, hidden, lambda logits, ids, _: _best(decoder, logits, ids)))


def confirm(
    decoder: Decoder, hidden: Hidden, targets: Int[Array, "..."], rivals: Int[Array, " rival"] | None = None
) -> Int[Array, "..."]:
    """1 where the target is the token that `choose` would give, else 0. It needs only the best of the other logits.

    If only some `rivals` are tried, a 0 still holds and a 1 may not. A close call is then a 1, so that the choice of
    rivals never decides one.
    """
    table, rows, wanted = decoder.unembedding[...], hidden.reshape(-1, hidden.shape[-1]), targets.ravel()
    ends = np.array(decoder.architecture.end_of_text, np.int32)
    ids, others = (np.arange(len(table)), table) if rivals is None else (rivals, table[rivals])
    barred = (ids[:, None] == ends).any(1, keepdims=True)
    with jax.named_scope("unembed"):
        # Masked by arithmetic, the product and its maximum are one kernel on a CPU, and no logit is ever stored.
        # With `where` they are not, and take twice as long.
        logits = jnp.matmul(others, rows.T, precision="highest") - _HUGE * barred
        apart = jnp.abs(ids[:, None].astype(np.float32) - wanted.astype(jnp.float32))
        rival = jnp.minimum(logits, (apart - 0.5) * _HUGE).max(0)
    own = (table[wanted] * rows).sum(1)
    wins = (own > (rival if rivals is None else rival - _CLEAR)) & ~jnp.isin(wanted, ends)
    return jnp.where(jnp.isfinite(own + rival), wins, NOT_FINITE).reshape(targets.shape)


def judge(
    decoder: Decoder, hidden: Hidden, targets: Int[Array, "..."]
) -> tuple[Float[Array, "..."], Int[Array, "..."]]:
    """The targets' loss, over the whole vocabulary, and the greedy token."""

    def summarize(logits: Band, ids: Array, fresh: Array) -> tuple[Array, ...]:
        own = jnp.where(fresh & (ids == targets.ravel()), logits, 0).sum(0)
        top = logits.max(0)
        return own, top, jnp.where(fresh, jnp.exp(logits - top), 0).sum(0), *_best(decoder, logits, ids)

    own, top, mass, peaks, ids = _over_bands(decoder, hidden, summarize)
    # Logits pass 1,000, so the target's is taken off first and a small loss keeps its digits.
    loss = jax.nn.logsumexp(top - own.sum(0), axis=0, b=mass)
    return loss.reshape(targets.shape), _winner(hidden, peaks, ids)
