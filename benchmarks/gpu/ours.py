"""Times the programs that memojax's commands run on a GPU, on one device."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.gpu.sizes import CLASSES, Sizes
from benchmarks.gpu.timing import Figures, timed
from benchmarks.workloads import adapters, models, sources
from benchmarks.workloads.programs import random_model, study_passes
from memojax import devices
from memojax.backends.jax import greedy_check
from memojax.backends.jax.model import JaxModel
from memojax.backends.jax.passes import Shared
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import candidate_ids
from memojax.backends.jax.tuning import GPU
from memojax.kernels.matmul import FLOAT32, TF32
from memojax.lm import Sampling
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

    flops = steps.BATCH * sources.cnn_flops(sizes.layers, 2, 3, sizes.variants)
    return timed(work, sizes.repeats, sizes.taxonomies * sizes.steps, flops, "tf32")


def evaluation(sizes: Sizes) -> Figures:
    program, (states, data, rows, _) = steps.evaluation_program(start(), CNN_GPU.kernels()), _grid(sizes)

    def work() -> None:
        jax.device_get(program(states.cnns, data, rows, np.int32(sizes.steps)))

    flops = steps.BATCH * sources.cnn_flops(sizes.layers, 1, 1, sizes.variants)
    return timed(work, sizes.repeats, sizes.taxonomies * sizes.steps, flops, "tf32")


def delta(sizes: Sizes) -> Figures:
    program, cnns = delta_program(start(), "guided", CNN_GPU.exact), devices.put(sizes.cnns(), start(), P())
    cells, labels = _cells(sizes, steps.BATCH), np.arange(steps.BATCH, dtype=np.int32) % CLASSES
    flops = sources.cnn_flops(sizes.layers, 2, 1 + CLASSES, sizes.variants)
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
    tried = greedy_check.FIRST_TRY
    shared = Shared(candidate_ids(windows, architecture.vocab))
    listed = study_passes(architecture, GPU.precision)

    def score(name: str, scored: int, shared: Shared) -> Any:
        return lm.runner.run(listed[name], (windows[:, : PAPER.prefix + scored], positions[:, :scored]), shared)

    positions = np.tile(np.arange(PAPER.prefix, PAPER.length), (sizes.rows, 1))
    whole = sources.decoder_flops(architecture, PAPER.length)
    first = sources.decoder_flops(architecture, PAPER.prefix + tried - 1, tried, len(shared.candidate_ids))
    passes = {
        "labelling": (lambda: score("first try", tried, shared), first),
        "extraction": (lambda: score("extraction", PAPER.suffix, Shared()), whole),
        "recheck": (lambda: score("recheck", PAPER.suffix, Shared()), whole),
        "decoding": (lambda: lm.continued(windows, np.zeros(sizes.rows, bool)), whole),
    }
    return {
        name: timed(work, min(2, sizes.repeats), sizes.rows, flops, "half") for name, (work, flops) in passes.items()
    }


def audit(sizes: Sizes) -> Figures:
    """Times the scoring of the chats' answers by a model with an adapter, from token ids to scores on the host.

    The model goes through its protocol, as in an audit. "first pass" has the sample that measures the tolerance, and
    "exact pass" is what a record costs again if it is flagged or close. The share of such records depends on the model.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    start()
    architecture = models.architecture(sizes.chat_model)
    base = random_model(architecture, GPU.precision)
    adapters.add_adapter(base.decoder, base.runner.mesh)
    lm = JaxModel(base.source, Runner(base.decoder, base.runner.mesh, devices.memory()), base.precision)
    texts = sizes.chats.texts(architecture.vocab)
    positions = [np.arange(sizes.chats.prompt, len(text)) for text in texts]
    tolerances = []

    def first_pass() -> None:
        tolerances.append(lm.score_roughly(texts, positions, Sampling())[1])

    how = min(2, sizes.repeats), len(texts), sizes.chats.flops(architecture), "half"
    return {
        "first pass": timed(first_pass, *how) | {"tolerance": tolerances[-1]},  # It is 0 if the pass was exact.
        "exact pass": timed(lambda: lm.score_tokens(texts, positions, Sampling()), 1, *how[1:]),
    }
