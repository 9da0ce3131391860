"""The two compiled programs: training steps and evaluation, for taxonomies x variants at once.

Every argument has a leading axis that is split over the devices: taxonomies, or for `data` the devices themselves.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax.devices import DATA
from memojax.probe import ensemble
from memojax.probe.cnn import Cnn, variants

BATCH = 16
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.1
PADDING = -1  # the label of a place in the last batch that holds no window

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

Data = Float[Array, "window pooling layer cell"]
Batches = Int[Array, "step batch"]


class State(NamedTuple):
    """One taxonomy's CNNs and their optimizer."""

    cnns: list[Cnn]
    optimizer: Any


def initial_state(pooling: str, layers: int, classes: int, seed: int) -> State:
    """In NumPy arrays."""
    cnns = [Cnn(variant, layers, classes, seed) for variant in variants(pooling)]
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(OPTIMIZER.init, cnns))
    return State(cnns, zeros)


def loss(
    cnns: list[Cnn], cells: ensemble.Cells, labels: Int[Array, " batch"], key: Array | None, convolution: str
) -> Array:
    """The sum over the variants of each one's mean cross-entropy, so that each gets the gradient it would get alone."""
    logits = ensemble.logits(cnns, cells, key, convolution)
    # The one-hot row of PADDING is all zeros.
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return optax.softmax_cross_entropy(logits, targets).sum() / targets.sum()


def step(
    state: State, cells: ensemble.Cells, labels: Int[Array, " batch"], key: Array | None, convolution: str
) -> State:
    gradients = jax.grad(loss)(state.cnns, cells, labels, key, convolution)
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer, state.cnns)
    return State(optax.apply_updates(state.cnns, updates), optimizer)


def _each_taxonomy(function: Callable[..., Any], convolution: str, *arguments: Any) -> Any:
    """The standard convolution wants many taxonomies at once, to fill a GPU. The spectral one wants the cache."""
    if convolution == "direct":
        return jax.vmap(function)(*arguments)
    return jax.lax.map(lambda one: function(*one), arguments)


@functools.cache
def training_program(mesh: Mesh, convolution: str) -> Any:
    """(states, data, rows, labels, seed, first_step, count) -> states, after the first `count` of the batches."""

    def on_device(
        states: State, data: Data, rows: Array, labels: Array, seed: Array, first: Array, count: Array
    ) -> State:
        def train(state: State, rows: Batches, labels: Batches) -> State:
            def one(index: Array, state: State) -> State:
                key = jax.random.fold_in(jax.random.key(seed), first + index)
                return step(state, data[rows[index]], labels[index], key, convolution)

            # `count` is a value and not a shape, so a short last call does not compile again.
            return jax.lax.fori_loop(0, count, one, state)

        return _each_taxonomy(train, convolution, states, rows, labels)

    specs = (P(DATA),) * 4 + (P(),) * 3
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=P(DATA), check_vma=False), donate_argnums=0
    )


@functools.cache
def evaluation_program(mesh: Mesh, convolution: str) -> Any:
    """(cnns, data, rows, count) -> log-probabilities [taxonomy, step, variant, batch, class]."""

    def on_device(cnns: list[Cnn], data: Data, rows: Array, count: Array) -> Array:
        def evaluate(cnns: list[Cnn], rows: Batches) -> Array:
            def one(index: Array, results: Array) -> Array:
                logits = ensemble.logits(cnns, data[rows[index]], None, convolution)
                return results.at[index].set(jax.nn.log_softmax(logits))

            return jax.lax.fori_loop(0, count, one, jnp.zeros((len(rows), len(cnns), BATCH, len(cnns[0].dense2.bias))))

        return _each_taxonomy(evaluate, convolution, cnns, rows)

    specs = (P(DATA),) * 3 + (P(),)
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=P(DATA), check_vma=False))
