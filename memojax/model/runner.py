"""Compiles each pass once, at a batch that fits the device, and feeds it any number of rows."""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices
from memojax.errors import UserError
from memojax.kernels.tuning import tuning_for
from memojax.lanes import read_ahead
from memojax.model import sizing
from memojax.model.decoder import Decoder
from memojax.model.passes import Pass

_THINNER = 8


class Program(NamedTuple):
    function: Any  # jitted
    arguments: tuple  # their shapes and shardings, the decoder's first
    compiled: jax.stages.Compiled
    batch: int  # rows on each group of devices that shares a model
    bytes: int  # on one device by the compiler's count, weights included


class Runner:
    """The decoder may hold only the shapes of its weights, if its programs are compiled and never run."""

    def __init__(self, decoder: Decoder, mesh: Mesh, memory: int, batch_size: int | None = None) -> None:
        self.decoder, self.mesh, self.tuning = decoder, mesh, tuning_for(mesh)
        self.replicas = mesh.shape[devices.DATA]
        self._memory, self._batch_size = memory, batch_size
        self._programs: dict[Pass, Program] = {}
        self._lock = threading.Lock()

    def share_programs(self, other: "Runner") -> None:
        """Uses the other's compiled programs from now on, if the two differ only in the values of their weights."""

        def form(runner: Runner) -> tuple:
            weights, tree = jax.tree.flatten(runner.decoder)
            return tree, [(w.shape, w.dtype) for w in weights], runner.mesh, runner.tuning, runner._batch_size

        if form(self) == form(other):
            self._programs = other._programs

    def may_round(self) -> bool:
        """Tells whether copies of the weights in bfloat16 would be faster, and whether there is ample room for them.

        Several processes get none, since their processors may differ and all must run the same programs.
        """
        return self.tuning.rough_tries and jax.process_count() == 1 and 3 * self._weight_bytes <= self._memory

    def rounded(self) -> "Runner":
        """Returns a runner with a copy of the blocks' matrices in bfloat16."""
        decoder = jax.tree.map(lambda weight: weight.astype("bfloat16") if weight.ndim == 3 else weight, self.decoder)
        return Runner(decoder, self.mesh, self._memory - self._weight_bytes, self._batch_size)

    def full_batch(self, pass_: Pass) -> int:
        """Returns the rows that all devices together take at once, where memory allows."""
        return sizing.wanted_batch(pass_, self.tuning, self._batch_size) * self.replicas

    def program(self, pass_: Pass) -> Program:
        with self._lock:
            if pass_ not in self._programs:
                self._programs[pass_] = self._compile(pass_)
            return self._programs[pass_]

    def _compile(self, pass_: Pass) -> Program:
        """Compiles the pass at the batch that is fastest, and at smaller ones until the compiler's figure fits."""
        batch = self.full_batch(pass_) // self.replicas
        while True:
            function, arguments = self._jit(pass_, batch)
            compiled = function.lower(*arguments).compile()
            use: Any = compiled.memory_analysis()
            # The results of one batch are still on the device while the next one runs.
            working = self._lanes * use.temp_size_in_bytes + 2 * use.output_size_in_bytes
            room = sizing.usable(self._memory) - self._weight_bytes
            if working <= room:
                total = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
                return Program(function, arguments, compiled, batch, total)
            if batch == 1:
                raise UserError(
                    f"too little memory: one row of {pass_.length} tokens needs {working / 1e9:.1f} GB beside the "
                    f"model's weights, and a device has {room / 1e9:.1f} GB left; try a larger --model_shards"
                )
            batch = sizing.smaller_batch(batch, room / working)

    def run(self, pass_: Pass, by_row: tuple[np.ndarray, ...], shared: tuple = ()) -> Any:
        """Returns the pass's results for all the rows, as NumPy arrays."""
        program = self.program(self._fitted(pass_, len(by_row[0])))
        shared = jax.tree.map(lambda a: a if isinstance(a, jax.Array) else devices.put(a, self.mesh, P()), shared)
        results = list(self._batches(program, by_row, shared))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(by_row[0])], *results)

    def _fitted(self, pass_: Pass, rows: int) -> Pass:
        """A few rows get smaller batches, if filling up a whole one would cost more than another program does."""
        spare = (self.full_batch(pass_) - rows) / self.replicas
        thinner = spare * self.replicas >= rows and self.outweighs_compiling(spare * pass_.length)
        return dataclasses.replace(pass_, thin=_THINNER * pass_.thin) if thinner else pass_

    def outweighs_compiling(self, tokens: float) -> bool:
        """Tells whether one device takes longer to read so many tokens than to get one more program."""
        return 2 * tokens * self._parameters > self.tuning.compile_flops

    def _batches(self, program: Program, by_row: tuple[np.ndarray, ...], shared: tuple) -> Iterator[Any]:
        """The last batch is filled up with copies of its last row, so that every batch has the compiled shape."""
        size = program.batch * self.replicas
        starts = range(0, len(by_row[0]), size)

        def queue(start: int) -> Any:
            part = [array.take(range(start, start + size), 0, mode="clip") for array in by_row]
            part = [
                array.astype(shape.dtype, copy=False) for array, shape in zip(part, program.arguments[1:], strict=False)
            ]
            with self._lock:  # Devices that share a model must get the programs of two threads in one order.
                return program.compiled(self.decoder, *devices.put(part, self.mesh, P(devices.DATA)), *shared)

        if self._lanes > 1:
            yield from read_ahead(lambda start: devices.gather(queue(start)), starts, self._lanes)
            return
        waiting = queue(0)
        for start in starts[1:]:  # The next batch is queued before the last is fetched, so the device never waits.
            queued = queue(start)
            yield devices.gather(waiting)
            waiting = queued
        yield devices.gather(waiting)

    @property
    def _lanes(self) -> int:
        """Several devices must get their batches in order."""
        return self.tuning.lanes if self.mesh.size == 1 else 1

    @functools.cached_property
    def _parameters(self) -> int:
        return sum(weight.size for weight in jax.tree.leaves(self.decoder))

    @functools.cached_property
    def _weight_bytes(self) -> int:
        weights = jax.tree.leaves(self.decoder)
        return sum(int(np.prod(w.sharding.shard_shape(w.shape))) * w.dtype.itemsize for w in weights)

    def _jit(self, pass_: Pass, batch: int) -> tuple[Any, tuple]:
        mesh, tuning = self.mesh, self.tuning

        def placed(shapes: tuple, spec: P) -> tuple:
            return jax.tree.map(lambda shape: shape.update(sharding=NamedSharding(mesh, spec)), shapes)

        by_row, shared = pass_.arguments(batch * self.replicas, self.decoder.architecture)
        weights = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), self.decoder)
        arguments = weights, *placed(by_row, P(devices.DATA)), *placed(shared, P())
        specs = jax.tree.map(lambda argument: argument.sharding.spec, arguments)

        def program(decoder: Decoder, *rest: Any) -> Any:
            return pass_(decoder, tuning, *rest)

        program.__name__ = type(pass_).__name__.lower()
        split = jax.shard_map(program, mesh=mesh, in_specs=specs, out_specs=P(devices.DATA), check_vma=False)
        return jax.jit(split, keep_unused=True), arguments
