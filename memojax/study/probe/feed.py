"""Gets attention from the store to the devices, one call ahead of the program that uses it."""

import functools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Int

from memojax import devices
from memojax.devices import DATA
from memojax.lanes import read_ahead
from memojax.shapes import Rows
from memojax.study.probe.steps import BATCH
from memojax.study.store import Cells

# Steps in one call of a compiled program.
CALL_STEPS = 32
# Windows that go to a device in one transfer.
CHUNK = 64
_READING_THREADS = 4

# read(rows, out) fills `out` with those rows of the store.
Reader = Callable[[Rows, Cells], object]
CallRows = Int[np.ndarray, "taxonomy step batch"]


def in_calls(values: Int[np.ndarray, "taxonomy window"], padding: int | None = None) -> list[tuple[CallRows, int]]:
    """Returns calls of one shape, each with its number of real steps. Without `padding` the last value repeats."""
    size, count = CALL_STEPS * BATCH, values.shape[1]
    margin = ((0, 0), (0, -count % size))
    padded = np.pad(values, margin, "edge") if padding is None else np.pad(values, margin, constant_values=padding)
    calls = padded.astype(np.int32).reshape(len(values), -1, CALL_STEPS, BATCH).swapaxes(0, 1)
    return [(call, min(CALL_STEPS, -(-(count - index * size) // BATCH))) for index, call in enumerate(calls)]


def rows_by_device(rows: np.ndarray, devices: int) -> list[Rows]:
    """Returns the distinct rows that each device's taxonomies use. `rows` has the taxonomies on its first axis."""
    return [np.unique(part) for part in np.split(rows, devices)]


@functools.cache
def _programs(mesh: Mesh) -> tuple[Any, Any]:
    """Returns the programs that make the devices' buffers and that write a chunk into each, in place."""

    def make_buffers(shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros(shape, jnp.float16)

    def write_chunk(data: jax.Array, chunk: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(data, chunk, start[0], 0)

    return (
        jax.jit(make_buffers, static_argnums=0, out_shardings=NamedSharding(mesh, P(DATA))),
        jax.jit(jax.shard_map(write_chunk, mesh=mesh, in_specs=P(DATA), out_specs=P(DATA)), donate_argnums=0),
    )


class Feed:
    """A buffer on each device, which takes in windows as calls first need them and keeps them until it is full.

    Training therefore starts at once, and where all windows fit, each is read once for all epochs and taxonomies.
    """

    def __init__(self, read: Reader, window: tuple[int, ...], mesh: Mesh, capacity: int) -> None:
        """`window` is the shape of one window's attention. `capacity` must cover a device's windows of one call."""
        self._read, self._window, self._mesh, self._capacity = read, window, mesh, capacity
        make_buffers, self._write_chunk = _programs(mesh)
        # A last chunk's padding lands behind the windows, so there is room for one chunk more.
        self._data = make_buffers((mesh.size * (capacity + CHUNK), *window))
        self._held = [np.empty(0, np.int64)] * mesh.size

    def __call__(self, calls: Sequence[CallRows]) -> Generator[tuple[jax.Array, jax.Array]]:
        """Yields the buffers and each window's place in its device's buffer. They are valid until the next call's."""
        for chunks, places in read_ahead(self._fetch, calls):
            while chunks:
                self._data = self._write_chunk(self._data, *chunks.pop(0))
            yield self._data, places

    def _fetch(self, rows: CallRows) -> tuple[list[tuple[jax.Array, jax.Array]], jax.Array]:
        wanted = rows_by_device(rows, self._mesh.size)
        if any(len(np.union1d(*both)) > self._capacity for both in zip(self._held, wanted, strict=True)):
            self._held = [held[:0] for held in self._held]
        starts = np.array([len(held) for held in self._held], np.int32)
        missing = [np.setdiff1d(want, held) for want, held in zip(wanted, self._held, strict=True)]
        self._held = [np.concatenate(both) for both in zip(self._held, missing, strict=True)]
        counts = np.array([len(part) for part in missing], np.int32)

        def chunk(offset: int) -> tuple[jax.Array, jax.Array]:
            cells = self._load([part[offset : offset + CHUNK] for part in missing])
            return cells, devices.put(starts + counts.clip(max=offset), self._mesh, P(DATA))

        with ThreadPoolExecutor(_READING_THREADS) as pool:
            chunks = list(pool.map(chunk, range(0, counts.max(), CHUNK)))
        return chunks, devices.put(_places(rows, self._held), self._mesh, P(DATA))

    def _load(self, rows_of_device: list[Rows]) -> jax.Array:
        parts = []
        for device, rows in zip(self._mesh.devices.flat, rows_of_device, strict=True):
            if device.process_index == jax.process_index():
                parts.append(cells := np.empty((CHUNK, *self._window), np.float16))
                cells[len(rows) :] = 0
                if len(rows):
                    self._read(rows, cells[: len(rows)])
        return _transfer(parts, self._mesh)


def _transfer(chunks: list[Cells], mesh: Mesh) -> jax.Array:
    """Takes a chunk for each device of this process."""
    parts = list(map(jax.device_put, chunks, mesh.local_devices))
    shape = (mesh.size * CHUNK, *chunks[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, P(DATA)), parts)


def _places(rows: CallRows, held: list[Rows]) -> CallRows:
    places = []
    for have, want in zip(held, np.split(rows, len(held)), strict=True):
        order = np.argsort(have)
        places.append(order[np.searchsorted(have, want, sorter=order)])
    return np.concatenate(places).astype(np.int32)
