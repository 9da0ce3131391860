"""What we ask of the decoder. A pass holds the settings of one compiled program, and runs on one device's batch."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from memojax.backends.jax.tuning import Tuning
from memojax.backends.jax.unembedding import Question, RoundedTable, Suppressed, Unembedding
from memojax.devices import MODEL
from memojax.kernels import matmul
from memojax.lm import Sampling, TokenScores
from memojax.model.attention import Inner
from memojax.model.decoder import Decoder, Knockout, PassSettings

Tokens = Int[Array, "batch position"]
# The lower triangle of each layer's attention, row by row: first the maximum over the heads, then the mean.
PooledAttention = Float[Any, "batch pooling layer cell"]


class Shared(NamedTuple):
    """The arrays that all rows of a pass share. One that is None is not used."""

    candidate_ids: Int[Any, " candidate"] = None  # Only these tokens compete with the true ones.
    knockout: Knockout | None = None
    rounded_table: RoundedTable | None = None


class Scored(NamedTuple):
    scores: TokenScores  # [batch, position], with an axis between the two if a knock-out has several conditions
    attention: PooledAttention = None
    hidden: Float[Any, "batch position hidden"] = None  # With a rounded table, it serves to check the close calls.


class Generated(NamedTuple):
    tokens: Int[Any, "batch step"]
    attention: PooledAttention = None
    log_probability_bounds: Float[Any, "batch step"] = None  # of the true tokens, if any were given


@dataclasses.dataclass(frozen=True)
class Pass:
    length: int  # the tokens of a row
    _: dataclasses.KW_ONLY
    exact: bool = True  # The arithmetic is float32's even in mixed precision.
    batch_divisor: int = 1  # The batch is this many times smaller than a full one, for a pass that few rows reach.

    def full_batch(self, tuning: Tuning) -> int:
        """Returns the rows at which one device is fastest."""
        return max(1, round(tuning.scoring_tokens / self.length))

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Any) -> Any:
        raise NotImplementedError

    def _reading(self, tuning: Tuning, **fields: Any) -> PassSettings:
        return PassSettings(tuning.exact_matmul if self.exact else matmul.narrow, tuning.fence, **fields)


@dataclasses.dataclass(frozen=True)
class Score(Pass):
    """One teacher-forced pass, which scores some tokens of each row. It gives margins, and all scores if `losses`."""

    scored: int  # the tokens of a row that are scored
    suppress_tokens: Suppressed = ()
    losses: bool = False
    attention_from: int | None = None  # Pooled attention is kept from this position on.

    def full_batch(self, tuning: Tuning) -> int:
        return min(tuning.decoding_rows, _power_of_two(tuning.scoring_tokens / self.length))

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Tokens) -> Scored:
        tokens, positions = rows
        reading = self._reading(tuning, knockout=shared.knockout)
        if self.attention_from is None:
            trace = decoder.predict(tokens[:, :-1], reading, positions)
            attention = None
        else:
            trace = decoder.predict(tokens, reading, positions, _pool)
            attention = _cells(_by_layer(trace.kept, 2), self.attention_from)
        targets = jnp.take_along_axis(tokens, positions, axis=1).ravel()
        unembedding = _unembedding(decoder, tuning)

        def score(hidden: Array) -> TokenScores:
            question = Question(decoder.unembedding, hidden.reshape(len(targets), -1), targets, self.suppress_tokens)
            if self.losses:
                scores = unembedding.scores(question, Sampling())
            else:
                scores = unembedding.margins(question, shared.candidate_ids, shared.rounded_table)
            return jax.tree.map(lambda part: part.reshape(positions.shape), scores)

        if trace.hidden.ndim == 3:
            return Scored(score(trace.hidden), attention, trace.hidden if shared.rounded_table else None)
        by_condition = jax.lax.map(score, trace.hidden)
        return Scored(jax.tree.map(lambda part: part.swapaxes(0, 1), by_condition))


class Encode(Pass):
    """The first half of `Score` for rows of prefix trees. It gives each slot's hidden state, for `Unembed`."""

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Array) -> Array:
        tokens, starts, subtree_ends, first_scored = rows
        # Under dynamic scaling, the tokens before the first place count as read at once.
        places = jnp.maximum(jnp.arange(self.length) + 1, first_scored[:, None])
        return decoder.predict(tokens, self._reading(tuning, starts=starts, subtree_ends=subtree_ends), places).hidden


