"""The audit of a chat model with a LoRA adapter, compiled for a card that this machine need not have."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo

from benchmarks.gpu_check import hlo
from benchmarks.gpu_check.cards import Card, absent_mesh
from benchmarks.gpu_check.compiled import Program
from benchmarks.workloads import adapters, programs
from memojax.backends.jax.passes import Encode, Shared, Unembed
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.unembedding import round_table
from memojax.lm import Sampling
from memojax.model.architecture import Architecture

READING, SCORES = "rough reading", "rough scores"  # the two halves of the audit's pass in 16 bits
_CUDNN_VERSION = 91200


def audit_programs(architecture: Architecture, card: Card) -> list[Program]:
    """Compiles the pass in 16 bits and the exact one. A unit is a token, and the resident bytes are all weights."""
    mesh = absent_mesh(card, 1)
    decoder = programs.abstract_decoder(architecture, architecture.weight_type, mesh)
    adapters.add_adapter(decoder, mesh)
    runner = Runner(decoder, mesh, card.memory)
    table = jax.eval_shape(round_table, decoder.embedding.get_value())
    weight_bytes = sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves((decoder, table)))
    passes = {
        READING: Encode(runner.tuning.tree_slots, exact=False),
        SCORES: Unembed(64, Sampling(), exact=False),
        "audit reading": Encode(runner.tuning.tree_slots),
        "audit scores": Unembed(64, Sampling()),
    }
    found = []
    for name, pass_ in passes.items():
        rows, _ = programs.example_arguments(pass_, architecture)
        with _cudnn_assumed():
            program = runner.program(pass_, rows, Shared(rounded_table=table if name == SCORES else None))
        kernels = hlo.kernels(program.compiled.as_text() or "")
        found.append(Program(name, card, kernels, 1, program.batch * pass_.length, program.bytes, None, weight_bytes))
    return found


@contextlib.contextmanager
def _cudnn_assumed() -> Iterator[None]:
    """JAX asks for cuDNN's version before it traces that library's attention."""
    with mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", lambda: _CUDNN_VERSION):
        yield


def slowdown(architecture: Architecture, compiled: list[Program]) -> float:
    """Returns the time by kernel of reading and scoring a token in 16 bits, over that of the base's products alone."""
    rough = [program for program in compiled if program.name in (READING, SCORES)]
    seconds = sum(program.least_seconds()[2] / program.units for program in rough)
    flops = adapters.block_flops(architecture) + adapters.unembedding_flops(architecture)
    return seconds / (flops / rough[0].card.half_rate)
