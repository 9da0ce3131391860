"""Delta: which attention weights speak for a class and against the others.

The paper defines it head by head, but pooled attention is enough. Under mean pooling every head gets the same gradient,
and under max pooling only the largest gets any. Either way, the maximum over heads of gradient x attention is the
pooled input's gradient times the max-pooled attention.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax import devices, progress
from memojax.lanes import read_ahead
from memojax.shapes import PAPER, POOLINGS, Rows, Shape
from memojax.study.delta.contrast import contrast
from memojax.study.probe.cnn import Cnn
from memojax.study.probe.triangle import as_images
from memojax.study.probe.tuning import Kernels, cnn_tuning
from memojax.study.store import Cells

BATCH = 16

Images = Float[Array, "y x layer batch"]


def working_bytes(layers: int, shape: Shape) -> int:
    """Estimates from above what Delta takes on a device. The figures are fitted to the compiler's for a GPU."""
    return int(1e6 * (50 + 3.8 * layers) * max(shape.cells, PAPER.cells) / PAPER.cells)


def _by_shape(cnns: list[Cnn]) -> Iterator[tuple[Cnn, Int[Array, " cnn"]]]:
    """Stacks the weights of the CNNs of each shape, and also returns the pooling that each reads."""
    for shape in sorted({cnn.conv1.kernel[...].shape for cnn in cnns}):
        alike = [cnn for cnn in cnns if cnn.conv1.kernel[...].shape == shape]
        weights = map(jnp.stack, zip(*map(jax.tree.leaves, alike), strict=True))
        poolings = jnp.array([POOLINGS.index(cnn.variant.pooling) for cnn in alike])
        yield jax.tree.unflatten(jax.tree.structure(alike[0]), weights), poolings


def batch_delta(
    cnns: list[Cnn],
    cells: Float[Array, "batch pooling layer cell"],
    labels: Int[Array, " batch"],
    gradients: str,
    kernels: Kernels,
) -> Float[Array, "class layer query key"]:
    """Returns, for each class, the sum over its windows of the mean over the CNNs. A label of -1 counts nowhere."""
    maps = jax.lax.map(as_images, cells.swapaxes(0, 1))

    def add(total: Images, one: tuple[Cnn, Array]) -> tuple[Images, None]:
        cnn, pooling = one
        values = contrast(cnn, maps[pooling], labels, gradients, kernels)
        peak = values.max((0, 1, 2))
        return total + jnp.maximum(values, 0) * jnp.where(peak > 0, 1 / peak, 0), None

    # In a loop the CNNs share their buffers. Side by side, page faults take a quarter of a CPU's time.
    total = jnp.zeros_like(maps[0])
    for alike in _by_shape(cnns):
        total, _ = jax.lax.scan(add, total, alike)
    members = jax.nn.one_hot(labels, len(cnns[0].dense2.bias)) / len(cnns)
    return jnp.matmul(total * maps[POOLINGS.index("max")], members, precision="highest").transpose(3, 2, 0, 1)


@functools.cache
def delta_program(mesh: Mesh, gradients: str, kernels: Kernels) -> Any:
    """Returns the program (cnns, cells, labels) -> each device's `batch_delta`."""

    def on_device(cnns: list[Cnn], cells: Array, labels: Array) -> Array:
        return batch_delta(cnns, cells, labels, gradients, kernels)[None]

    split = P(devices.DATA)
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), split, split), out_specs=split, check_vma=False))


def delta(
    cnns: list[Cnn], read: Callable[[Rows], Cells], chosen: Rows, labels: np.ndarray, gradients: str = "guided"
) -> Float[np.ndarray, "class layer query key"]:
    """Returns the mean over each class's windows and over the CNNs."""
    mesh = devices.mesh()
    program = delta_program(mesh, gradients, cnn_tuning(mesh).exact)
    size, weights = BATCH * mesh.size, devices.put(cnns, mesh, P())

    def load(start: int) -> tuple[Array, Array]:
        part, targets = chosen[start : start + size], labels[start : start + size].astype(np.int32)
        margin = (0, size - len(part))
        batch = read(np.pad(part, margin, "edge")), np.pad(targets, margin, constant_values=-1)
        return devices.put(batch, mesh, P(devices.DATA))

    total: Any = 0
    starts = range(0, len(chosen), size)
    with progress.bar("Localizing", len(chosen), quiet_for=1) as bar:
        for start, batch in zip(starts, read_ahead(load, starts), strict=True):
            total += devices.gather(program(weights, *batch)).sum(0, dtype=np.float64)
            bar.update(min(size, len(chosen) - start))
    return (total / np.bincount(labels, minlength=len(total)).clip(1)[:, None, None, None]).astype(np.float32)
