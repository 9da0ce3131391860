"""The compiled programs that a study and an audit run, for planning memory and for checking them without weights."""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from memojax.devices import MODEL
from memojax.errors import UserError
from memojax.kernels.tuning import Tuning
from memojax.kernels.unembedding import Sampling
from memojax.memorization import greedy, windows
from memojax.model.architecture import Architecture
from memojax.model.passes import Generate, GenerateAndTry, Pass, Read, Score, Weigh
from memojax.model.runner import Runner
from memojax.model.sizing import Footprint, Sizing, matrix_type, size_model
from memojax.model.weights import abstract_decoder
from memojax.shapes import PAPER, Shape


class AbstractProgram(NamedTuple):
    function: Any  # jitted
    arguments: tuple  # shapes with their shardings
    compiled: jax.stages.Compiled  # The batch came from this program's memory figure, so it is compiled already.
    batch: int  # rows on each group of devices that shares a model
    compiler_bytes: int  # arguments, scratch space and results on one device
    planned_bytes: int | None  # what `memojax plan` expects of the same; it plans only a study
    weight_bytes: int  # the part of both that the weights take
    description: Pass


def passes(architecture: Architecture, precision: str, shape: Shape = PAPER) -> dict[str, Score | Generate]:
    """Lists a study's passes over windows of this shape, whose prefix counts the lead. A test keeps the list true."""
    barred, exact, (prefix, suffix), length = architecture.end_of_text, precision == "float32", shape, shape.length
    tried, rivals = min(greedy.FIRST_TRY, suffix), greedy.rival_count(architecture.vocab)
    listed: dict[str, Score | Generate] = {
        "first try": Score(prefix + tried, tried, barred, exact, rivals),
        "second try": Score(length, suffix, barred, exact, thin=greedy.SECOND_TRY_THIN),
        "extraction": Score(length, suffix, barred, exact, attention_from=0),
        "decoding": Generate(prefix, suffix, barred, attention_from=0),
        "decoding strays": Generate(prefix, suffix, barred, attention_from=0, thin=windows.STRAYS_THIN),
    }
    if not exact:
        listed["recheck"] = Score(length, suffix, barred, exact=True, thin=greedy.RECHECK_THIN)
    return listed


def audit_passes(architecture: Architecture, length: int = 2048) -> dict[str, Pass]:
    """Lists an audit's passes over plain windows of the default shape, and over records of this length."""
    first, *later = map(int, greedy.stages(PAPER.suffix, PAPER.suffix - greedy.near_miss_floor(PAPER.suffix)))
    return {
        "audit round 1": GenerateAndTry(PAPER.prefix, first, rivals=greedy.rival_count(architecture.vocab)),
        **{f"audit round {n + 1}": Generate(PAPER.prefix, steps, thin=2**n) for n, steps in enumerate(later, 1)},
        "audit reading": Read(length),
        "audit odds": Weigh(Sampling(), moments=True),
    }


def size_study(
    architecture: Architecture,
    precision: str,
    tuning: Tuning,
    devices: int,
    memory: int,
    batch_size: int | None = None,
    model_shards: int | None = None,
    shape: Shape = PAPER,
) -> Sizing:
    """Fits a study's passes to `devices` devices with `memory` bytes each, without compiling."""
    if architecture.context < shape.length:
        raise UserError(f"the model's context of {architecture.context} tokens is shorter than a window")
    held, listed = matrix_type(architecture.weight_type, precision), passes(architecture, precision, shape)
    return size_model(architecture, held, tuning, list(listed.values()), devices, memory, batch_size, model_shards)


def abstract_programs(
    architecture: Architecture, precision: str, mesh: Mesh, memory: int, names: tuple[str, ...] | None = None
) -> dict[str, AbstractProgram]:
    """Compiles the passes, or those of them in `names`, at the batches that a run would choose. It needs no weights.

    The mesh has the axes "data" and "model", and its devices may be absent ones. `memory` is the bytes of one device.
    """
    held = matrix_type(architecture.weight_type, precision)
    runner = Runner(abstract_decoder(architecture, held, mesh), mesh, memory)
    footprint = Footprint(architecture, held, mesh.shape[MODEL], runner.tuning)
    programs, weights, studied = {}, footprint.weight_bytes(), passes(architecture, precision)
    for name, pass_ in (studied | audit_passes(architecture)).items():
        if names is None or name in names:
            program = runner.program(pass_)
            planned = weights + footprint.working_bytes(studied[name], program.batch) if name in studied else None
            programs[name] = AbstractProgram(*program, planned, weights, pass_)
    return programs
