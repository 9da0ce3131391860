"""A convolution's gradient with respect to its maps, by one Fourier transform of the whole: for localization on a CPU.

The transform's period is the side of the result, so nothing is padded, cut into tiles or joined.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from memojax.study.probe.kernels import fourier
from memojax.study.probe.kernels.direct import Kernel
from memojax.study.probe.kernels.pool import Maps

_matmul = functools.partial(jnp.matmul, precision="highest")


def convolve(gradient: Maps, kernel: Kernel) -> Maps:
    side, _, inputs, channels = kernel.shape
    size, batch = len(gradient), gradient.shape[-1]
    transform, n = fourier.matrices(size, side, transposed=True), size + side - 1

    def one_frequency(rows: tuple[Array, Array]) -> Array:
        gradient_x = _matmul(transform.maps_x, rows[0]).reshape(3 * n, channels, batch)
        kernel_x = _matmul(transform.kernel_x, rows[1]).reshape(3 * n, inputs, channels)
        return _matmul(transform.inverse_x, _matmul(kernel_x, gradient_x).reshape(3 * n, -1))

    gradient_y = _matmul(transform.maps_y, gradient.reshape(size, -1)).reshape(n // 2 + 1, 2 * size, -1)
    kernel_y = _matmul(transform.kernel_y, kernel.reshape(side, -1)).reshape(n // 2 + 1, 2 * side, -1)
    product = jax.lax.map(one_frequency, (gradient_y, kernel_y))
    return _matmul(transform.inverse_y, product.reshape(2 * len(product), -1)).reshape(n, n, inputs, batch)
