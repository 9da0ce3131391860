"""Times the programs that memojax's commands run on a GPU, on one device."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import models, workloads
from benchmarks.gpu.sizes import CLASSES, Sizes
from benchmarks.gpu.timing import Figures, timed
from memojax import devices
from memojax.kernels.products import FLOAT32, TF32
from memojax.kernels.tuning import GPU
from memojax.memorization import greedy
from memojax.memorization.model import random_model
from memojax.shapes import PAPER, POOLINGS
from memojax.study.delta.delta import delta_program
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.tuning import GPU as CNN_GPU


@functools.cache
def start() -> Mesh:
    """Starts JAX with the flags that a command gives it, and returns a mesh of one device."""
    devices.start()
    return Mesh(devices.mesh().devices[:1], (devices.DATA, devices.MODEL))


def machine(sizes: Sizes) -> Figures:
    device = start().devices.flat[0]
    if sizes.needs_gpu and device.platform == "cpu":
        raise RuntimeError("JAX sees no GPU. Install the extra `cuda` or `cuda12`, or run with --small.")
    return {"device": device.device_kind, "jax": jax.__version__, "XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}


def rates(sizes: Sizes) -> Figures:
    """Returns the FLOP/s of a large product in each precision, and the bytes a second that a large sum moves."""
    start()
    side, calls = sizes.matrix_side, 10
    matrix = jax.random.normal(jax.random.key(0), (side, side))  # A card multiplies zeros faster.

    def rate(function: Any, operand: jax.Array, amount: float) -> float:
        def work() -> None:
            jax.block_until_ready([function(operand, operand) for _ in range(calls)])

        return amount / timed(work, sizes.repeats, calls, amount, "")["seconds"]

    kinds = {"half": (jnp.float16, "default"), "tf32": (jnp.float32, TF32), "float32": (jnp.float32, FLOAT32)}
    found = {
        name: rate(functools.partial(jnp.matmul, precision=precision), matrix.astype(dtype), 2 * side**3)
        for name, (dtype, precision) in kinds.items()
    }
    return found | {"memory": rate(jax.jit(lambda array, _: array + 1), matrix, 2 * matrix.nbytes)}


def _cells(sizes: Sizes, windows: int) -> jax.Array:
    shape = (windows, len(POOLINGS), sizes.layers, PAPER.cells)
    cells = jax.random.uniform(jax.random.key(0), shape, jnp.float16) / PAPER.prefix
    return jax.device_put(cells, NamedSharding(start(), P(devices.DATA)))


def _grid(sizes: Sizes) -> tuple[steps.State, jax.Array, jax.Array, jax.Array]:
    """Returns the states, the attention, and the rows and labels of one call."""
    mesh, cnns = start(), sizes.cnns()
    state = steps.State(cnns, steps.OPTIMIZER.init(cnns))
    states = jax.tree.map(lambda leaf: np.stack([leaf] * sizes.taxonomies), state)
    rows: Any = np.random.default_rng(0).integers(sizes.windows, size=(sizes.taxonomies, CALL_STEPS, steps.BATCH))
    states, rows, labels = devices.put((states, np.int32(rows), np.int32(rows % CLASSES)), mesh, P(devices.DATA))
    return states, _cells(sizes, sizes.windows), rows, labels


def training(sizes: Sizes, convolution: str) -> Figures:
    program, (states, *batches) = steps.training_program(start(), CNN_GPU.kernels(convolution)), _grid(sizes)

    def work() -> None:
        nonlocal states
        states = jax.block_until_ready(program(states, *batches, np.uint32(0), np.int32(0), np.int32(sizes.steps)))

    flops = steps.BATCH * workloads.cnn_flops(sizes.layers, 2, 3, sizes.variants)
    return timed(work, sizes.repeats, sizes.taxonomies * sizes.steps, flops, "tf32")


def evaluation(sizes: Sizes) -> Figures:
    program, (states, data, rows, _) = steps.evaluation_program(start(), CNN_GPU.kernels()), _grid(sizes)

    def work() -> None:
        jax.device_get(program(states.cnns, data, rows, np.int32(sizes.steps)))

    flops = steps.BATCH * workloads.cnn_flops(sizes.layers, 1, 1, sizes.variants)
    return timed(work, sizes.repeats, sizes.taxonomies * sizes.steps, flops, "tf32")


def delta(sizes: Sizes) -> Figures:
    program, cnns = delta_program(start(), "guided", CNN_GPU.exact), devices.put(sizes.cnns(), start(), P())
    cells, labels = _cells(sizes, steps.BATCH), np.arange(steps.BATCH, dtype=np.int32) % CLASSES
    flops = workloads.cnn_flops(sizes.layers, 2, 1 + CLASSES, sizes.variants)
    return timed(lambda: jax.device_get(program(cnns, cells, labels)), sizes.repeats, steps.BATCH, flops, "float32")


def language_model(sizes: Sizes, model: str) -> Figures:
    """Times each pass from token ids on the host to results on the host.

    Random weights make every window a close call, so the passes are timed apart and not through a command.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # As in a command, JAX takes its memory in one piece.
    start()
    architecture = models.architecture(sizes.models[model])
    lm = random_model(architecture, GPU.precision, batch_size=sizes.rows)
    windows = np.random.default_rng(0).integers(architecture.vocab, size=(sizes.rows, PAPER.length))
    (prefixes, suffixes), barred = np.hsplit(windows, [PAPER.prefix]), architecture.end_of_text
    score = functools.partial(lm.score, prefixes, barred=barred)
    tried, rivals = greedy.FIRST_TRY, np.arange(greedy.rival_count(architecture.vocab))
    whole = workloads.decoder_flops(architecture, PAPER.length)
    first = workloads.decoder_flops(architecture, PAPER.prefix + tried - 1, tried, len(rivals))
    passes = {
        "labelling": (lambda: score(suffixes[:, :tried], rivals=rivals), first),
        "extraction": (lambda: score(suffixes, attention_from=0), whole),
        "recheck": (lambda: score(suffixes, exact=True, thin=greedy.RECHECK_THIN), whole),
        "decoding": (lambda: lm.generate(prefixes, PAPER.suffix, barred=barred, attention_from=0), whole),
    }
    return {
        name: timed(work, min(2, sizes.repeats), sizes.rows, flops, "half") for name, (work, flops) in passes.items()
    }
