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
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax import devices, progress
from memojax.attention.store import Cells
from memojax.attention.triangle import as_images
from memojax.localize.guided import RELUS
from memojax.probe import direct, rows, spectral
from memojax.probe.cnn import Cnn
from memojax.shapes import POOLINGS, Rows

BATCH = 16

Images = Float[Array, "y x layer batch"]


def contrast(cnn: Cnn, maps: Images, labels: Int[Array, " batch"], gradients: str) -> Images:
    """The gradient of the true class's logit, less the mean of the other classes' gradients."""
    kernel = cnn.conv1.kernel[...]
    convolved = (rows.convolve_causal if devices.on_cpu() else direct.convolve)(maps, kernel)
    logits, back = jax.vjp(lambda convolved: cnn.after_conv1(convolved, RELUS[gradients]), convolved)
    classes = len(logits)
    # Guided gradients are not linear in the logit, so each class goes back alone, but only as far as the first
    # convolution: that is linear, and most of the work.
    total = sum(
        back(jnp.zeros_like(logits).at[index].set(1))[0] * jnp.where(labels == index, 1, -1 / (classes - 1))
        for index in range(classes)
    )
    # No ties are left to break on the way back, so a CPU may use the transform.
    margin = (len(kernel) - 1,) * 2
    padded, flipped = jnp.pad(total, (margin, margin, (0, 0), (0, 0))), kernel[::-1, ::-1].swapaxes(2, 3)
    return (spectral if devices.on_cpu() else direct).convolve(padded, flipped)


def batch_delta(
    cnns: list[Cnn], cells: Float[Array, "batch pooling layer cell"], labels: Int[Array, " batch"], gradients: str
) -> Float[Array, "class layer query key"]:
    """For each class, the sum over its windows of the mean over the CNNs. A label of -1 counts nowhere."""
    maps = {pooling: as_images(cells[:, index]) for index, pooling in enumerate(POOLINGS)}
    total = jnp.zeros_like(maps["max"])
    for cnn in cnns:
        values = contrast(cnn, maps[cnn.variant.pooling], labels, gradients)
        peak = values.max((0, 1, 2))
        total += jnp.maximum(values, 0) * jnp.where(peak > 0, 1 / peak, 0)
    members = jax.nn.one_hot(labels, len(cnns[0].dense2.bias)) / len(cnns)
    return jnp.matmul(total * maps["max"], members, precision="highest").transpose(3, 2, 0, 1)


@functools.cache
def _program(mesh: Mesh, gradients: str) -> Any:
    def on_device(cnns: list[Cnn], cells: Array, labels: Array) -> Array:
        return batch_delta(cnns, cells, labels, gradients)[None]

    split = P(devices.DATA)
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), split, split), out_specs=split, check_vma=False))


def delta(
    cnns: list[Cnn], read: Callable[[Rows], Cells], chosen: Rows, labels: np.ndarray, gradients: str = "guided"
) -> Float[np.ndarray, "class layer query key"]:
    """The mean over each class's windows and over the CNNs."""
    mesh = devices.mesh()
    size, weights = BATCH * mesh.size, devices.put(cnns, mesh, P())
    total: Any = 0
    with progress.bar("Localizing", len(chosen), quiet_for=1) as bar:
        for start in range(0, len(chosen), size):
            part, targets = chosen[start : start + size], labels[start : start + size].astype(np.int32)
            margin = (0, size - len(part))
            batch = read(np.pad(part, margin, "edge")), np.pad(targets, margin, constant_values=-1)
            sums = _program(mesh, gradients)(weights, *devices.put(batch, mesh, P(devices.DATA)))
            total += devices.gather(sums).sum(0, dtype=np.float64)
            bar.update(len(part))
    return (total / np.bincount(labels, minlength=len(total)).clip(1)[:, None, None, None]).astype(np.float32)
