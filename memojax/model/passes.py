"""What we ask of the decoder. A pass is a record of all that shapes one compiled program, over one device's batch."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.devices import MODEL
from memojax.kernels import products
from memojax.kernels.tuning import Tuning
from memojax.kernels.unembedding import Odds, RoughTable, Sampling, Unembedding
from memojax.model.architecture import Architecture
from memojax.model.attention import Inner
from memojax.model.decoder import Decoder, Knockout, Reading

Tokens = Int[Array, "batch position"]
Pooled = Float[Array, "batch pooling layer query key"]
# The lower triangle of each layer's map, row by row: first the maximum over the heads, then the mean.
Cells = Float[Any, "batch pooling layer cell"]


class Scores(NamedTuple):
    """What the model makes of some true tokens, each given all before it. What was not asked for is None."""

    # A token's logit less the best other one. It is positive if the token is the greedy one, and NaN after an overflow.
    margins: Float[Any, "batch *condition place"]  # The conditions are those of a `Knockout`.
    losses: Float[Any, "batch *condition place"] = None  # in nats
    attention: Cells = None


class Generated(NamedTuple):
    tokens: Int[Any, "batch step"]
    attention: Cells = None
    ceilings: Float[Any, "batch step"] = None  # upper bounds on the log-probabilities of the tokens that were tried


def _ids(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _reading(tuning: Tuning, exact: bool = True, **fields: Any) -> Reading:
    return Reading(tuning.exact_product if exact else products.narrow, tuning.fence, **fields)


def _unembedding(decoder: Decoder, tuning: Tuning) -> Unembedding:
    return dataclasses.replace(tuning.unembedding, cap=decoder.architecture.logit_cap)


def _pool(inner: Inner, heads: int) -> Float[Array, "batch pooling query key"]:
    most, total = jax.lax.pmax(inner.attention.max(1), MODEL), jax.lax.psum(inner.attention.sum(1), MODEL)
    return jnp.stack([most, total / heads], axis=1).astype(jnp.float16)


def _by_layer(stacks: list[Array], axis: int) -> Array:
    return jnp.moveaxis(jnp.concatenate(stacks), 0, axis)


def _cells(maps: Pooled, first: int) -> Cells:
    """Keeps the lower triangle, without the rows and columns before `first`."""
    return jnp.concatenate([maps[..., query, first : query + 1] for query in range(first, maps.shape[-1])], axis=-1)


@dataclasses.dataclass(frozen=True)
class Score:
    """One teacher-forced pass over rows of `length` tokens, which judges `places` tokens of each."""

    length: int
    places: int
    barred: tuple[int, ...] = ()  # Decoding may not choose these tokens.
    exact: bool = False  # The arithmetic is float32's even in mixed precision.
    rivals: int = 0  # If there are any, margins are taken over only this many tokens.
    rough: bool = False  # The margins come from a `RoughTable`, and with them the hidden states for `Judge`.
    losses: bool = False
    knockout: tuple[int, ...] | None = None  # the shape of its mask of heads
    attention_from: int | None = None  # Pooled attention is kept from this position on.
    thin: int = 1  # The batch is this many times smaller than a full one, for a pass that few rows reach.

    def full_batch(self, tuning: Tuning) -> int:
        """A power of two divides the blocks in which callers hand over their rows."""
        return min(tuning.decoding_rows, 2 ** max(0, round(math.log2(tuning.scoring_tokens / self.length))))

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        """Returns the shapes of the arguments that have a row for each sequence, and of those that all rows share."""
        heads, keep_bias = (jax.ShapeDtypeStruct(shape, bool) for shape in (self.knockout or (), ()))
        knockout = Knockout(heads, keep_bias, _ids()) if self.knockout else None
        table = jax.ShapeDtypeStruct((architecture.vocab, architecture.width), jnp.bfloat16)
        rough = RoughTable(table, jax.ShapeDtypeStruct(table.shape[1:], np.float32)) if self.rough else None
        rivals = _ids(self.rivals) if self.rivals else None
        return (_ids(rows, self.length), _ids(rows, self.places)), (rivals, knockout, rough)

    def __call__(self, decoder: Decoder, tuning: Tuning, tokens: Tokens, places: Tokens, *shared: Any) -> Any:
        (rivals, knockout, rough), first, heads = shared, self.attention_from, decoder.architecture.heads
        reading = _reading(tuning, self.exact, knockout=knockout)
        if first is None:
            trace, attention = decoder.predict(tokens[:, :-1], reading, places), None
        else:
            trace = decoder.predict(tokens, reading, places, lambda inner: _pool(inner, heads))
            attention = _cells(_by_layer(trace.kept, 2), first)
        targets, unembedding = jnp.take_along_axis(tokens, places, axis=1).ravel(), _unembedding(decoder, tuning)

        def judge(hidden: Array) -> tuple[Array, Array | None]:
            question = decoder.unembedding, hidden.reshape(len(targets), -1), targets, self.barred
            found: tuple[Array, Array | None]
            if self.losses:
                found = unembedding.judge(*question)
            elif self.rivals:
                found = unembedding.margins_against(rivals, *question), None
            else:
                found = unembedding.rough_margins(rough, *question) if rough else unembedding.margins(*question), None
            return jax.tree.map(lambda part: part.reshape(places.shape), found)

        if trace.hidden.ndim == 3:
            scores = Scores(*judge(trace.hidden), attention)
            return (scores, trace.hidden) if rough else scores
        return Scores(*jax.tree.map(lambda part: part.swapaxes(0, 1), jax.lax.map(judge, trace.hidden)))


@dataclasses.dataclass(frozen=True)
class Judge:
    """Gives float32's margins of single tokens from their hidden states, one to a row."""

    barred: tuple[int, ...]
    length: int = 1
    thin: int = 1

    def full_batch(self, tuning: Tuning) -> int:
        return tuning.scoring_tokens // 8

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (jax.ShapeDtypeStruct((rows, architecture.width), np.float32), _ids(rows)), ()

    def __call__(self, decoder: Decoder, tuning: Tuning, hidden: Array, targets: Array) -> Array:
        return _unembedding(decoder, tuning).margins(decoder.unembedding, hidden, targets, self.barred)