@dataclasses.dataclass(frozen=True)
class Unembed(Pass):
    """The second half of `Score`, for hidden states from any texts. Without a `sampling` it gives only margins."""

    sampling: Sampling | None = None
    zscores: bool = False
    suppress_tokens: Suppressed = ()

    def full_batch(self, tuning: Tuning) -> int:
        return tuning.scoring_tokens // 128

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Array) -> TokenScores:
        hidden, targets = rows
        question = Question(decoder.unembedding, jax.lax.collapse(hidden, 0, 2), targets.ravel(), self.suppress_tokens)
        unembedding = _unembedding(decoder, tuning)
        if self.sampling:
            scores = unembedding.scores(question, self.sampling, self.zscores)
        else:
            scores = unembedding.margins(question)
        return jax.tree.map(lambda part: part.reshape(targets.shape), scores)


@dataclasses.dataclass(frozen=True)
class Generate(Pass):
    """Greedy decoding of up to `room` tokens, after contexts that are padded on the left.

    It must be exact, because one close call would change every token after it. With a `sampling`, it also bounds the
    log-probabilities of true tokens after each context, so that the contexts are read only once for both.
    """

    room: int
    suppress_tokens: Suppressed = ()
    attention_from: int | None = None  # The pooled attention of context and continuation is kept from here on.
    sampling: Sampling | None = None

    def full_batch(self, tuning: Tuning) -> int:
        return min(tuning.decoding_rows, _power_of_two(tuning.decoding_tokens / (self.length + self.room)))

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Array) -> Generated:
        contexts, padding, steps, true_tokens = rows
        unembedding = _unembedding(decoder, tuning)
        hidden, caches, maps = self._prefill(decoder, tuning, contexts, padding)

        def reading_at(slot: int | Array) -> PassSettings:
            return self._reading(tuning, start=slot, starts=padding[:, None])

        bounds = None
        if self.sampling:
            states = hidden
            if self.room > 1:  # Decoding overwrites each of these slots before it reads it, so the caches need no copy.
                later, _, caches = decoder(true_tokens[:, :-1], reading_at(self.length), caches=caches)
                states = jnp.hstack([hidden, later])
            question = Question(decoder.unembedding, jax.lax.collapse(states, 0, 2), true_tokens.ravel())
            scores = unembedding.scores(question, self.sampling, candidate_ids=shared.candidate_ids)
            bounds = scores.log_probabilities.reshape(true_tokens.shape)

        def choose(hidden: Array) -> Int[Array, " batch"]:
            return unembedding.choose(decoder.unembedding, hidden[:, 0], self.suppress_tokens)

        def step(index: Array, carry: Any) -> Any:
            hidden, caches, maps, tokens = carry
            token = choose(hidden)
            slot = self.length + index
            trace = decoder(token[:, None], reading_at(slot), None, self._keep, caches)
            if maps is not None:
                maps = jax.lax.dynamic_update_slice_in_dim(maps, _by_layer(trace.kept, 2), slot, axis=3)
            return trace.hidden, trace.caches, maps, tokens.at[:, index].set(token)

        start = hidden, caches, maps, jnp.zeros((len(padding), self.room), int)
        if self.attention_from is not None:
            *_, maps, tokens = jax.lax.fori_loop(0, self.room, step, start)
            return Generated(tokens, _cells(maps, self.attention_from))
        last = jnp.maximum(steps.max() - 1, 0)  # The last token need not be read.
        hidden, *_, tokens = jax.lax.fori_loop(0, last, step, start)
        return Generated(tokens.at[:, last].set(choose(hidden)), None, bounds)

    def _keep(self, inner: Inner) -> Array | None:
        return None if self.attention_from is None else _pool(inner)

    def _prefill(self, decoder: Decoder, tuning: Tuning, contexts: Tokens, padding: Array) -> Any:
        """Returns the last hidden state, the caches and the pooled attention, with room for the tokens to come."""
        none, more = (0, 0), (0, self.room)

        def keep(inner: Inner) -> Any:
            cache = tuple(jnp.pad(part, (none, none, more, none)) for part in (inner.keys, inner.values))
            return cache, self._keep(inner)

        def read(rows: Tokens, padding: Array) -> Any:
            last = jnp.full((len(rows), 1), self.length - 1)
            trace = decoder(rows, self._reading(tuning, starts=padding[:, None]), last, keep)
            caches, pooled = map(list, zip(*trace.kept, strict=True))
            maps = None if pooled[0] is None else jnp.pad(_by_layer(pooled, 2), (none, none, none, more, more))
            return trace.hidden, caches, maps

        if tuning.prefill_rows is None:
            hidden, caches, maps = read(contexts, padding)
            return hidden, jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), caches), maps
        size = math.gcd(len(contexts), tuning.prefill_rows)
        parts = contexts.reshape(-1, size, self.length), padding.reshape(-1, size)
        hidden, caches, maps = jax.lax.map(lambda part: read(*part), parts)
        hidden, maps = jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), (hidden, maps))
        return hidden, jax.tree.map(lambda part: jax.lax.collapse(part.swapaxes(0, 1), 0, 3), caches), maps


