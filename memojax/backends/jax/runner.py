"""Compiles each pass once, at a batch that fits the device, and feeds it any number of rows."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices
from memojax.backends.jax import sizing
from memojax.backends.jax.passes import Pass, Shared
from memojax.backends.jax.tuning import tuning_for
from memojax.errors import UserError
from memojax.lanes import read_ahead
from memojax.model.decoder import Decoder

_SMALL_JOB_DIVISOR = 8


class Program(NamedTuple):
    compiled: Any
    batch: int  # rows on each group of devices that shares a model
    bytes: int  # on one device by the compiler's count, weights included


class Runner:
    """The decoder may hold only the shapes of its weights, if its programs are compiled and never run."""

    def __init__(self, decoder: Decoder, mesh: Mesh, memory: int, batch_size: int | None = None) -> None:
        self.decoder = decoder
        self.mesh = mesh
        self.tuning = tuning_for(mesh)
        self.replicas = mesh.shape[devices.DATA]
        self._memory = memory
        self.batch_size = batch_size
        self._programs: dict[tuple, Program] = {}
        self._lock = threading.Lock()
        weights, tree = jax.tree.flatten(decoder)
        self._form = tree, tuple((w.shape, w.dtype) for w in weights), mesh, self.tuning, batch_size
        self._parameters = sum(weight.size for weight in weights)
        self._weight_bytes = sum(math.prod(w.sharding.shard_shape(w.shape)) * w.dtype.itemsize for w in weights)

    def share_programs(self, other: "Runner") -> None:
        """Keeps the programs with the other's from now on. One serves all models that differ only in their values."""
        self._programs = other._programs

    def may_round(self) -> bool:
        """Tells whether copies of the weights in bfloat16 would be faster, and whether there is ample room for them.

        Several processes get none, since their processors may differ and all must run the same programs.
        """
        return self.tuning.fast_bfloat16 and jax.process_count() == 1 and 3 * self._weight_bytes <= self._memory

    def rounded(self, keep_qkv: bool = False) -> "Runner":
        """Returns a runner with a copy of the blocks' matrices in bfloat16.

        With Pythia's large attention scores, rounding `qkv` moves a few margins five times as far as all the rest.
        """

        def round_(path: tuple, weight: jax.Array) -> jax.Array:
            is_kept = weight.ndim < 3 or (keep_qkv and "qkv" in jax.tree_util.keystr(path))
            return weight if is_kept else weight.astype("bfloat16")

        decoder = jax.tree.map_with_path(round_, self.decoder)
        runner = Runner(decoder, self.mesh, self._memory - self._weight_bytes, self.batch_size)
        runner.share_programs(self)
        return runner

    def flops(self, tokens: float) -> float:
        """Returns about the arithmetic of reading so many tokens."""
        return 2 * tokens * self._parameters

    def outweighs_compiling(self, tokens: float) -> bool:
        """Tells whether one device takes longer to read so many tokens than to get one more program."""
        return self.flops(tokens) > self.tuning.compile_flops

    def full_batch(self, pass_: Pass) -> int:
        """Returns the rows that all devices together take at once, where memory allows."""
        return sizing.wanted_batch(pass_, self.tuning, self.batch_size) * self.replicas

    def run(self, pass_: Pass, rows: tuple, shared: Shared = Shared()) -> Any:
        """Returns the pass's results as NumPy arrays. `rows` has its arguments that have an entry for each row."""
        count = len(rows[0])
        padding = self.full_batch(pass_) - count
        if padding >= count and self.outweighs_compiling(padding * pass_.length / self.replicas):
            pass_ = dataclasses.replace(pass_, batch_divisor=_SMALL_JOB_DIVISOR * pass_.batch_divisor)
        program = self.program(pass_, rows, shared)
        shared = jax.tree.map(lambda a: a if isinstance(a, jax.Array) else devices.put(a, self.mesh, P()), shared)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *self._batches(program, rows, shared))

    def program(self, pass_: Pass, rows: tuple, shared: Shared = Shared()) -> Program:
        """Returns the pass's program for arguments of these shapes. The number of rows does not matter."""

        def shaped(array: Any, shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

        row_shapes = jax.tree.map(lambda array: shaped(array, (0, *array.shape[1:]), P(devices.DATA)), rows)
        shared_shapes = jax.tree.map(lambda array: shaped(array, array.shape, P()), shared)
        key = pass_, row_shapes, shared_shapes, self._form
        with self._lock:
            if key not in self._programs:
                self._programs[key] = self._compile(pass_, row_shapes, shared_shapes)
            return self._programs[key]

    def _compile(self, pass_: Pass, row_shapes: tuple, shared_shapes: Shared) -> Program:
        """Compiles the pass at the batch that is fastest, and at smaller ones until the compiler's figure fits."""
        batch = self.full_batch(pass_) // self.replicas
        room = sizing.usable(self._memory) - self._weight_bytes
        while True:
            compiled = self._lower(pass_, row_shapes, shared_shapes, batch).compile()
            use: Any = compiled.memory_analysis()
            # The results of one batch are still on the device while the next one runs.
            working = self.lanes * use.temp_size_in_bytes + 2 * use.output_size_in_bytes
            if working <= room:
                total = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
                return Program(compiled, batch, total)
            if batch == 1:
                raise UserError(
                    f"too little memory: one row of {pass_.length} tokens needs {working / 1e9:.1f} GB beside the "
                    f"model's weights, and a device has {room / 1e9:.1f} GB left; try a larger --model_shards"
                )
            batch = sizing.smaller_batch(batch, room / working)

    def _lower(self, pass_: Pass, row_shapes: tuple, shared_shapes: Shared, batch: int) -> Any:
        """Traces the pass for one batch, with its rows split over the devices."""

        def program(decoder: Decoder, shared: Shared, rows: tuple) -> Any:
            return pass_(decoder, self.tuning, shared, *rows)

        program.__name__ = type(pass_).__name__.lower()
        weights = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), self.decoder)
        rows = jax.tree.map(lambda one: one.update(shape=(batch * self.replicas, *one.shape[1:])), row_shapes)
        specs = jax.tree.map(lambda one: one.sharding.spec, (weights, shared_shapes, rows))
        split = jax.shard_map(program, mesh=self.mesh, in_specs=specs, out_specs=P(devices.DATA), check_vma=False)
        return jax.jit(split, keep_unused=True).lower(weights, shared_shapes, rows)

    def _batches(self, program: Program, rows: tuple, shared: Shared) -> Iterator[Any]:
        """Yields each batch's results. The last is filled up with copies of its last row, to the compiled shape."""
        size = program.batch * self.replicas
        starts = range(0, len(rows[0]), size)

        def queue(start: int) -> Any:
            batch = jax.tree.map(lambda array: array.take(range(start, start + size), 0, mode="clip"), rows)
            with self._lock:  # Devices that share a model must get the programs of two threads in one order.
                return program.compiled(self.decoder, shared, devices.put(batch, self.mesh, P(devices.DATA)))

        if self.lanes > 1:
            return read_ahead(lambda start: devices.gather(queue(start)), starts, self.lanes)
        # The next batch is queued before the last is fetched, so the device never waits.
        queued = itertools.chain(map(queue, starts), [None])
        return (devices.gather(batch) for batch, _next in itertools.pairwise(queued))

    @property
    def lanes(self) -> int:
        """The batches that run side by side. Several devices must get theirs in order."""
        return self.tuning.lanes if self.mesh.size == 1 else 1