@dataclasses.dataclass(frozen=True)
class Generate:
    """Greedy decoding of up to `room` tokens, after contexts that are padded on the left to `length`.

    It always has float32's arithmetic, because one close call would change every token after it.
    """

    length: int
    room: int
    barred: tuple[int, ...] = ()
    attention_from: int | None = None  # The pooled attention of context and continuation is kept from here on.
    thin: int = 1

    def full_batch(self, tuning: Tuning) -> int:
        fitting = 2 ** max(0, round(math.log2(tuning.decoding_tokens / (self.length + self.room))))
        return min(tuning.decoding_rows, fitting)

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (_ids(rows, self.length), _ids(rows), _ids(rows)), ()

    def __call__(self, decoder: Decoder, tuning: Tuning, contexts: Tokens, padding: Array, steps: Array) -> Generated:
        return self._decode(decoder, tuning, self._prefill(decoder, tuning, contexts, padding), padding, steps)

    def _keep(self, decoder: Decoder, inner: Inner) -> Any:
        return None if self.attention_from is None else _pool(inner, decoder.architecture.heads)

    def _decode(self, decoder: Decoder, tuning: Tuning, read: tuple, padding: Array, steps: Array) -> Generated:
        """The loop ends once the row that asks for the most `steps` has them."""
        keep = functools.partial(self._keep, decoder)

        def choose(hidden: Array) -> Int[Array, " batch"]:
            return _unembedding(decoder, tuning).choose(decoder.unembedding, hidden[:, 0], self.barred)

        def step(index: Array, carry: Any) -> Any:
            hidden, caches, maps, tokens = carry
            token, slot = choose(hidden), self.length + index
            trace = decoder(token[:, None], _reading(tuning, start=slot, starts=padding[:, None]), None, keep, caches)
            if maps is not None:
                maps = jax.lax.dynamic_update_slice_in_dim(maps, _by_layer(trace.kept, 2), slot, axis=3)
            return trace.hidden, trace.caches, maps, tokens.at[:, index].set(token)

        start = *read, jnp.zeros((len(padding), self.room), int)
        if self.attention_from is not None:
            *_, maps, tokens = jax.lax.fori_loop(0, self.room, step, start)
            return Generated(tokens, _cells(maps, self.attention_from))
        last = jnp.maximum(steps.max() - 1, 0)  # The last token need not be read.
        hidden, *_, tokens = jax.lax.fori_loop(0, last, step, start)
        return Generated(tokens.at[:, last].set(choose(hidden)))

    def _prefill(self, decoder: Decoder, tuning: Tuning, contexts: Tokens, padding: Array) -> Any:
        """Returns the last hidden state, the caches and the pooled maps, with room for the tokens to come."""
        none, more = (0, 0), (0, self.room)

        def keep_more(inner: Inner) -> Any:
            return tuple(jnp.pad(part, (none, none, more, none)) for part in (inner.keys, inner.values)), self._keep(
                decoder, inner
            )

        def read(rows: Tokens, padding: Array) -> Any:
            last = jnp.full((len(rows), 1), self.length - 1)
            trace = decoder(rows, _reading(tuning, starts=padding[:, None]), last, keep_more)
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
class GenerateAndTry(Generate):
    """Also reads given tokens after each context, and bounds their probabilities. The contexts are read only once."""

    sampling: Sampling = Sampling()  # noqa: RUF009
    rivals: int = 0

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (*super().arguments(rows, architecture)[0], _ids(rows, self.room)), (_ids(self.rivals),)

    def __call__(self, decoder: Decoder, tuning: Tuning, contexts: Tokens, padding: Array, *more: Array) -> Generated:
        (steps, tried, rivals), read = more, self._prefill(decoder, tuning, contexts, padding)
        hidden = read[0]
        if self.room > 1:
            reading = _reading(tuning, start=self.length, starts=padding[:, None])
            trace = decoder(tried[:, :-1], reading, caches=read[1])
            # Decoding overwrites each of these slots before it reads it, so the caches need no copy.
            hidden, read = jnp.hstack([hidden, trace.hidden]), (read[0], trace.caches, read[2])
        question = decoder.unembedding, jax.lax.collapse(hidden, 0, 2), tried.ravel(), self.sampling, False, rivals
        ceilings = _unembedding(decoder, tuning).odds(*question).log_probabilities.reshape(tried.shape)
        return self._decode(decoder, tuning, read, padding, steps)._replace(ceilings=ceilings)