@dataclasses.dataclass(frozen=True)
class Inspect(Pass):
    """All the `logits` of a row, or every head's `attention` or `scores`. They are large, so rows go one at a time."""

    what: str

    def full_batch(self, tuning: Tuning) -> int:
        return 1

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Tokens) -> Array:
        (tokens,) = rows
        reading = self._reading(tuning)
        if self.what == "logits":
            logits = tuning.exact_matmul(decoder(tokens, reading).hidden, decoder.unembedding)
            return _unembedding(decoder, tuning).capped(logits)
        kept = decoder(tokens, reading, keep=lambda inner: getattr(inner, self.what)).kept
        return jax.lax.all_gather(_by_layer(kept, 1), MODEL, axis=2, tiled=True)


def _power_of_two(rows: float) -> int:
    """Rounds a batch to a power of two, which divides the blocks in which callers hand over their rows."""
    return 2 ** max(0, round(math.log2(rows)))


def _unembedding(decoder: Decoder, tuning: Tuning) -> Unembedding:
    return dataclasses.replace(tuning.unembedding, cap=decoder.architecture.logit_cap)


def _pool(inner: Inner) -> Float[Array, "batch pooling query key"]:
    """Returns the maximum and the mean of one layer's attention over its heads, which may lie on several devices."""
    highest = jax.lax.pmax(inner.attention.max(1), MODEL)
    mean = jax.lax.psum(inner.attention.sum(1), MODEL) / (inner.attention.shape[1] * jax.lax.axis_size(MODEL))
    return jnp.stack([highest, mean], axis=1).astype(jnp.float16)


def _by_layer(stacks: list[Array], axis: int) -> Array:
    """Joins what was kept of each stack of layers, and moves the layers to this axis."""
    return jnp.moveaxis(jnp.concatenate(stacks), 0, axis)


def _cells(maps: Float[Array, "batch pooling layer query key"], first: int) -> PooledAttention:
    """Keeps the lower triangle, without the rows and columns before `first`."""
    return jnp.concatenate([maps[..., query, first : query + 1] for query in range(first, maps.shape[-1])], axis=-1)
