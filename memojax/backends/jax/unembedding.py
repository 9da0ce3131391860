"""From hidden states to greedy tokens and to the scores of true tokens, as exactly as float32 gives them.

Logits are the largest array of a pass, so they are made for one band of the vocabulary at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.kernels import matmul
from memojax.lm import Sampling, TokenScores

EmbeddingTable = Float[Array, "vocab hidden"]
Hidden = Float[Array, "row hidden"]
Logits = Float[Array, "token row"]
Ids = Int[Array, "token 1"]
Suppressed = tuple[int, ...]  # the tokens that decoding may not choose

NOT_FINITE = -2  # what `choose` gives where the logits are not finite
_HUGE = np.float32(1e30)


class Question(NamedTuple):
    """True tokens to score, with the hidden states from which each is predicted."""

    table: EmbeddingTable
    hidden: Hidden
    targets: Int[Array, " row"]
    suppress_tokens: Suppressed = ()


class RoundedTable(NamedTuple):
    """A table in bfloat16. Its mean row is taken off first, since that is most of a logit and none of a margin."""

    centered: EmbeddingTable
    mean: Float[Array, " hidden"]


@jax.jit
def round_table(table: EmbeddingTable) -> RoundedTable:
    mean = table.mean(0, dtype=jnp.float32)
    return RoundedTable((table - mean).astype(jnp.bfloat16), mean)


def _among(ids: Array, tokens: Suppressed) -> Array:
    return (ids[..., None] == np.array(tokens, np.int32)).any(-1)


def _checked(margins: Array, question: Question) -> Array:
    """Lets a suppressed target lose by an infinite margin, and marks logits that are not finite with NaN."""
    is_suppressed = _among(question.targets, question.suppress_tokens)
    return jnp.where(jnp.isfinite(margins), jnp.where(is_suppressed, -jnp.inf, margins), jnp.nan)


@dataclasses.dataclass(frozen=True)
class Unembedding:
    """The plain form, which a GPU runs."""

    band: int  # logits at a time
    unbanded_rows: int = 0  # For at most so many rows, margins alone are computed in one piece.
    cap: float = 0  # If there is one, logits are squeezed to within this distance of zero.

    def capped(self, logits: Array) -> Array:
        """Applies the model's soft cap. What is not finite stays so, since it marks an overflow."""
        return jnp.where(jnp.isfinite(logits), self.cap * jnp.tanh(logits / self.cap), logits) if self.cap else logits

    def logits(self, table: EmbeddingTable, hidden: Hidden) -> Logits:
        return matmul.in_pieces(hidden, table).T

    def band_size(self, vocab_size: int, rows: int) -> int:
        """Returns how many tokens a band has. All bands are equally long."""
        bands = -(-vocab_size // max(256, self.band // rows))
        return -(-vocab_size // bands)

    def choose(self, table: EmbeddingTable, hidden: Hidden, suppress_tokens: Suppressed) -> Int[Array, " row"]:
        """Returns the greedy token of each row. Of equal logits the lowest id wins."""

        def summarize(logits: Logits, ids: Ids, _: Array) -> tuple[Array, Array]:
            return self._best(jnp.where(_among(ids, suppress_tokens), -jnp.inf, logits), ids)

        peaks, ids = self._over_bands(table, hidden, summarize)
        chosen = jnp.take_along_axis(ids, peaks.argmax(0)[None], axis=0)[0].astype(jnp.int32)
        return jnp.where(jnp.isfinite(hidden).all(-1) & jnp.isfinite(peaks.max(0)), chosen, NOT_FINITE)

    def margins(
        self, question: Question, candidate_ids: Array | None = None, rounded: RoundedTable | None = None
    ) -> TokenScores:
        """Returns only the margins, which takes less time.

        Margins over a few `candidate_ids` are upper bounds. With a `rounded` table they are a little off.
        """
        table, hidden, *_ = question
        if candidate_ids is None and len(hidden) > self.unbanded_rows:
            return TokenScores(self.scores(question, Sampling()).margins)
        with jax.named_scope("unembed"):
            if rounded:
                logits = matmul.narrow(rounded.centered, jax.lax.optimization_barrier(hidden.astype(jnp.bfloat16)))
            else:
                logits = self.logits(table if candidate_ids is None else table[candidate_ids], hidden)
            ids = jnp.arange(len(table)) if candidate_ids is None else candidate_ids
            best_other = self._best_other(logits, ids[:, None], question)
        if rounded:
            best_other += (rounded.mean * hidden).sum(1)
        # The cap keeps the order of logits, so only the best other one needs it.
        return TokenScores(_checked(self._target_logits(question) - self.capped(best_other), question))

    def scores(
        self,
        question: Question,
        sampling: Sampling,
        zscores: bool = False,
        candidate_ids: Array | None = None,
        rounded: RoundedTable | None = None,
    ) -> TokenScores:
        """Returns all scores. With `candidate_ids` the softmax runs over only those, and gives upper bounds.

        Each logit is taken as its gap to the target's, so a loss near zero keeps its digits. The target's own gap is
        zero, and joins the bands as one more band of one token.
        """
        table, hidden, targets, suppress_tokens = question
        temperature, top_k = sampling
        target_logits = self._target_logits(question)

        def summarize(logits: Logits, places: Ids, is_new: Array) -> _Band:
            ids = places if candidate_ids is None else candidate_ids[places]
            gaps = jnp.where(is_new & (ids != targets), logits - target_logits, -_HUGE)
            top = gaps.max(0)
            shifted = jnp.maximum(gaps - top, -1e4) if zscores else gaps - top
            weights = jnp.exp(shifted)
            if top_k:
                sampled = jax.lax.top_k(gaps.T, min(top_k, len(gaps)))[0].T
            else:
                sampled = (weights if temperature == 1 else jnp.exp(shifted / temperature)).sum(0)
            best_allowed = jnp.where(_among(ids, suppress_tokens), -_HUGE, gaps).max(0) if suppress_tokens else top
            moments = [(weights * shifted**power).sum(0) for power in range(3 if zscores else 1)]
            return _Band(top, best_allowed, sampled, moments)

        bands = self._over_bands(table if candidate_ids is None else table[candidate_ids], hidden, summarize, rounded)
        peak = jnp.maximum(bands.top.max(0), 0)
        drops = bands.top - peak
        scales = jnp.exp(drops)
        target_weight = jnp.exp(-peak)
        mass = (scales * bands.moments[0]).sum(0) + target_weight
        if top_k:
            best = jnp.vstack([jnp.zeros_like(peak), jax.lax.collapse(bands.sampled, 0, 2)])
            best = jax.lax.top_k(best.T, min(top_k, len(best)))[0]
            log_probabilities = jnp.where(best[:, -1] > 0, -jnp.inf, -jax.nn.logsumexp(best / temperature, axis=1))
        else:
            sampled_mass = (jnp.exp(drops / temperature) * bands.sampled).sum(0) + jnp.exp(-peak / temperature)
            log_probabilities = -peak / temperature - jnp.log(sampled_mass)
        logprob_zscores = jnp.zeros_like(peak)
        if zscores:  # The bands' moments are moved from their own tops to the common peak.
            drops = jnp.maximum(drops, -1e4)
            zeroth, first, second = bands.moments
            mean = ((scales * (first + drops * zeroth)).sum(0) - target_weight * peak) / mass
            squares = (scales * (second + 2 * drops * first + drops**2 * zeroth)).sum(0)
            variance = (squares + target_weight * peak**2) / mass - mean**2
            logprob_zscores = (-peak - mean) * jax.lax.rsqrt(jnp.maximum(variance, 1e-30))
        margins = _checked(-bands.best_allowed.max(0), question)
        return TokenScores(margins, log_probabilities, peak + jnp.log(mass), logprob_zscores)

    def _target_logits(self, question: Question) -> Array:
        return self.capped((question.table[question.targets] * question.hidden).sum(1))

    def _best(self, logits: Logits, ids: Ids) -> tuple[Array, Array]:
        """Returns the highest logit of each row in this band, and its id."""
        return logits.max(0), ids[0] + logits.argmax(0)

    def _best_other(self, logits: Logits, ids: Ids, question: Question) -> Array:
        """Returns the highest logit that is neither the target's nor a suppressed token's."""
        return jnp.where((ids == question.targets) | _among(ids, question.suppress_tokens), -_HUGE, logits).max(0)

    def _over_bands(
        self,
        table: EmbeddingTable,
        hidden: Hidden,
        summarize: Callable[[Logits, Ids, Array], Any],
        rounded: RoundedTable | None = None,
    ) -> Any:
        """Stacks `summarize(logits, ids, is_new)` of each band. The last band may repeat ids, which are not new."""
        size = self.band_size(len(table), len(hidden))
        if rounded:
            table = rounded.centered
            offsets = (rounded.mean * hidden).sum(1)
            hidden = jax.lax.optimization_barrier(hidden.astype(jnp.bfloat16))

        def one_band(index: Array) -> Any:
            start = jnp.minimum(index * size, len(table) - size)
            ids = start + jnp.arange(size)[:, None]
            if rounded:  # A CPU would widen the whole table to cut a band out of it, unless it sees only integers.
                band = jax.lax.dynamic_slice_in_dim(table.view(jnp.uint16), start, size).view(jnp.bfloat16)
                logits = matmul.narrow(band, hidden) + offsets
            else:
                logits = self.logits(jax.lax.dynamic_slice_in_dim(table, start, size), hidden)
            return summarize(self.capped(logits), ids, ids >= index * size)

        with jax.named_scope("unembed"):
            return jax.lax.map(one_band, jnp.arange(-(-len(table) // size)))


class _Band(NamedTuple):
    """What one band adds to each row's softmax. Its logits are gaps to the target's, and leave the target out."""

    top: Array
    best_allowed: Array  # the highest that is not suppressed
    sampled: Array  # the k highest under top-k sampling, and otherwise the sum of exp((gap - top) / temperature)
    moments: list[Array]  # the sums of exp(gap - top) * (gap - top) ** power, from power 0 on


class CpuUnembedding(Unembedding):
    """The same results, written around what XLA does badly on a CPU."""

    def logits(self, table: EmbeddingTable, hidden: Hidden) -> Logits:
        return jnp.matmul(table.astype(jnp.float32), hidden.T, precision="highest")

    def band_size(self, vocab_size: int, rows: int) -> int:
        """A few rows get one band, since copying bands out of the table would take longer than their product."""
        return vocab_size if rows * vocab_size <= 16 * self.band else super().band_size(vocab_size, rows)

    def _best(self, logits: Logits, ids: Ids) -> tuple[Array, Array]:
        """XLA's argmax is a scalar loop, while a maximum and a minimum down the rows are vectorised."""
        peak = logits.max(0)
        return peak, jnp.where(logits == peak, ids.astype(jnp.float32), jnp.inf).min(0)

    def _best_other(self, logits: Logits, ids: Ids, question: Question) -> Array:
        """With arithmetic masks the product and its maximum become one kernel. With `where` they take twice as long."""
        distances = jnp.abs(ids.astype(jnp.float32) - question.targets.astype(jnp.float32))
        return jnp.minimum(logits - _HUGE * _among(ids, question.suppress_tokens), (distances - 0.5) * _HUGE).max(0)
