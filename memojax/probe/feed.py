"""Gets a wave's attention to its devices: all of it once if it fits, else a few steps' worth at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Int

from memojax.attention.store import Cells
from memojax.devices import DATA
from memojax.probe.steps import BATCH
from memojax.shapes import CELLS, POOLINGS, Rows

# Steps in one call of a compiled program.
CALL_STEPS = 32

# read(rows, out) fills `out` with those rows of the store.
Reader = Callable[[Rows, Cells], object]
CallRows = Int[np.ndarray, "taxonomy step batch"]


def in_calls(values: Int[np.ndarray, "taxonomy window"], padding: int | None = None) -> list[tuple[CallRows, int]]:
    """Cut into calls of one shape, each with its number of real steps. Without `padding` the last value repeats."""
    size, count = CALL_STEPS * BATCH, values.shape[1]
    margin = ((0, 0), (0, -count % size))
    padded = np.pad(values, margin, "edge") if padding is None else np.pad(values, margin, constant_values=padding)
    calls = padded.astype(np.int32).reshape(len(values), -1, CALL_STEPS, BATCH).swapaxes(0, 1)
    return [(call, min(CALL_STEPS, -(-(count - index * size) // BATCH))) for index, call in enumerate(calls)]


def rows_by_device(rows: np.ndarray, devices: int) -> list[Rows]:
    """The distinct rows that each device's taxonomies use. `rows` has the taxonomies on its first axis."""
    return [np.unique(part) for part in np.split(rows, devices)]


class Feed:
    def __init__(self, read: Reader, layers: int, mesh: Mesh, rows: np.ndarray, capacity: int) -> None:
        """`rows` are all that the wave will ask for. Each device has room for `capacity` windows."""
        self._read, self._mesh = read, mesh
        self._shape = (capacity, len(POOLINGS), layers, CELLS)
        held = rows_by_device(rows, mesh.size)
        self._resident = (held, self._load(held)) if max(map(len, held)) <= capacity else None

    def __call__(self, calls: list[CallRows]) -> Iterator[tuple[jax.Array, CallRows]]:
        """For each call: the data, and where in its device's part of the data each window is."""
        if self._resident:
            held, data = self._resident
            yield from ((data, _places(rows, held)) for rows in calls)
            return
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(self._stream, calls[0])
            for rows in calls[1:]:
                ready = ahead.result()
                ahead = pool.submit(self._stream, rows)
                yield ready
            yield ahead.result()

    def _stream(self, rows: CallRows) -> tuple[jax.Array, CallRows]:
        held = rows_by_device(rows, self._mesh.size)
        return self._load(held), _places(rows, held)

    def _load(self, held: list[Rows]) -> jax.Array:
        parts = []
        for device, rows in zip(self._mesh.devices.flat, held, strict=True):
            if device.process_index == jax.process_index():
                cells = np.zeros(self._shape, np.float16)
                self._read(rows, cells[: len(rows)])
                parts.append(jax.device_put(cells, device).block_until_ready())
        shape = (self._mesh.size * self._shape[0], *self._shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self._mesh, P(DATA)), parts)


def _places(rows: CallRows, held: list[Rows]) -> CallRows:
    parts = zip(held, np.split(rows, len(held)), strict=True)
    return np.concatenate([np.searchsorted(have, want) for have, want in parts]).astype(np.int32)
