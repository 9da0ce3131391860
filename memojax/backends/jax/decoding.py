"""Greedy decoding of many contexts in one program, which drops each as soon as it has ended or failed.

The contexts come in rows of prefix trees, so a prefix that they share is read once. Those that are being continued
stand in a pool of fixed size. Whenever enough of them have left it, the next row is read and takes their places.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from memojax.backends.jax.packing import Packed, fill_rows, in_order, packed
from memojax.backends.jax.passes import Pass, Shared
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import Sequences, round_up
from memojax.backends.jax.tuning import Tuning
from memojax.backends.jax.unembedding import Question, Suppressed
from memojax.lm import NO_TOKEN, Counts, Sampling
from memojax.model.block import Cache
from memojax.model.decoder import Decoder
from memojax.model.tree_attention import shares_prefixes

BOUNDED = 7  # The first so many true tokens show that most texts are far too unlikely to be sampled.
_MOST_IN_A_ROW = 32
_ROWS_A_BATCH = 32  # The pool runs empty once in each batch.
_LAST_SHARE = 8  # The last few contexts of a batch go on in a pool that is this many times smaller.


class Orders(NamedTuple):
    """What is to be written after each context. In a pass these have axes for the row and the place in it."""

    steps: Int[Any, "*context"]  # the most tokens to write
    true_tokens: Int[Any, "*context step"]
    max_errors: Int[Any, "*context"]  # Decoding ends once more tokens than this differ from the true ones.


class Decoded(NamedTuple):
    tokens: Int[Any, "*context step"]  # with `NO_TOKEN` after the last that was written
    log_probability_bounds: Float[Any, "*context"]  # of the true tokens, or 0 without a sampling


class _Member(NamedTuple):
    """The state of each place in the pool."""

    is_running: Bool[Array, " place"]
    context: Int[Array, " place"]  # its number in the batch
    token: Int[Array, " place"]  # the one to read next
    position: Int[Array, " place"]
    written: Int[Array, " place"]
    errors: Int[Array, " place"]


class _State(NamedTuple):
    pool: _Member
    caches: list[Cache]
    decoded: Decoded


@dataclasses.dataclass(frozen=True)
class Decode(Pass):
    """It must be exact, because one close call would change every token after it."""

    slots: int  # in each context's cache
    contexts: int  # the most in a row
    pool: int
    suppress_tokens: Suppressed = ()
    stop_ids: tuple[int, ...] = ()
    sampling: Sampling | None = None  # With this, the true tokens' log-probabilities are bounded too.

    def full_batch(self, tuning: Tuning) -> int:
        return _ROWS_A_BATCH

    def __call__(self, decoder: Decoder, tuning: Tuning, shared: Shared, *rows: Any) -> Decoded:
        """`paths` has the slots of each context in its row, and then those of its first true tokens."""
        paths, trees, lengths, orders = rows
        # A batch that had to shrink to fit the device gets a pool that is as much smaller.
        size = max(self.contexts, self.pool * len(lengths) // _ROWS_A_BATCH)
        few = size // _LAST_SHARE
        rows_in_use = (jnp.arange(1, len(lengths) + 1) * orders.steps.any(1)).max()
        flat_orders = jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), orders)

        def decode_until(most_running: Any, state: _State) -> _State:
            return jax.lax.while_loop(
                lambda state: state.pool.is_running.sum() > most_running,
                lambda state: self._step(decoder, tuning, flat_orders, state),
                state,
            )

        def admit_and_decode(row: Array, state: _State) -> _State:
            own = jax.tree.map(lambda part: part[row], (trees, paths, lengths, orders))
            state = self._admit(decoder, tuning, shared, state, row * self.contexts + jnp.arange(self.contexts), *own)
            return decode_until(jnp.where(row + 1 < rows_in_use, size - self.contexts, few), state)

        numbers = jnp.zeros(size, int)
        nobody = _Member(numbers > 0, numbers, numbers, numbers, numbers, numbers)
        nothing = Decoded(jnp.full((lengths.size, self.slots), NO_TOKEN), jnp.zeros(lengths.size))
        state = _State(nobody, decoder.empty_caches(size, self.slots), nothing)
        state = jax.lax.fori_loop(0, rows_in_use, admit_and_decode, state)
        if few:
            places = state.pool.is_running.argsort()[-few:]
            caches = jax.tree.map(lambda part: part[_in_each_layer(places, part, size)], state.caches)
            state = decode_until(0, _State(jax.tree.map(lambda part: part[places], state.pool), caches, state.decoded))
        return jax.tree.map(lambda part: part.reshape(*lengths.shape, *part.shape[1:]), state.decoded)

    def _admit(
        self,
        decoder: Decoder,
        tuning: Tuning,
        shared: Shared,
        state: _State,
        numbers: Array,
        trees: Packed,
        paths: Array,
        lengths: Array,
        orders: Orders,
    ) -> _State:
        """Reads one row of trees, and gives each of its contexts a free place in the pool."""
        pool, caches, decoded = state
        tokens, positions, subtree_ends = (part[None] for part in trees)
        reading = self.reading_trees(tuning, positions, subtree_ends)._replace(together=lengths[:1])
        # These are the slots from which the first true tokens are predicted.
        parents = jnp.take_along_axis(paths, lengths[:, None] - 1 + jnp.arange(BOUNDED), axis=1, mode="clip")
        trace = decoder(tokens, reading, parents.reshape(1, -1), keep=lambda inner: (inner.keys, inner.values))
        if self.sampling:
            question = Question(decoder.unembedding, trace.hidden[0], orders.true_tokens[:, :BOUNDED].ravel())
            scores = self.unembedding(decoder, tuning).scores(question, self.sampling, False, shared.candidate_ids)
            is_asked = jnp.arange(BOUNDED) < orders.steps[:, None]
            bounds = scores.log_probabilities.reshape(parents.shape).sum(1, where=is_asked)
            decoded = decoded._replace(log_probability_bounds=decoded.log_probability_bounds.at[numbers].set(bounds))

        places = pool.is_running.argsort()[: self.contexts]

        def fill(cache: Array, read: Float[Array, "layer 1 group slot size"]) -> Array:
            by_context = read[:, 0][:, :, paths].swapaxes(1, 2)
            return cache.at[_in_each_layer(places, cache, len(pool.token))].set(jax.lax.collapse(by_context, 0, 2))

        # A context's last token is read again by its first step.
        zeros = jnp.zeros_like(lengths)
        members = _Member(orders.steps > 0, numbers, trees.tokens[parents[:, 0]], lengths - 1, zeros, zeros)
        pool_with_members = jax.tree.map(lambda old, new: old.at[places].set(new), pool, members)
        return _State(pool_with_members, jax.tree.map(fill, caches, trace.kept), decoded)

    def _step(self, decoder: Decoder, tuning: Tuning, orders: Orders, state: _State) -> _State:
        """Writes one more token for each running context."""
        pool, caches, decoded = state
        trace = decoder(pool.token[:, None], self.reading(tuning, positions=pool.position[:, None]), caches=caches)
        token = self.unembedding(decoder, tuning).choose(decoder.unembedding, trace.hidden[:, 0], self.suppress_tokens)
        has_stopped = (token[:, None] == np.array(self.stop_ids, int)).any(1)
        is_written = pool.is_running & ~has_stopped
        step = jnp.where(is_written, pool.written, self.slots)
        tokens = decoded.tokens.at[pool.context, step].set(token, mode="drop")
        errors = pool.errors + (token != orders.true_tokens[pool.context, pool.written])
        goes_on = is_written & (pool.written + 1 < orders.steps[pool.context])
        goes_on &= errors <= orders.max_errors[pool.context]
        pool = _Member(goes_on, pool.context, token, pool.position + goes_on, pool.written + goes_on, errors)
        return _State(pool, trace.caches, decoded._replace(tokens=tokens))


def _in_each_layer(places: Array, cache: Array, pool: int) -> Array:
    """Returns the rows of a cache that belong to these places of the pool."""
    return (jnp.arange(0, len(cache), pool)[:, None] + places).ravel()


def decoding_pass(runner: Runner, slots: int, **settings: Any) -> Decode:
    """Returns the pass for contexts that fill at most so many slots. The `settings` are its last three fields."""
    tuning = runner.tuning
    pool = max(1, min(tuning.decoding_rows, tuning.decoding_tokens // slots, runner.batch_size or tuning.decoding_rows))
    contexts = min(_MOST_IN_A_ROW, max(1, pool // 2)) if shares_prefixes(runner.decoder.architecture) else 1
    length = min(contexts * slots, max(2 * slots, tuning.tree_slots))
    return Decode(length, slots, contexts, pool, **settings)


def decode(runner: Runner, contexts: Sequences, orders: Orders, shared: Shared, **settings: Any) -> Decoded:
    """Decodes after contexts of any lengths. Those that need caches of like size share a program."""
    width = orders.steps.max(initial=0)
    found = Decoded(np.full((len(orders.steps), width), NO_TOKEN, np.int32), np.zeros(len(orders.steps)))
    sizes = round_up((contexts.lengths + orders.steps - 1).clip(64), 2)
    for slots in np.unique(sizes).tolist():
        pass_ = decoding_pass(runner, slots, **settings)
        some = np.flatnonzero(sizes == slots)
        true_tokens = Sequences(orders.true_tokens[some], orders.steps[some].clip(max=orders.true_tokens.shape[1]))
        own = Orders(orders.steps[some], true_tokens.placed(0, slots), orders.max_errors[some])
        tokens, bounds = _decode_alike(runner, pass_, contexts.take(some), own, shared)
        found.tokens[some, :slots] = tokens[:, :width]
        found.log_probability_bounds[some] = bounds
    return found


def _decode_alike(runner: Runner, pass_: Decode, contexts: Sequences, orders: Orders, shared: Shared) -> Decoded:
    ahead: Counts = (orders.steps.clip(max=BOUNDED) - 1) * bool(pass_.sampling)
    texts = [
        np.concatenate([ids[:length], true[:count]])
        for ids, length, true, count in zip(*contexts, orders.true_tokens, ahead, strict=True)
    ]
    rows = _dealt(fill_rows(texts, in_order(texts), pass_.length, pass_.contexts), runner, pass_)
    trees, paths = packed(rows, pass_.length, texts)
    numbers = np.array([number for row in rows for number, _ in row])
    is_taken = np.arange(pass_.contexts) < np.c_[list(map(len, rows))]

    def by_place(values: np.ndarray) -> np.ndarray:
        placed = np.zeros((*is_taken.shape, *values.shape[1:]), np.int32)
        placed[is_taken] = values
        return placed

    padded_paths = np.array([np.pad(path, (0, pass_.slots - len(path))) for path in paths])
    given = jax.tree.map(lambda part: by_place(part[numbers]), (contexts.lengths, orders))
    found = runner.run(pass_, (by_place(padded_paths), trees, *given), shared)
    return jax.tree.map(lambda part: part[is_taken][numbers.argsort()], found)


def _dealt(rows: list, runner: Runner, pass_: Decode) -> list:
    """Deals the rows evenly among all that work side by side, and fills each batch up with empty rows."""
    batch = runner.full_batch(pass_) // runner.replicas
    workers = runner.replicas * min(runner.lanes, len(rows))
    batches = workers * -(-len(rows) // (batch * workers))
    return [row for first in range(batches) for row in (rows[first::batches] + [[]] * batch)[:batch]]
