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
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from memojax.devices import DATA
from memojax.shapes import PAPER
from memojax.study.probe import ensemble
from memojax.study.probe.cnn import Cnn, variants
from memojax.study.probe.tuning import Kernels

BATCH = 16
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.1
PADDING = -1  # the label of a place in the last batch that holds no window

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

# How an array lies on the devices: split along its first axis, or whole on each.
SPLIT = PartitionSpec(DATA)
WHOLE = PartitionSpec()


class State(NamedTuple):
    """One taxonomy's CNNs and their optimizer."""

    cnns: list[Cnn]
    optimizer: Any

    def wait(self) -> None:
        """Waits for the program that makes this state. Its arrays are ready together, so one of them is enough."""
        self.optimizer[0].count.block_until_ready()


def initial_state(pooling: str, layers: int, classes: int, seed: int, length: int = PAPER.length) -> State:
    """Returns the state before the first step, in NumPy arrays."""
    cnns = [Cnn(variant, layers, classes, seed, length) for variant in variants(pooling)]
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(OPTIMIZER.init, cnns))
    return State(cnns, zeros)


def loss(
    cnns: list[Cnn], cells: ensemble.AttentionBatch, labels: Int[Array, " batch"], key: Array | None, kernels: Kernels
) -> Array:
    """Adds up each variant's mean cross-entropy, so that each gets the gradient that it would get alone."""
    logits = ensemble.logits(cnns, cells, key, kernels)
    # The one-hot row of PADDING is all zeros.
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return optax.softmax_cross_entropy(logits, targets).sum() / targets.sum()


def _update(state: State, gradients: list[Cnn]) -> State:
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer, state.cnns)
    return State(optax.apply_updates(state.cnns, updates), optimizer)


def step(
    state: State, cells: ensemble.AttentionBatch, labels: Int[Array, "... batch"], key: Array | None, kernels: Kernels
) -> State:
    """Takes one step of AdamW, for one taxonomy or for several along a leading axis of the first three arguments.

    For several it differentiates the sum of their losses. `vmap` of one step gives the same numbers, but XLA then fails
    to recognize the weight gradients, and runs them as forward convolutions whose filters are as large as the maps.
    """
    for_each: Callable = jax.vmap if labels.ndim > 1 else lambda function: function
    losses = for_each(functools.partial(loss, key=key, kernels=kernels))
    gradients = jax.grad(lambda cnns: losses(cnns, cells, labels).sum())(state.cnns)
    return for_each(_update)(state, gradients)


def compile_for_devices(function: Callable, mesh: Mesh, in_specs: Any, **options: Any) -> Any:
    """Compiles a function that each device runs on its own part. Their results are joined along the first axis."""
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=SPLIT, check_vma=False), **options)


def _in_turn(function: Callable) -> Callable:
    """Works like `vmap`, but runs the function for one taxonomy after another."""
    return lambda *arguments: jax.lax.map(lambda own: function(*own), arguments)


@functools.cache
def training_program(mesh: Mesh, kernels: Kernels) -> Any:
    """Returns the program (states, data, rows, labels, seed, first_step, count) -> states.

    `rows` and `labels` are [taxonomy, step, batch], and only the first `count` steps are taken. `count` is a value and
    not a shape, so that a short last call does not compile again.
    """

    def on_device(
        states: State, data: Array, rows: Array, labels: Array, seed: Array, first: Array, count: Array
    ) -> State:
        def train(state: State, rows: Array, labels: Array) -> State:
            def one_step(index: Array, state: State) -> State:
                key = jax.random.fold_in(jax.random.key(seed), first + index)
                return step(state, data[rows[..., index, :]], labels[..., index, :], key, kernels)

            return jax.lax.fori_loop(0, count, one_step, state)

        return (train if kernels.batched else _in_turn(train))(states, rows, labels)

    return compile_for_devices(on_device, mesh, (SPLIT, SPLIT, SPLIT, SPLIT, WHOLE, WHOLE, WHOLE), donate_argnums=0)


@functools.cache
def evaluation_program(mesh: Mesh, kernels: Kernels) -> Any:
    """Returns the program (cnns, data, rows, count) -> log-probabilities [taxonomy, step, variant, batch, class]."""

    def on_device(cnns: list[Cnn], data: Array, rows: Array, count: Array) -> Array:
        def evaluate(cnns: list[Cnn], rows: Int[Array, "step batch"]) -> Array:
            def one_batch(index: Array, results: Array) -> Array:
                log_probabilities = jax.nn.log_softmax(ensemble.logits(cnns, data[rows[index]], None, kernels))
                return jax.lax.dynamic_update_index_in_dim(results, log_probabilities, index, 0)

            classes = len(cnns[0].dense2.bias)
            return jax.lax.fori_loop(0, count, one_batch, jnp.zeros((len(rows), len(cnns), BATCH, classes)))

        return (jax.vmap if kernels.batched else _in_turn)(evaluate)(cnns, rows)

    return compile_for_devices(on_device, mesh, (SPLIT, SPLIT, SPLIT, WHOLE))
