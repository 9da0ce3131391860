"""The language model's programs without a checkpoint: with random weights, or with only the shapes of weights."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from memojax import devices
from memojax.backends.jax import greedy_check, sizing
from memojax.backends.jax.decoding import Decode, Orders, decoding_pass
from memojax.backends.jax.loading import sizing_here
from memojax.backends.jax.packing import Packed
from memojax.backends.jax.passes import Encode, Generate, Pass, Score, Shared, Unembed
from memojax.backends.jax.runner import Program, Runner
from memojax.backends.jax.sequences import candidate_ids
from memojax.backends.jax.tuning import tuning_for
from memojax.backends.jax.windows import NEAR_TIES_DIVISOR, StudyModel
from memojax.lm import Sampling
from memojax.model.architecture import Architecture
from memojax.model.decoder import Decoder
from memojax.model.layers import Weight
from memojax.model.source import Source
from memojax.shapes import PAPER


class AbstractProgram(NamedTuple):
    pass_: Pass
    program: Program
    planned_bytes: int | None  # what `memojax plan` expects it to need, if it is among the passes that decide that
    weight_bytes: int


def _build_decoder(
    architecture: Architecture, matrix_type: str, mesh: Mesh, make: Callable[[Weight, Any], Any]
) -> Decoder:
    """Builds a decoder whose arrays come from `make`, which gets each weight with its shape, type and sharding."""

    def provide(weight: Weight) -> Any:
        dtype = jax.numpy.dtype(matrix_type if weight.matrix else "float32")
        return make(weight, jax.ShapeDtypeStruct(weight.shape, dtype, sharding=NamedSharding(mesh, weight.spec)))

    return Decoder(architecture, provide, tuning_for(mesh).stacked)


def abstract_decoder(architecture: Architecture, matrix_type: str, mesh: Mesh) -> Decoder:
    return _build_decoder(architecture, matrix_type, mesh, lambda _, shape: shape)


def random_decoder(architecture: Architecture, matrix_type: str, mesh: Mesh, seed: int = 0) -> Decoder:
    """The weights are drawn on the devices, at a scale at which activations stay near 1."""
    counter = itertools.count()

    def make(weight: Weight, shape: jax.ShapeDtypeStruct) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), next(counter))
        spread, centre = shape.shape[-1] ** -0.5 if weight.matrix else 0.1, float(weight.name.endswith(".scale"))
        return _drawing(shape, weight.layers is not None)(key, spread, centre)

    return _build_decoder(architecture, matrix_type, mesh, make)


@functools.cache
def _drawing(shape: jax.ShapeDtypeStruct, by_layer: bool) -> Callable[..., jax.Array]:
    def draw(key: jax.Array, spread: float, centre: float) -> jax.Array:
        def one(key: jax.Array) -> jax.Array:
            return (centre + spread * jax.random.normal(key, shape.shape[by_layer:])).astype(shape.dtype)

        # The random bits of a whole stack would take more memory than the model.
        return jax.lax.map(one, jax.random.split(key, shape.shape[0])) if by_layer else one(key)

    return jax.jit(draw, out_shardings=shape.sharding)


def random_model(
    architecture: Architecture, precision: str, model_shards: int | None = None, batch_size: int | None = None
) -> StudyModel:
    """Makes a model of any size. Its weights are drawn on the devices, and it has no tokenizer."""
    mesh = devices.mesh(sizing_here(architecture, precision, model_shards, batch_size, PAPER).model_shards)
    decoder = random_decoder(architecture, sizing.matrix_type(architecture.weight_type, precision), mesh)
    source = Source("a random model", Path(os.devnull))
    return StudyModel(source, Runner(decoder, mesh, devices.memory(), batch_size), precision, PAPER, ())


def study_passes(architecture: Architecture, precision: str) -> dict[str, Score | Generate]:
    """Lists a study's passes over the paper's windows. A test keeps the list true."""
    suppressed = architecture.end_of_text
    exact = precision == "float32"
    tried = greedy_check.FIRST_TRY
    whole = PAPER.length, PAPER.suffix, suppressed
    passes: dict[str, Score | Generate] = {
        "first try": Score(PAPER.prefix + tried, tried, suppressed, exact=exact),
        "second try": Score(*whole, exact=exact, batch_divisor=greedy_check.SECOND_TRY_DIVISOR),
        "extraction": Score(*whole, exact=exact, attention_from=0),
        "decoding": Generate(*PAPER, suppressed, attention_from=0),
        "decoding near ties": Generate(*PAPER, suppressed, attention_from=0, batch_divisor=NEAR_TIES_DIVISOR),
    }
    return passes if exact else passes | {"recheck": Score(*whole, batch_divisor=sizing.RECHECK_DIVISOR)}


def audit_passes(runner: Runner, length: int = 2048) -> dict[str, Pass]:
    """Lists an audit's passes over plain windows of the default shape, and over rows of this length."""
    return {
        "audit decoding": decoding_pass(runner, PAPER.length, sampling=Sampling()),
        "audit reading": Encode(length),
        "audit scores": Unembed(64, Sampling(), zscores=True),
    }


def example_arguments(pass_: Pass, architecture: Architecture, candidates: bool = False) -> tuple[tuple, Shared]:
    """Returns one row of zeros for each argument of the pass, and the arrays that its rows share."""

    def ids(*shape: int) -> np.ndarray:
        return np.zeros((1, *shape), int)

    rows: tuple[Any, ...]
    if isinstance(pass_, Score):
        rows = ids(pass_.length), ids(pass_.scored)
    elif isinstance(pass_, Generate):
        rows = (ids(pass_.length),)
    elif isinstance(pass_, Decode):
        each, by_slot = ids(pass_.contexts), ids(pass_.contexts, pass_.slots)
        rows = by_slot, Packed(*[ids(pass_.length)] * 3), each, Orders(each, by_slot, each)
    elif isinstance(pass_, Unembed):
        rows = np.zeros((1, pass_.length, architecture.hidden_size)), ids(pass_.length)
    else:
        rows = ids(pass_.length), ids(pass_.length), ids(pass_.length), ids()
    return rows, Shared(candidate_ids(ids(), architecture.vocab) if candidates else None)


def compile_pass(runner: Runner, pass_: Pass, candidates: bool = False) -> Program:
    return runner.program(pass_, *example_arguments(pass_, runner.decoder.architecture, candidates))


def abstract_programs(
    architecture: Architecture, precision: str, mesh: Mesh, memory: int, names: tuple[str, ...] | None = None
) -> dict[str, AbstractProgram]:
    """Compiles the passes, or those of them in `names`, at the batches that a run would choose.

    The mesh's devices may be absent ones. `memory` is the bytes of one device.
    """
    held = sizing.matrix_type(architecture.weight_type, precision)
    runner = Runner(abstract_decoder(architecture, held, mesh), mesh, memory)
    footprint = sizing.Footprint(architecture, held, mesh.shape[devices.MODEL], runner.tuning)
    planned = sizing.largest_passes(precision, PAPER)
    weight_bytes = footprint.weight_bytes()
    programs = {}
    for name, pass_ in (study_passes(architecture, precision) | audit_passes(runner)).items():
        if names is None or name in names:
            program = compile_pass(runner, pass_, candidates=name in ("first try", "audit decoding"))
            expected = weight_bytes + footprint.working_bytes(planned[name], program.batch) if name in planned else None
            programs[name] = AbstractProgram(pass_, program, expected, weight_bytes)
    return programs
