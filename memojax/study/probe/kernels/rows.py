"""Delta's convolution, as matrix products over the rows that lie under the kernel.

Equal patches must give equal outputs, or the pools' ties are broken at random. That rules out `spectral`, and cuDNN
too, which may choose a Fourier transform itself. XLA's own CPU convolution keeps the ties, but with many input
channels it is many times slower than this.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.study.probe.kernels import direct, pool, spectral
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps

# Output rows that share one width. Bands may round differently, so this is even: no pool's cell spans two.
_BAND = 16


def _shift_and_add(products: Float[Array, "column _ x ..."]) -> Array:
    """Takes the products with each of the kernel's columns, shifts each along x by its column, and adds them."""
    side = len(products)
    outputs = products.shape[2] - side + 1
    return reduce(jnp.add, (products[column, :, column : column + outputs] for column in range(side)))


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
    """Computes each output row as one product. Causal maps go in bands of rows, each of which ends at the diagonal."""
    side, _, inputs, channels = kernel.shape
    length, _, _, batch = maps.shape
    outputs = length - side + 1
    # In this layout, the rows under the kernel are a matrix. Joining its last two axes here would be slow.
    slabs = maps.swapaxes(1, 2).reshape(length * inputs, length, batch)
    columns = kernel.transpose(1, 3, 0, 2).reshape(side, channels, -1)

    def add_row(y: Array, convolved: Maps, width: int) -> Maps:
        slab = jax.lax.dynamic_slice(slabs, (y * inputs, 0, 0), (side * inputs, width, batch))
        products = jnp.tensordot(columns, slab, 1, precision="highest")
        above_diagonal = min(side - 1, length - width)  # The kernel reaches these columns, whose products are zero.
        row = _shift_and_add(jnp.pad(products, ((0, 0), (0, 0), (0, above_diagonal), (0, 0))))
        return jax.lax.dynamic_update_index_in_dim(convolved, row.swapaxes(0, 1), y, 0)

    convolved = jnp.zeros((outputs, outputs, channels, batch))
    height = _BAND if causal else outputs
    for top in range(0, outputs, height):
        bottom = min(top + height, outputs)
        convolved = jax.lax.fori_loop(top, bottom, partial(add_row, width=bottom + side - 1), convolved)
    return convolved
