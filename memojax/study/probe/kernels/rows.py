"""Delta's convolution, as matrix products over the rows that lie under the kernel.

Equal patches must give equal outputs, or the pools' ties are broken at random. That rules out `spectral`, and cuDNN
too, which may choose a Fourier transform itself. XLA's own CPU convolution keeps the ties, but with many input
channels it is many times slower than this.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.study.probe.kernels import direct, pool, transposed
from memojax.study.probe.kernels.direct import Kernel
from memojax.study.probe.kernels.pool import Bias, Keep, Maps

# Output rows that share one width. Bands may round differently, so this is even: no pool's cell spans two.
_BAND = 20


def convolve_at_once(maps: Maps, kernel: Kernel) -> Maps:
    """The plain form, which a GPU runs: one product gives all rows, for each of the kernel's columns."""
    side, outputs = len(kernel), len(maps) - len(kernel) + 1
    slabs = jnp.stack([maps[y : y + outputs] for y in range(side)])
    products = jnp.einsum("kyxib,klic->lyxcb", slabs, kernel, precision="highest")
    return sum((products[x, :, x : x + outputs] for x in range(1, side)), products[0, :, :outputs])


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool) -> Maps:
    """A `tuning.Block` for a CPU, with a gradient for the maps but none for the kernel.

    It goes forward a row at a time. No ties are left to break on the way back, so there it uses the Fourier transform.
    """
    forward = convolve_causal if causal else convolve
    both_ways = jax.custom_vjp(forward)
    both_ways.defvjp(
        lambda maps, kernel: (forward(maps, kernel), kernel),
        lambda kernel, gradient: (transposed.convolve(gradient, kernel), None),
    )
    return direct.block(maps, kernel, bias, keep, causal, both_ways, pool.fenced)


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