@dataclasses.dataclass(frozen=True)
class Read:
    """A teacher-forced pass in float32's arithmetic, which stops before the unembedding. `Weigh` goes on from it.

    A row may hold several texts, and `starts` gives each token the place at which its own begins.
    """

    length: int
    thin: int = 1

    def full_batch(self, tuning: Tuning) -> int:
        return max(1, round(tuning.scoring_tokens / self.length))

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (_ids(rows, self.length),) * 3, ()

    def __call__(self, decoder: Decoder, tuning: Tuning, tokens: Tokens, starts: Tokens, places: Tokens) -> Array:
        return decoder.predict(tokens, _reading(tuning, starts=starts), places).hidden


@dataclasses.dataclass(frozen=True)
class Weigh:
    """Gives the odds of true tokens from their hidden states, which come from any sequences, `length` to a row."""

    sampling: Sampling
    moments: bool
    length: int = 64
    thin: int = 1

    def full_batch(self, tuning: Tuning) -> int:
        return tuning.scoring_tokens // (2 * self.length)

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (jax.ShapeDtypeStruct((rows, self.length, architecture.width), np.float32), _ids(rows, self.length)), ()

    def __call__(self, decoder: Decoder, tuning: Tuning, hidden: Array, targets: Tokens) -> Odds:
        question = decoder.unembedding, jax.lax.collapse(hidden, 0, 2), targets.ravel(), self.sampling, self.moments
        return Odds(*(part.reshape(targets.shape) for part in _unembedding(decoder, tuning).odds(*question, None)))


@dataclasses.dataclass(frozen=True)
class Inspect:
    """All the `logits` of a row, or every head's `attention` or `scores`. They are large, so rows go one at a time."""

    length: int
    what: str
    exact: bool = False
    thin: int = 1

    def full_batch(self, tuning: Tuning) -> int:
        return 1

    def arguments(self, rows: int, architecture: Architecture) -> tuple[tuple, tuple]:
        return (_ids(rows, self.length),), ()

    def __call__(self, decoder: Decoder, tuning: Tuning, tokens: Tokens) -> Array:
        reading = _reading(tuning, self.exact)
        if self.what == "logits":
            logits = tuning.exact_product(decoder(tokens, reading).hidden, decoder.unembedding)
            return _unembedding(decoder, tuning).capped(logits)
        kept = decoder(tokens, reading, keep=lambda inner: getattr(inner, self.what)).kept
        return jax.lax.all_gather(_by_layer(kept, 1), MODEL, axis=2, tiled=True)


Pass = Score | Judge | Generate | Read | Weigh | Inspect
