"""memojax's programs at the paper's sizes, compiled for cards that this machine need not have."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.gpu_check import hlo
from benchmarks.gpu_check.cards import Card, absent_mesh
from benchmarks.workloads import projection
from benchmarks.workloads.programs import abstract_programs
from memojax.backends.jax.passes import Generate
from memojax.backends.jax.sizing import size_study
from memojax.backends.jax.tuning import GPU
from memojax.devices import DATA
from memojax.kernels.matmul import FLOAT32
from memojax.model.architecture import Architecture
from memojax.shapes import PAPER, POOLINGS
from memojax.study.delta import delta
from memojax.study.probe import capacity, feed, steps
from memojax.study.probe.kernels import dense, direct, pool
from memojax.study.probe.tuning import Kernels, cnn_tuning
from memojax.study.store import window_bytes

_CLASSES = max(projection.CLASSES)


class Program(NamedTuple):
    """One call of a compiled program. Kernels and bytes are one device's."""

    name: str
    card: Card
    kernels: list[hlo.Kernel]
    steps: int  # of training or decoding
    units: int  # of `projection.UNITS`, on all devices together
    bytes: int  # arguments, scratch space and results, by the compiler's count
    planned_bytes: int | None  # what `memojax plan` expects of the same, if it has a figure
    resident_bytes: int  # the part of both that a language model's weights or the stored attention take

    def launches(self) -> dict[str, float]:
        """Returns the launches of each kind of kernel in one step."""
        counts = collections.defaultdict[str, float](float)
        for kernel in self.kernels:
            counts[kernel.kind] += kernel.launches / self.steps
        return dict(sorted(counts.items()))

    def least_seconds(self) -> tuple[float, float, float]:
        """Returns the time at peak rates: by arithmetic, by memory traffic, and by the longer one of each kernel."""
        rates, bandwidth = self.card.rates, self.card.bandwidth
        both = [(sum(one.flops / rates[one.unit] for one in k.products), k.traffic / bandwidth) for k in self.kernels]
        times = np.array(both) * np.array([kernel.launches for kernel in self.kernels])[:, None]
        return float(times[:, 0].sum()), float(times[:, 1].sum()), float(times.max(1).sum())


def _bytes(compiled: Any) -> int:
    use = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def _shaped(mesh: Mesh, spec: P, shape: tuple[int, ...], dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def language_model(
    architecture: Architecture, card: Card, count: int, names: tuple[str, ...] | None = None
) -> Iterator[Program]:
    """Yields the passes, or those in `names`, with the shards and the batches that a run would choose."""
    shards = size_study(architecture, GPU.precision, GPU, count, card.memory).model_shards
    mesh = absent_mesh(card, count, shards)
    programs = abstract_programs(architecture, GPU.precision, mesh, card.memory, names)
    for name, (pass_, program, planned_bytes, weight_bytes) in programs.items():
        trips = pass_.room if isinstance(pass_, Generate) else 1
        kernels = hlo.kernels(program.compiled.as_text() or "", trips)
        rows = program.batch * mesh.shape[DATA]
        yield Program(name, card, kernels, trips, rows, program.bytes, planned_bytes, weight_bytes)


class Grid:
    """The largest wave of the paper's taxonomies, with the attention that its devices hold."""

    def __init__(self, layers: int, card: Card, count: int) -> None:
        self._layers, self._card, self._mesh = layers, card, absent_mesh(card, count)
        self._tuning = cnn_tuning(self._mesh)
        room = capacity.capacity(layers, PAPER, self._tuning, count, card.memory)
        self._at_once = min(room.per_device, -(-projection.CLASSES.count(_CLASSES) // count))
        self._wave = self._at_once * count
        wanted = feed.rounded_capacity(projection.WINDOWS)
        self._windows = min(wanted, room.data_bytes // window_bytes(layers)) + feed.CHUNK
        self._split = functools.partial(_shaped, self._mesh, P(DATA))
        self._state = steps.initial_state("both", layers, _CLASSES, seed=0)
        self._states = jax.tree.map(lambda leaf: self._split((self._wave, *leaf.shape), leaf.dtype), self._state)
        self._data = self._cells(count * self._windows)
        self._rows = self._split((self._wave, feed.CALL_STEPS, steps.BATCH))
        self._number = _shaped(self._mesh, P(), ())

    def training(self, convolution: str | None = None) -> Program:
        function = steps.training_program(self._mesh, self._tuning.kernels(convolution))
        numbers = _shaped(self._mesh, P(), (), np.uint32), self._number, self._number
        compiled = function.lower(self._states, self._data, self._rows, self._rows, *numbers).compile()
        if convolution is None:
            return self._program("training", compiled)
        return self._program(f"training, {convolution}", compiled)._replace(planned_bytes=None)

    def evaluation(self) -> Program:
        function = steps.evaluation_program(self._mesh, self._tuning.kernels())
        compiled = function.lower(self._states.cnns, self._data, self._rows, self._number).compile()
        return self._program("evaluation", compiled)

    def delta(self) -> Program:
        cnns = jax.tree.map(lambda leaf: _shaped(self._mesh, P(), leaf.shape, leaf.dtype), self._state.cnns)
        rows = self._mesh.size * delta.BATCH
        function = delta.delta_program(self._mesh, "guided", self._tuning.exact)
        compiled = function.lower(cnns, self._cells(rows), self._split((rows,))).compile()
        planned = delta.working_bytes(self._layers, PAPER)
        return Program("Delta", self._card, hlo.kernels(compiled.as_text()), 1, rows, _bytes(compiled), planned, 0)

    def naive_training(self) -> Program:
        """One step as memojax 0.2.1 took it: `vmap` of each taxonomy's gradient, in float32, with a CPU's kernels."""
        convolve = functools.partial(direct.convolve, precision=FLOAT32)
        block = functools.partial(direct.block, convolve=convolve, pool=pool.fenced)
        step = functools.partial(steps.step, key=jax.random.key(0), kernels=Kernels(block, dense.product_in_short_sums))
        batches = self._split((self._wave, steps.BATCH, *self._data.shape[1:]), np.float16)
        compiled = jax.jit(jax.vmap(step)).lower(self._states, batches, self._split(batches.shape[:2])).compile()
        kernels = hlo.kernels(compiled.as_text() or "")
        return Program("training of 0.2.1", self._card, kernels, 1, self._wave, _bytes(compiled), None, 0)

    def _cells(self, windows: int) -> jax.ShapeDtypeStruct:
        return self._split((windows, len(POOLINGS), self._layers, PAPER.cells), np.float16)

    def _program(self, name: str, compiled: Any) -> Program:
        data, trips = self._windows * window_bytes(self._layers), feed.CALL_STEPS
        planned = data + self._at_once * capacity.taxonomy_bytes(self._layers, PAPER, self._tuning)
        kernels = hlo.kernels(compiled.as_text(), trips)
        return Program(name, self._card, kernels, trips, self._wave * trips, _bytes(compiled), planned, data)
