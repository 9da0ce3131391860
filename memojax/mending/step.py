"""One step of a repair's training, on all devices. Texts share rows as prefix trees, and all rows have one shape."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax.backends.jax.packing import fill_rows, in_order, packed
from memojax.backends.jax.sequences import round_up
from memojax.devices import DATA
from memojax.kernels import fence, matmul
from memojax.mending.objective import Goals, Question, harm, losses
from memojax.mending.trainable import Parameters, Trainable
from memojax.model import tree_attention
from memojax.model.architecture import Architecture
from memojax.model.block import PassSettings
from memojax.model.decoder import Decoder

_ROW = 256  # tokens, unless a text is longer
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.scale_by_adam(b1=0.8, b2=0.99))


class Batch(NamedTuple):
    tokens: Int[Any, "row slot"]
    positions: Int[Any, "row slot"]
    subtree_ends: Int[Any, "row slot"]
    parents: Int[Any, "row scored"]  # the slot from which each scored token is predicted
    targets: Int[Any, "row scored"]
    entries: Int[Any, "row scored"]  # in the goals; -1 for padding


class State(NamedTuple):
    parameters: Parameters
    moments: Any
    scores: Float[Any, " token"]  # the latest log-probability of each token of the goals
    floors: Float[Any, " token"]  # the original model's


def all_rows(questions: list[Question], architecture: Architecture) -> Batch:
    """Packs all questions, and adds a last row in which nothing is scored."""
    read = [text[: positions[-1]] for text, positions in questions]
    positions = [question.positions for question in questions]
    ends = np.cumsum([0, *map(len, positions)])
    longest = max(map(len, read))
    may_share = tree_attention.shares_prefixes(architecture)
    size = int(round_up(max(longest, _ROW), 2)) if may_share else longest
    rows = fill_rows(read, in_order(read), size, most_texts=len(read) if may_share else 1)
    layout, paths = packed(rows, size, read)
    numbers = [number for row in rows for number, _ in row]
    counts = np.array([sum(len(positions[number]) for number, _ in row) for row in [*rows, []]])
    is_scored = np.arange(counts.max()) < counts[:, None]
    scored = np.full((3, *is_scored.shape), -1, np.int32)
    scored[:, is_scored] = (
        np.concatenate([path[positions[number] - 1] for number, path in zip(numbers, paths, strict=True)]),
        np.concatenate([questions[number].text[positions[number]] for number in numbers]),
        np.concatenate([np.arange(ends[number], ends[number + 1]) for number in numbers]),
    )
    return Batch(*(np.concatenate([array, array[:1]]).astype(np.int32) for array in layout), *scored)


class Stepper:
    """`specs` says how the decoder's weights are split over the `mesh`."""

    def __init__(self, model: Trainable, specs: Decoder, mesh: Mesh, precision: str) -> None:
        self._model = model
        self._specs = specs
        self._mesh = mesh
        self._is_exact = precision == "float32"

    def log_probabilities(self, parameters: Parameters, frozen: Any, batch: Batch) -> Float[Array, "row scored"]:
        decoder = self._model.decoder(self._model.as_saved(parameters), frozen)
        split = functools.partial(jax.shard_map, mesh=self._mesh, out_specs=P(DATA), check_vma=False)
        return split(self._on_a_device, in_specs=(self._specs, P(DATA)))(decoder, batch)

    def _on_a_device(self, decoder: Decoder, batch: Batch) -> Float[Array, "row scored"]:
        size = batch.tokens.shape[1]
        is_large = self._mesh.devices.flat[0].platform != "cpu" or size > _ROW
        reading = PassSettings(matmul.widened if self._is_exact else _mixed, fence.unfenced, recomputes=is_large)
        if tree_attention.shares_prefixes(decoder.architecture):
            trees = tree_attention.plan_trees(batch.subtree_ends, block=size)
            hidden = decoder(batch.tokens, reading._replace(positions=batch.positions, trees=trees)).hidden
        else:  # A row is one text, which is read at once up to its first scored token.
            hidden = decoder.predict(
                batch.tokens, reading, jnp.maximum(jnp.arange(size), batch.parents[:, :1]) + 1
            ).hidden
        logits = matmul.widened(hidden, decoder.unembedding)
        cap = decoder.architecture.logit_cap
        if cap:
            logits = cap * jnp.tanh(logits / cap)
        return jax.nn.log_softmax(logits)[jnp.arange(len(logits))[:, None], batch.parents, batch.targets]

    def __call__(self, state: State, frozen: Any, goals: Goals, batch: Batch, rate: Array) -> tuple[State, Array]:
        """Returns the next state, and the harm that the batch shows.

        A decoy that stands in another batch counts with the score that it had there.
        """
        entries = batch.entries
        roles, floors = goals.roles[entries], state.floors[entries]

        def loss(parameters: Parameters) -> tuple[Array, Array]:
            own = self.log_probabilities(parameters, frozen, batch)
            scores = state.scores.at[entries].set(jax.lax.stop_gradient(own))
            return losses(own, roles, goals.levels(scores, entries), floors).sum(), scores

        gradients, scores = jax.grad(loss, has_aux=True)(state.parameters)
        directions, moments = OPTIMIZER.update(gradients, state.moments)
        parameters = jax.tree.map(lambda value, direction: value - rate * direction, state.parameters, directions)
        return State(parameters, moments, scores, state.floors), harm(scores[entries], roles, floors)


def _mixed(inputs: Array, matrix: Array) -> Array:
    """A product in float16 would give gradients of that type, which loses small ones. It is done in TF32."""
    return matmul.narrow(inputs, matrix.astype(jnp.float32) if matrix.dtype == jnp.float16 else matrix)
