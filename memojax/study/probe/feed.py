"""Gets attention from the store to the devices, one call ahead of the program that uses it."""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from memojax import devices
from memojax.lanes import read_ahead
from memojax.shapes import Rows
from memojax.study.probe.steps import BATCH, SPLIT, compile_for_devices
from memojax.study.store import Cells

# Steps in one call of a compiled program.
CALL_STEPS = 32
# Windows that go to a device in one transfer.
CHUNK = 64
_READING_THREADS = 4

# read(rows, out) fills `out` with those rows of the store.
AttentionReader = Callable[[Rows, Cells], object]
CallRows = Int[np.ndarray, "taxonomy step batch"]


def rounded_capacity(windows: int) -> int:
    """Rounds up to a power of two. A buffer's size shapes the compiled programs, which models and seeds thus share."""
    return max(CALL_STEPS * BATCH, 1 << (windows - 1).bit_length())


@functools.cache
def _programs(mesh: Mesh) -> tuple[Any, Any]:
    """Returns the programs that make the devices' buffers and that write a chunk into each, in place."""

    def write_chunk(buffer: Array, chunk: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(buffer, chunk, start[0], 0)

    make_buffers = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=NamedSharding(mesh, SPLIT))
    return make_buffers, compile_for_devices(write_chunk, mesh, SPLIT, donate_argnums=0)


class Feed:
    """A buffer on each device, which takes in windows as calls first need them and keeps them until it is full.

    Training therefore starts at once, and where all windows fit, each is read once for all epochs and taxonomies.
    """

    def __init__(self, read: AttentionReader, window: tuple[int, ...], capacity: int) -> None:
        """`window` is the shape of one window's attention. `capacity` must cover a device's windows of one call."""
        self._read = read
        self._window = window
        self._capacity = capacity
        self._mesh = mesh = devices.mesh()
        make_buffers, self._write_chunk = _programs(mesh)
        # A last chunk's padding lands behind the windows, so there is room for one chunk more.
        self._buffers = make_buffers((mesh.size * (capacity + CHUNK), *window), np.float16)
        self._held = [np.empty(0, int)] * mesh.size  # the rows that each buffer holds, in their order there

    def __call__(self, calls: Iterable[CallRows]) -> Generator[tuple[Array, Array]]:
        """Yields the buffers and each window's place in its device's buffer. They are valid until the next call's."""
        for chunks, places in read_ahead(self._fetch, calls):
            while chunks:
                self._buffers = self._write_chunk(self._buffers, *chunks.pop(0))
            yield self._buffers, places

    def _fetch(self, rows: CallRows) -> tuple[list, Array]:
        """Sends the devices the windows of a call that they lack, and returns those chunks and the windows' places."""
        mesh = self._mesh
        wanted = rows.reshape(mesh.size, -1)
        held = self._held
        if max(map(len, map(np.union1d, held, wanted))) > self._capacity:
            held = [own[:0] for own in held]
        missing = list(map(np.setdiff1d, wanted, held))
        self._held = list(map(np.append, held, missing))

        def send_chunk(offset: int) -> tuple[Array, Array]:
            chunks = []
            for device, own in zip(mesh.devices.flat, missing, strict=True):
                if device in mesh.local_devices:
                    chunks.append(self._read_chunk(own[offset : offset + CHUNK]))
            starts = [len(old) + min(offset, len(new)) for old, new in zip(held, missing, strict=True)]
            return _transfer(chunks, mesh), devices.put(np.array(starts, np.int32), mesh, SPLIT)

        chunks = list(read_ahead(send_chunk, range(0, max(map(len, missing)), CHUNK), _READING_THREADS))
        places = list(map(pc.index_in, wanted, map(pa.array, self._held)))
        return chunks, devices.put(np.reshape(places, rows.shape), mesh, SPLIT)

    def _read_chunk(self, rows: Rows) -> Cells:
        """Returns the attention of these rows, filled up to a chunk with zeros."""
        cells = np.empty((CHUNK, *self._window), np.float16)
        cells[len(rows) :] = 0
        if len(rows):
            self._read(rows, cells[: len(rows)])
        return cells


def _transfer(chunks: list[Cells], mesh: Mesh) -> Array:
    """Puts a chunk on each device of this process, and returns all devices' chunks as one array."""
    parts = list(map(jax.device_put, chunks, mesh.local_devices))
    shape = (mesh.size * CHUNK, *chunks[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SPLIT), parts)
