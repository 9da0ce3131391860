"""Delta's convolution, as matrix products over the rows that lie under the kernel.

Equal patches must give equal outputs, or the pools' ties are broken at random. That rules out `spectral`, and cuDNN
too, which may choose a Fourier transform itself. XLA's own CPU convolution keeps the ties, but with many input
channels it is many times slower than this.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.study.probe.kernels import direct, pool, spectral
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps

# Output rows that share one width. Bands may round differently, so this is even: no pool's cell spans two.
_BAND = 20


def _shift_and_add(products: Float[Array, "column _ x ..."]) -> Array:
    """Takes the products with each of the kernel's columns, shifts each along x by its column, and adds them."""
    side = len(products)
    outputs = products.shape[2] - side + 1
    first, *others = (products[column, :, column : column + outputs] for column in range(side))
    return sum(others, first)


def convolve_at_once(maps: Maps, kernel: Kernel) -> Maps:
    """Convolves as a GPU does, where one product gives all rows."""
    outputs = len(maps) - len(kernel) + 1
    slabs = jnp.stack([maps[y : y + outputs] for y in range(len(kernel))])
    return _shift_and_add(jnp.einsum("kyxib,klic->lyxcb", slabs, kernel, precision="highest"))


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool) -> Maps:
    """Convolves and pools on a CPU, as a `tuning.ConvBlock` with a gradient for the maps but none for the kernel.

    It goes forward a row at a time. No ties are left to break on the way back, so there it uses the Fourier transform.
    """

    @jax.custom_gradient
    def convolve(maps: Maps, kernel: Kernel) -> tuple:
        convolved = convolve_by_rows(maps, kernel, causal)
        return convolved, lambda gradient: (spectral.convolve_transposed(gradient, kernel), None)

    return direct.block(maps, kernel, bias, keep, causal, convolve, pool.fenced)


def convolve_by_rows(maps: Maps, kernel: Kernel, causal: bool) -> Maps:
    """Convolves a row at a time. Causal maps go in bands of rows, each of which ends at the diagonal."""
    by_row = maps.swapaxes(1, 2)
    if not causal:
        return _convolve_band(by_row, kernel)
    overlap = len(kernel) - 1
    outputs = len(maps) - overlap
    bands = []
    for top in range(0, outputs, _BAND):
        bottom = min(top + _BAND, outputs) + overlap
        band = _convolve_band(by_row[top:bottom, :, : bottom + overlap], kernel)
        bands.append(jnp.pad(band, ((0, 0), (0, outputs - band.shape[1]), (0, 0), (0, 0))))
    return jnp.vstack(bands)


def _convolve_band(maps: Float[Array, "y input x batch"], kernel: Kernel) -> Maps:
    """Computes each output row as one product: the rows under the kernel are a contiguous matrix in this layout."""
    side, _, inputs, channels = kernel.shape
    height, _, width, batch = maps.shape
    slabs = maps.reshape(height * inputs, -1)
    columns = kernel.transpose(1, 3, 0, 2).reshape(side * channels, -1)

    def row(y: Array) -> Array:
        slab = jax.lax.dynamic_slice_in_dim(slabs, y * inputs, side * inputs)
        products = jnp.matmul(columns, slab, precision="highest").reshape(side, channels, width, batch)
        return _shift_and_add(products).swapaxes(0, 1)

    return jax.lax.map(row, jnp.arange(height - side + 1))
