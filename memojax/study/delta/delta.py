"""Delta: which attention weights speak for a class and against the others.

The paper defines it head by head, but pooled attention is enough. Under mean pooling every head gets the same gradient,
and under max pooling only the largest gets any. Either way, the maximum over heads of gradient x attention is the
pooled input's gradient times the max-pooled attention.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from memojax import devices, progress
from memojax.lanes import read_ahead
from memojax.shapes import PAPER, POOLINGS, Rows, Shape
from memojax.study.probe.cnn import Affine, Cnn
from memojax.study.probe.kernels.pool import Maps
from memojax.study.probe.steps import BATCH, PADDING, SPLIT, WHOLE, compile_for_devices
from memojax.study.probe.triangle import as_images
from memojax.study.probe.tuning import Kernels, cnn_tuning
from memojax.study.store import Cells

# The windows of a batch in one of a CPU's lanes. Buffers over 32 MB would get fresh pages at every call.
_LANE_BATCH = 4


def working_bytes(layers: int, shape: Shape) -> int:
    """Estimates from above what Delta takes on a device. The figures are fitted to the compiler's for a GPU."""
    return int(1e6 * (50 + 3.8 * layers) * max(shape.cells, PAPER.cells) / PAPER.cells)


@jax.custom_gradient
def guided_relu(inputs: Array) -> tuple:
    """A ReLU that passes a gradient back only where both its input and that gradient are positive."""
    active = inputs > 0
    return jnp.maximum(inputs, 0), lambda gradient: jnp.where(active & (gradient > 0), gradient, 0)


def contrast(cnn: Cnn, maps: Maps, labels: Int[Array, " batch"], gradients: str, kernels: Kernels) -> Maps:
    """Returns the maps' gradient for the true class's logit, less the mean of the gradients for the other classes."""
    relu = guided_relu if gradients == "guided" else jax.nn.relu

    def block(maps: Maps, weights: Affine, causal: bool) -> Maps:
        return kernels.block(maps, weights.kernel[...], weights.bias[...], None, causal)

    def later_layers(hidden: Maps) -> Float[Array, "class batch"]:
        # After a block's own ReLU, a second one changes only the way back.
        hidden = relu(block(relu(hidden), cnn.conv2, causal=False))
        hidden = relu(cnn.dense1(hidden.reshape(-1, len(labels)), kernels.product))
        return cnn.dense2(hidden, kernels.product)

    hidden, to_maps = jax.vjp(lambda maps: block(maps, cnn.conv1, causal=True), maps)
    logits, to_hidden = jax.vjp(later_layers, hidden)
    classes = len(logits)

    def add_class(index: Array, total: Maps) -> Maps:
        (gradient,) = to_hidden(jnp.zeros_like(logits).at[index].set(1))
        return total + gradient * jnp.where(labels == index, 1, -1 / (classes - 1))

    # Guided gradients are not linear in the logit, so each class goes back alone, but only as far as the first block:
    # that is linear, and most of the work.
    return to_maps(jax.lax.fori_loop(0, classes, add_class, jnp.zeros_like(hidden)))[0]


def batch_delta(
    cnns: list[Cnn],
    cells: Float[Array, "batch pooling layer cell"],
    labels: Int[Array, " batch"],
    gradients: str,
    kernels: Kernels,
) -> Float[Array, "class layer query key"]:
    """Returns, for each class, the sum over its windows of the mean over the CNNs. Padding counts nowhere."""
    maps = jax.lax.map(as_images, cells.swapaxes(0, 1))

    def add_cnn(total: Maps, cnn_and_pooling: tuple) -> tuple[Maps, None]:
        cnn, pooling = cnn_and_pooling
        values = contrast(cnn, maps[pooling], labels, gradients, kernels)
        peak = values.max((0, 1, 2))
        return total + jnp.maximum(values, 0) * jnp.where(peak > 0, 1 / peak, 0), None

    # CNNs of one shape run in a loop and share buffers. Side by side, page faults take a quarter of a CPU's time.
    total = jnp.zeros_like(maps[0])
    for shape in sorted({cnn.conv1.kernel[...].shape for cnn in cnns}):
        alike = [cnn for cnn in cnns if cnn.conv1.kernel[...].shape == shape]
        weights = map(jnp.stack, zip(*map(jax.tree.leaves, alike), strict=True))
        stacked = jax.tree.unflatten(jax.tree.structure(alike[0]), weights)
        poolings = jnp.array([POOLINGS.index(cnn.variant.pooling) for cnn in alike])
        total, _ = jax.lax.scan(add_cnn, total, (stacked, poolings))
    members = jax.nn.one_hot(labels, len(cnns[0].dense2.bias)) / len(cnns)
    return jnp.matmul(total * maps[POOLINGS.index("max")], members, precision="highest").transpose(3, 2, 0, 1)


@functools.cache
def delta_program(mesh: Mesh, gradients: str, kernels: Kernels) -> Any:
    """Returns the program (cnns, cells, labels) -> each device's `batch_delta`."""

    def on_device(cnns: list[Cnn], cells: Array, labels: Array) -> Array:
        return batch_delta(cnns, cells, labels, gradients, kernels)[None]

    return compile_for_devices(on_device, mesh, (WHOLE, SPLIT, SPLIT))


def delta(
    cnns: list[Cnn], read: Callable[[Rows], Cells], rows: Rows, labels: np.ndarray, gradients: str = "guided"
) -> Float[np.ndarray, "class layer query key"]:
    """Returns Delta for these rows of the store: the mean over each class's windows and over the CNNs."""
    mesh = devices.mesh()
    program = delta_program(mesh, gradients, cnn_tuning().exact)
    weights = devices.put(cnns, mesh, WHOLE)
    lanes = cnn_tuning().lanes if mesh.size == 1 else 1  # Several devices must get their programs in order.
    size = _LANE_BATCH if lanes > 1 else BATCH * mesh.size
    starts = range(0, len(rows), size)
    padded_labels = np.pad(labels, (0, size), constant_values=PADDING)

    def load(start: int) -> tuple:
        places = np.arange(start, start + size)
        return devices.put((read(rows.take(places, mode="clip")), padded_labels[places]), mesh, SPLIT)

    results = read_ahead(lambda batch: devices.gather(program(weights, *batch)), read_ahead(load, starts), lanes)
    total: Any = 0
    with progress.bar("Localizing", len(rows), quiet_for=1) as bar:
        for start, sums in zip(starts, results, strict=True):
            total += sums.sum(0, np.float64)
            bar.update(min(size, len(rows) - start))
    class_sizes = np.bincount(labels, minlength=len(total)).clip(1)
    return (total / class_sizes.reshape(-1, 1, 1, 1)).astype(np.float32)
