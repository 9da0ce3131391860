"""A direct convolution as one matrix product for each output row, for localization on a CPU.

Its forward pass cannot use `spectral`, whose rounding would break the pools' ties between equal patches at random.
XLA's own CPU convolution keeps them, but with many input channels it is many times slower than this.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.probe.direct import Kernel
from memojax.probe.pool import Maps

# Output rows that share one width. Bands may round differently, so this is even: no pool's cell spans two.
_BAND = 20


def convolve(maps: Maps, kernel: Kernel) -> Maps:
    return _convolve(maps.swapaxes(1, 2), kernel)


def convolve_causal(maps: Maps, kernel: Kernel) -> Maps:
    """`maps` must be zero above the diagonal. Most outputs that see only those zeros are not computed."""
    side, outputs = len(kernel), len(maps) - len(kernel) + 1
    by_row, bands = maps.swapaxes(1, 2), []
    for top in range(0, outputs, _BAND):
        bottom = min(top + _BAND, outputs) + side - 1
        band = _convolve(by_row[top:bottom, :, : bottom + side - 1], kernel)
        bands.append(jnp.pad(band, ((0, 0), (0, outputs - band.shape[1]), (0, 0), (0, 0))))
    return jnp.concatenate(bands)


def _convolve(maps: Float[Array, "y input x batch"], kernel: Kernel) -> Maps:
    side, _, inputs, channels = kernel.shape
    height, _, width, batch = maps.shape
    outputs = width - side + 1
    # The rows under the kernel are one contiguous matrix. It meets all the kernel's columns at once, and the
    # products are then shifted along x and added.
    slabs = maps.reshape(height * inputs, width * batch)
    columns = kernel.transpose(1, 3, 0, 2).reshape(side * channels, side * inputs)

    def row(y: Array) -> Array:
        slab = jax.lax.dynamic_slice_in_dim(slabs, y * inputs, side * inputs)
        products = jnp.matmul(columns, slab, precision="highest").reshape(side, channels, width, batch)
        return sum((products[x, :, x : x + outputs] for x in range(1, side)), products[0, :, :outputs]).swapaxes(0, 1)

    return jax.lax.map(row, jnp.arange(height - side + 1))
