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
from memojax.model import tree_attention
from memojax.model.attention import Inner
from memojax.model.block import Knockout, PassSettings
from memojax.model.decoder import Decoder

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

    def reading(self, tuning: Tuning, **fields: Any) -> PassSettings:
        return PassSettings(tuning.exact_matmul if self.exact else matmul.narrow, tuning.fence, **fields)

    def reading_trees(self, tuning: Tuning, positions: Array, subtree_ends: Array) -> PassSettings:
        trees = tree_attention.plan_trees(subtree_ends, tuning.attention_block)
        return self.reading(tuning, positions=positions, trees=trees)

    def unembedding(self, decoder: Decoder, tuning: Tuning) -> Unembedding:
        return dataclasses.replace(tuning.unembedding, cap=decoder.architecture.logit_cap)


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
        reading = self.reading(tuning, knockout=shared.knockout)
        if self.attention_from is None:
            trace = decoder.predict(tokens[:, :-1], reading, positions)
            attention = None
        else:
            trace = decoder.predict(tokens, reading, positions, _pool)
            attention = _cells(_by_layer(trace.kept, 2), self.attention_from)
        targets = jnp.take_along_axis(tokens, positions, axis=1).ravel()
        unembedding = self.unembedding(decoder, tuning)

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

    def full_batch(self, tuning: Tuning) -> int:
        """In 16 bits a GPU is so quick that copying each matrix out of its stack counts, so it takes more rows."""
        return super().full_batch(tuning) * (4 if tuning.fused_attention and not self.exact else 1)

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Array) -> Array:
        tokens, positions, subtree_ends, first_scored = rows
        reading = self.reading_trees(tuning, positions, subtree_ends)
        if tree_attention.shares_prefixes(decoder.architecture):
            if not self.exact and tuning.fused_attention and tree_attention.can_fuse(decoder.architecture):
                reading = reading._replace(attend_in_trees=tuning.fused_attention, matmul=matmul.in_16_bits)
            return decoder(tokens, reading).hidden
        # A row is one text here. Under dynamic scaling, the tokens before the first place count as read at once.
        places = jnp.maximum(jnp.arange(self.length) + 1, first_scored[:, None])
        return decoder.predict(tokens, self.reading(tuning), places).hidden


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
        unembedding = self.unembedding(decoder, tuning)
        if self.sampling:
            scores = unembedding.scores(question, self.sampling, self.zscores, rounded=shared.rounded_table)
        else:
            scores = unembedding.margins(question)
        return jax.tree.map(lambda part: part.reshape(targets.shape), scores)


@dataclasses.dataclass(frozen=True)
class Generate(Pass):
    """Greedy decoding of `room` tokens after contexts of one length, with the pooled attention of both.

    It must be exact, because one close call would change every token after it.
    """

    room: int
    suppress_tokens: Suppressed = ()
    attention_from: int = 0  # Pooled attention is kept from this position on.

    def full_batch(self, tuning: Tuning) -> int:
        return min(tuning.decoding_rows, _power_of_two(tuning.decoding_tokens / (self.length + self.room)))

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Tokens) -> Generated:
        contexts = rows[0]
        unembedding = self.unembedding(decoder, tuning)

        def step(index: Array, carry: Any) -> Any:
            hidden, caches, maps, tokens = carry
            token = unembedding.choose(decoder.unembedding, hidden[:, 0], self.suppress_tokens)
            slot = self.length + index
            trace = decoder(token[:, None], self.reading(tuning, positions=slot.reshape(1, 1)), None, _pool, caches)
            maps = jax.lax.dynamic_update_slice_in_dim(maps, _by_layer(trace.kept, 2), slot, axis=3)
            return trace.hidden, trace.caches, maps, tokens.at[:, index].set(token)

        start = *self._prefill(decoder, tuning, contexts), jnp.zeros((len(contexts), self.room), int)
        *_, maps, tokens = jax.lax.fori_loop(0, self.room, step, start)
        return Generated(tokens, _cells(maps, self.attention_from))

    def _prefill(self, decoder: Decoder, tuning: Tuning, contexts: Tokens) -> Any:
        """Returns the last hidden state, the caches and the pooled attention, with room for the tokens to come."""
        none, more = (0, 0), (0, self.room)

        def keep(inner: Inner) -> Any:
            cache = tuple(jnp.pad(part, (none, none, more, none)) for part in (inner.keys, inner.values))
            return cache, _pool(inner)

        def read(rows: Tokens) -> Any:
            trace = decoder(rows, self.reading(tuning), jnp.full((len(rows), 1), self.length - 1), keep)
            caches, pooled = map(list, zip(*trace.kept, strict=True))
            return trace.hidden, caches, jnp.pad(_by_layer(pooled, 2), (none, none, none, more, more))

        if tuning.prefill_rows is None:
            hidden, caches, maps = read(contexts)
            return hidden, jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), caches), maps
        size = math.gcd(len(contexts), tuning.prefill_rows)
        hidden, caches, maps = jax.lax.map(read, contexts.reshape(-1, size, self.length))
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
        reading = self.reading(tuning)
        if self.what == "logits":
            logits = tuning.exact_matmul(decoder(tokens, reading).hidden, decoder.unembedding)
            return self.unembedding(decoder, tuning).capped(logits)
        kept = decoder(tokens, reading, keep=lambda inner: getattr(inner, self.what)).kept
        return jax.lax.all_gather(_by_layer(kept, 1), MODEL, axis=2, tiled=True)


def _power_of_two(rows: float) -> int:
    """Rounds a batch to a power of two, which divides the blocks in which callers hand over their rows."""
    return 2 ** max(0, round(math.log2(rows)))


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
