"""A convolution with few inputs and many outputs, by a Fourier transform along y alone.

A transform along x too would be undone for every output channel, which costs more than it saves. So each pair of
output columns meets the kernel's taps directly, in one large product for each y frequency. The maps go in bands of
rows, and each band ends at the diagonal.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.kernels import fence
from memojax.study.probe.kernels import fourier
from memojax.study.probe.kernels.direct import Kernel
from memojax.study.probe.kernels.pool import Bias, Keep, Maps, Pool

ROWS = 20  # of outputs in a band


def _spectrum(kernel: Kernel, along_y: np.ndarray, precision: str) -> Float[Array, "frequency output input"]:
    """Its outputs are [part, column, channel] and its inputs [part, tap, input], where a part is real or imaginary."""
    real, imaginary, side = along_y[::2], along_y[1::2], len(kernel)
    turned = kernel.transpose(0, 3, 1, 2)
    shifted = jnp.hstack([jnp.pad(turned, ((0, 0), (0, 0), (shift, 1 - shift), (0, 0))) for shift in (0, 1)])
    # A CNN's convolution is a correlation, which multiplies by the kernel's conjugate.
    by_part = [np.hstack(pair).reshape(-1, side) for pair in ((real, -imaginary), (imaginary, real))]
    spectra = [fourier.matmul(matrix, shifted.reshape(side, -1), precision) for matrix in by_part]
    return jnp.concatenate([part.reshape(len(real), 4 * kernel.shape[3], -1) for part in spectra], axis=2)


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, precision: str, pool: Pool) -> Maps:
    """Does what a `tuning.Block` does for causal maps."""
    matmul = functools.partial(fourier.matmul, precision=precision)
    (length, _, inputs, batch), (side, _, _, channels) = maps.shape, kernel.shape
    pooled, reach = (length - side + 1) // 2, ROWS + side - 1
    tops, pairs, transform = range(0, 2 * pooled, ROWS), pooled + side // 2, fourier.matrices(reach, side)
    spectrum = _spectrum(kernel, transform.kernel_y, precision)

    # With even and odd columns apart, a tap is one stretch of the last axis.
    maps = jnp.pad(maps, ((0, 0), (0, 1), (0, 0), (0, 0)))[:, : 2 * pairs].reshape(length, pairs, -1, batch)
    along_y = np.vstack([np.pad(transform.maps_y, ((0, 0), (top, length)))[:, :length] for top in tops])
    turned = fence.fenced(lambda: maps.swapaxes(1, 2), maps)  # It is slow if it is fused with the next reshape.
    waves = matmul(along_y, turned.reshape(length, -1)).reshape(len(tops), -1, 2, inputs, pairs * batch)
    masks = None if keep is None else keep.swapaxes(1, 2).reshape(pooled, 1, channels, -1)

    def band(top: int) -> Array:
        rows, live = min(ROWS, 2 * pooled - top), batch * min(pooled, -(-(top + reach) // 2))
        own = waves[top // ROWS]
        taps = jnp.hstack([own[:, tap % 2, :, tap // 2 * batch :][..., :live] for tap in range(side + 1)])
        product = matmul(spectrum, taps.reshape(len(spectrum), -1, live)).reshape(2 * len(spectrum), -1)
        convolved = matmul(transform.inverse_y[:rows], product).reshape(rows, 2, channels, live)
        parts = convolved, jnp.zeros((rows, 2, channels, pooled * batch - live))
        kept = [None, None] if masks is None else jnp.split(masks[top // 2 :][: rows // 2], [live], axis=3)
        return jnp.concatenate([pool(one, bias, mask) for one, mask in zip(parts, kept, strict=True) if one.size], 3)

    return jnp.concatenate(list(map(band, tops))).reshape(pooled, channels, pooled, batch).swapaxes(1, 2)
