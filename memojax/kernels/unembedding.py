"""From hidden states to tokens, margins and losses, as exactly as float32 gives them unless they are called rough.

Logits are the largest array of a pass, so they are made for one band of the vocabulary at a time. A token's *margin* is
its logit less the best logit of the other tokens that decoding may choose. It is positive for the greedy token alone.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.kernels import products

Table = Float[Array, "vocab width"]
Hidden = Float[Array, "row width"]
Logits = Float[Array, "token row"]
Ids = Int[Array, "token 1"]
Targets = Int[Array, " row"]
ByRow = Float[Array, " row"]
Barred = tuple[int, ...]  # the tokens that decoding may not choose

NOT_FINITE = -1  # what `choose` gives where the logits are not finite
_HUGE = np.float32(1e30)
_UNBANDED_ROWS = 1536


class Sampling(NamedTuple):
    """How a user draws tokens from the model."""

    temperature: float = 1
    top_k: int | None = None


class Odds(NamedTuple):
    """What the model makes of some true tokens, each given all before it."""

    margins: Any
    log_probabilities: Any  # under the sampling that was asked for
    losses: Any  # These are the negative log-probabilities at temperature 1, over the whole vocabulary.
    surprises: Any  # how many standard deviations the log-probability lies above its mean at that place, if asked


class RoughTable(NamedTuple):
    """A table in bfloat16. Its mean row is taken off first, since that is most of a logit and none of a margin."""

    rounded: Float[Any, "vocab width"]
    mean: Float[Any, " width"]


@jax.jit
def rough_table(table: Table) -> RoughTable:
    return RoughTable((table - table.mean(0)).astype(jnp.bfloat16), table.mean(0))


def _among(ids: Array, barred: Barred) -> Array:
    return (ids[..., None] == np.array(barred, np.int32)).any(-1)


def _margins(own: ByRow, rival: ByRow, targets: Targets, barred: Barred) -> ByRow:
    """A barred target loses by an infinite margin, and NaN marks logits that are not finite."""
    return jnp.where(
        jnp.isfinite(own) & (rival < jnp.inf), jnp.where(_among(targets, barred), -jnp.inf, own - rival), jnp.nan
    )


@dataclasses.dataclass(frozen=True)
class Unembedding:
    """The plain form, which a GPU runs."""

    band: int  # logits at a time
    cap: float = 0  # If there is one, logits are squeezed to within this distance of zero.

    def capped(self, logits: Array) -> Array:
        """What is not finite stays so, since it marks an overflow or the lack of a rival."""
        return jnp.where(jnp.isfinite(logits), self.cap * jnp.tanh(logits / self.cap), logits) if self.cap else logits

    def logits(self, table: Table, hidden: Hidden) -> Logits:
        return products.in_pieces(hidden, table).T

    def band_size(self, vocab: int, rows: int) -> int:
        """Returns how many tokens a band has. All bands are equally long."""
        return -(-vocab // -(-vocab // max(256, self.band // rows)))

    def choose(self, table: Table, hidden: Hidden, barred: Barred) -> Targets:
        """Returns the greedy token of each row. Of equal logits the lowest id wins."""

        def summarize(logits: Logits, ids: Ids, _: Array) -> tuple[Array, Array]:
            return self._best(jnp.where(_among(ids, barred), -jnp.inf, logits), ids)

        peaks, ids = self._over_bands(table, hidden, summarize)
        chosen = jnp.take_along_axis(ids, peaks.argmax(0)[None], axis=0)[0].astype(jnp.int32)
        return jnp.where(jnp.isfinite(hidden).all(-1) & jnp.isfinite(peaks.max(0)), chosen, NOT_FINITE)

    def judge(self, table: Table, hidden: Hidden, targets: Targets, barred: Barred) -> tuple[ByRow, ByRow]:
        """Returns each target's margin, and its loss over the whole vocabulary, barred tokens included."""

        def summarize(logits: Logits, ids: Ids, fresh: Array) -> tuple[Array, ...]:
            own = jnp.where(fresh & (ids == targets), logits, 0).sum(0)
            rival = jnp.where((ids == targets) | _among(ids, barred), -jnp.inf, logits).max(0)
            top = logits.max(0)
            return own, rival, top, jnp.where(fresh, jnp.exp(logits - top), 0).sum(0)

        own, rival, top, mass = self._over_bands(table, hidden, summarize)
        # Logits pass 1,000, so the target's is taken off first and a small loss keeps its digits.
        losses = jax.nn.logsumexp(top - own.sum(0), axis=0, b=mass)
        return _margins(own.sum(0), rival.max(0), targets, barred), losses

    def margins(self, table: Table, hidden: Hidden, targets: Targets, barred: Barred) -> ByRow:
        return self.judge(table, hidden, targets, barred)[0]

    def margins_against(
        self, rivals: Int[Array, " rival"] | None, table: Table, hidden: Hidden, targets: Targets, barred: Barred
    ) -> ByRow:
        """Returns the margins over only these tokens, which are at least the true margins. None means all tokens."""
        ids, others = (jnp.arange(len(table)), table) if rivals is None else (rivals, table[rivals])
        with jax.named_scope("unembed"):
            rival = self._best_other(self.logits(others, hidden), ids[:, None], targets, barred)
        # The cap keeps the order of logits, so only the best rival needs it.
        return _margins(self.capped((table[targets] * hidden).sum(1)), self.capped(rival), targets, barred)

    def rough_margins(self, rough: RoughTable, table: Table, hidden: Hidden, targets: Targets, barred: Barred) -> ByRow:
        """Returns the margins with the rivals' logits in bfloat16. The caller must measure how far that moves them."""
        if len(hidden) > _UNBANDED_ROWS:  # A CPU would widen each band before it multiplies.
            return self.margins(table, hidden, targets, barred)
        with jax.named_scope("unembed"):
            logits = products.narrow(rough.rounded, jax.lax.optimization_barrier(hidden.astype(jnp.bfloat16)))
            rival = self._best_other(logits, jnp.arange(len(table))[:, None], targets, barred)
        own, shift = (table[targets] * hidden).sum(1), (rough.mean * hidden).sum(1)
        return _margins(self.capped(own), self.capped(rival + shift), targets, barred)

    def odds(
        self, table: Table, hidden: Hidden, targets: Targets, sampling: Sampling, moments: bool, rivals: Array | None
    ) -> Odds:
        """With `rivals`, the softmax runs over only those tokens and the target, so probabilities are upper bounds.

        Each logit is taken as its gap to the target's, so a loss near zero keeps its digits.
        """
        own, (heat, top_k) = self.capped((table[targets] * hidden).sum(1)), sampling

        def summarize(logits: Logits, ids: Ids, fresh: Array) -> dict[str, Array]:
            gaps = jnp.where(fresh & ((ids if rivals is None else rivals[ids]) != targets), logits - own, -_HUGE)
            shifted = gaps - (top := gaps.max(0))
            found = {"top": top, "mass": (weights := jnp.exp(shifted)).sum(0)}
            if moments:
                small = jnp.maximum(shifted, -1e4)
                found |= {"first": (weights * small).sum(0), "second": (weights * small * small).sum(0)}
            if top_k:
                return found | {"best": jax.lax.top_k(gaps.T, min(top_k, len(gaps)))[0].T}
            return found | {"heated": found["mass"] if heat == 1 else jnp.exp(shifted / heat).sum(0)}

        bands = self._over_bands(table if rivals is None else table[rivals], hidden, summarize)
        rival = bands["top"].max(0)
        drops = bands["top"] - (peak := jnp.maximum(rival, 0))
        scales, own_weight = jnp.exp(drops), jnp.exp(-peak)
        mass = (scales * bands["mass"]).sum(0) + own_weight
        if top_k:
            best = jnp.vstack([jnp.zeros_like(own), jax.lax.collapse(bands["best"], 0, 2)])
            best = jax.lax.top_k(best.T, min(top_k, len(best)))[0]
            sampled = jnp.where(best[:, -1] > 0, -jnp.inf, -jax.nn.logsumexp(best / heat, axis=1))
        else:
            sampled = -peak / heat - jnp.log((jnp.exp(drops / heat) * bands["heated"]).sum(0) + jnp.exp(-peak / heat))
        surprises = jnp.zeros_like(own)
        if moments:
            drops, first = jnp.maximum(drops, -1e4), bands["first"]
            mean = ((scales * (first + drops * bands["mass"])).sum(0) - own_weight * peak) / mass
            squares = (scales * (bands["second"] + 2 * drops * first + drops**2 * bands["mass"])).sum(0)
            variance = (squares + own_weight * peak**2) / mass - mean**2
            surprises = (-peak - mean) * jax.lax.rsqrt(jnp.maximum(variance, 1e-30))
        return Odds(-rival, sampled, peak + jnp.log(mass), surprises)

    def _best(self, logits: Logits, ids: Ids) -> tuple[Array, Array]:
        return logits.max(0), ids[0] + logits.argmax(0)

    def _best_other(self, logits: Logits, ids: Ids, targets: Targets, barred: Barred) -> ByRow:
        return jnp.where((ids == targets) | _among(ids, barred), -jnp.inf, logits).max(0)

    def _over_bands(self, table: Table, hidden: Hidden, summarize: Callable[[Logits, Ids, Array], Any]) -> Any:
        """Calls `summarize(logits, ids, fresh)` for each band. Ids that the band before had too are not `fresh`."""
        vocab, size = len(table), self.band_size(len(table), len(hidden))

        def one(index: Array) -> Any:
            start = jnp.minimum(index * size, vocab - size)
            ids = start + jnp.arange(size)[:, None]
            band = jax.lax.dynamic_slice_in_dim(table, start, size)
            return summarize(self.capped(self.logits(band, hidden)), ids, ids >= index * size)

        with jax.named_scope("unembed"):
            return jax.lax.map(one, jnp.arange(-(-vocab // size)))


class CpuUnembedding(Unembedding):
    """The same results, written around what XLA does badly on a CPU."""

    def logits(self, table: Table, hidden: Hidden) -> Logits:
        return jnp.matmul(table.astype(jnp.float32), hidden.T, precision="highest")

    def band_size(self, vocab: int, rows: int) -> int:
        """A band is copied out of the table, which for a few rows would take longer than their product."""
        return vocab if rows * vocab <= 16 * self.band else super().band_size(vocab, rows)

    def margins(self, table: Table, hidden: Hidden, targets: Targets, barred: Barred) -> ByRow:
        """A usual batch needs no bands. For a long row, XLA may set aside room for all the logits."""
        if len(hidden) > _UNBANDED_ROWS:
            return super().margins(table, hidden, targets, barred)
        return self.margins_against(None, table, hidden, targets, barred)

    def _best(self, logits: Logits, ids: Ids) -> tuple[Array, Array]:
        """XLA's argmax is a scalar loop, while a maximum and a minimum down the rows are vectorised."""
        peak = logits.max(0)
        return peak, jnp.where(logits == peak, ids.astype(jnp.float32), jnp.inf).min(0)

    def _best_other(self, logits: Logits, ids: Ids, targets: Targets, barred: Barred) -> ByRow:
        """With arithmetic masks the product and its maximum become one kernel. With `where` they take twice as long."""
        apart = jnp.abs(ids.astype(jnp.float32) - targets.astype(jnp.float32))
        return jnp.minimum(logits - _HUGE * _among(ids, barred), (apart - 0.5) * _HUGE).max(0)
