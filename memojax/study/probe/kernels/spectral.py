"""Convolution by Fourier transforms that are written as real matrix products. It is the fast one on a CPU.

Maps stay in the layout [y, x, channel, batch], where a transform along y or x is a matrix product from the left, and
mixing channels is a batched product over frequencies. Nothing is transposed. docs/performance.md has the reasoning.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.kernels import fence
from memojax.study.probe.kernels import direct
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps, fenced, plain

# The side of a tile of outputs, and the height of a band. Larger ones overlap less but cost more to transform.
TILE = 20
# Outputs up to this side are one tile.
_LARGEST_SINGLE_TILE = 24
# Up to this many channels of attention, bands are faster than tiles on a CPU.
FEW_INPUTS = 11


def _transform_along_y(period: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Fourier transform of real data and its inverse. A frequency is a (real, imaginary) pair of rows."""
    forward = np.fft.rfft(np.eye(period)).view(float).T
    return forward, np.linalg.pinv(forward)


def _transforms_along_x(period: int, side: int) -> tuple[np.ndarray, ...]:
    """Returns the Fourier transforms of complex maps and of a complex kernel, and the inverse for their product.

    Each frequency becomes three rows, so that the complex product (a + bi)(c + di) is Gauss's three real ones:
    (a + b)c, a(d - c) and b(c + d). The sums that make and combine them are folded into the matrices.
    """

    def parts(length: int) -> tuple[np.ndarray, np.ndarray]:
        dft = np.fft.fft(np.eye(length), period).T
        return np.hstack([dft.real, -dft.imag]), np.hstack([dft.imag, dft.real])

    a, b = parts(period)
    c, d = parts(side)
    d = -d  # A CNN's convolution is a correlation, which multiplies by the kernel's conjugate.
    real, imaginary = parts(period - side + 1)
    inverse = np.vstack([real + imaginary, imaginary, -real]).T / period
    return np.vstack([a + b, a, b]), np.vstack([c, d - c, c + d]), inverse


_float32_matmul = partial(jnp.matmul, precision="highest")


@jax.custom_gradient
def _cpu_matmul(left: Array, right: Array) -> tuple:
    """Multiplies in float32. Its gradient copies the left side transposed, as XLA's fast kernels need that."""

    def backward(gradient: Array) -> tuple:
        turned = jax.lax.optimization_barrier(left.mT)
        return _float32_matmul(gradient, right.mT), _float32_matmul(turned, gradient)

    return _float32_matmul(left, right), backward


def _convolve(maps: Maps, kernel: Kernel, matmul: Callable, unroll: bool = False) -> Maps:
    """Transforms the maps and the kernel, multiplies their spectra, and transforms the product back.

    With `unroll`, it finishes each y frequency before the next, so that spectra stay in a CPU's cache.
    """
    size, _, inputs, batch = maps.shape
    side, _, _, channels = kernel.shape
    forward_y, inverse_y = _transform_along_y(size)
    for_maps, for_kernel, inverse_x = _transforms_along_x(size, side)

    def along_x(matrix: np.ndarray, rows: Array) -> Array:
        # With a shared left operand XLA would transpose the right one.
        return matmul(jax.lax.broadcast(matrix, rows.shape[:-2]), rows)

    def multiply(maps_y: Array, kernel_y: Array) -> Array:
        maps_x = along_x(for_maps, maps_y).reshape(-1, inputs, batch)
        kernel_x = along_x(for_kernel, kernel_y).reshape(-1, channels, inputs)
        return along_x(inverse_x, matmul(kernel_x, maps_x).reshape(*maps_y.shape[:-2], -1, channels * batch))

    maps_y = matmul(forward_y, maps.reshape(size, -1)).reshape(-1, 2 * size, inputs * batch)
    kernel_y = matmul(forward_y[:, :side], kernel.mT.reshape(side, -1)).reshape(len(maps_y), 2 * side, -1)
    parts = len(maps_y) if unroll else 1
    product = jnp.concatenate(list(map(multiply, jnp.split(maps_y, parts), jnp.split(kernel_y, parts))))
    convolved = matmul(inverse_y[: size - side + 1], product.reshape(2 * len(product), -1))
    return convolved.reshape(len(convolved), -1, channels, batch)


def _cut_tiles(whole: Array, corners: np.ndarray, size: int) -> Array:
    """Cuts out a square of `size` at each corner's row and column, and lays them along the batch axis."""
    margin = max(0, corners.max() + size - len(whole))
    whole = jnp.pad(whole, ((0, margin), (0, margin), (0, 0), (0, 0)))
    return jnp.concatenate([whole[y : y + size, x : x + size] for y, x in corners], axis=-1)


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, for_cpu: bool) -> Maps:
    """Convolves and pools, as a `tuning.ConvBlock`. Tiles of a causal map that lie above the diagonal are skipped."""
    side, _, inputs, channels = kernel.shape
    pooled_side = (len(maps) - side + 1) // 2
    pool = fenced if for_cpu else plain
    matmul = _cpu_matmul if for_cpu else partial(jnp.matmul, precision="tensorfloat32")
    if 2 * pooled_side <= _LARGEST_SINGLE_TILE:
        return direct.block(maps, kernel, bias, keep, causal, partial(_convolve, matmul=matmul), pool)
    if for_cpu and causal and inputs <= FEW_INPUTS:
        return _block_in_bands(maps, kernel, bias, keep)

    def pool_tiles(convolved: Maps, places: list[tuple]) -> dict[tuple, Maps]:
        masks = None if keep is None else _cut_tiles(keep, np.array(places) // 2, TILE // 2)
        return dict(zip(places, jnp.split(pool(convolved, bias, masks), len(places), axis=-1), strict=True))

    starts = range(0, 2 * pooled_side, TILE)
    field = TILE + side - 1  # the side of the part of the maps that a tile sees
    places = [(y, x) for y in starts for x in starts]
    empty = [(y, x) for y, x in places if causal and x >= y + field]
    live = [place for place in places if place not in empty]
    convolved = _convolve(_cut_tiles(maps, np.array(live), field), kernel, matmul, unroll=for_cpu)
    tiles = pool_tiles(convolved, live)
    if empty:
        tiles |= pool_tiles(jnp.zeros((TILE, TILE, channels, len(empty) * maps.shape[-1])), empty)
    return jnp.vstack([jnp.hstack([tiles[y, x] for x in starts]) for y in starts])[:pooled_side, :pooled_side]


def _spectrum_along_y(kernel: Float[Array, "y output ..."], forward_y: np.ndarray) -> Array:
    """Transforms the kernel along y, into a real matrix for each frequency.

    Its rows are [part, output] and its columns [part, ...], where a part is real or imaginary.
    """
    side, outputs = kernel.shape[:2]
    real = forward_y[::2, :side]
    imaginary = forward_y[1::2, :side]
    by_part = np.hstack([real, -imaginary]), np.hstack([imaginary, real])  # These multiply by the conjugate.
    spectra = [_cpu_matmul(matrix.reshape(-1, side), kernel.reshape(side, -1)) for matrix in by_part]
    return jnp.dstack([part.reshape(len(real), 2 * outputs, -1) for part in spectra])


def convolve_transposed(gradient: Maps, kernel: Kernel) -> Maps:
    """Returns a convolution's gradient with respect to its maps, by a Fourier transform along y alone.

    That is the convolution of the padded gradient with the flipped kernel.
    """
    side, _, inputs, channels = kernel.shape
    margin = side - 1
    size = len(gradient) + margin
    batch = gradient.shape[-1]
    forward_y, inverse_y = _transform_along_y(size)
    spectrum = _spectrum_along_y(jnp.flip(kernel, (0, 1)).transpose(0, 2, 3, 1), forward_y)
    margins = (0, 0), (0, 0), (margin, margin), (0, 0)
    padded = fence.fenced(lambda: jnp.pad(gradient.swapaxes(1, 2), margins), gradient)
    gradient_y = _float32_matmul(forward_y[:, margin:], padded.reshape(len(padded), -1))

    def multiply(spectra: tuple[Array, Array]) -> Array:
        matrix, rows = spectra
        shifted = partial(jax.lax.dynamic_slice_in_dim, rows, slice_size=size * batch, axis=1)
        taps = jax.vmap(shifted, out_axes=1)(batch * np.arange(side))  # XLA stacks slices ten times as slowly.
        return _float32_matmul(matrix, taps.reshape(-1, size * batch))

    product = jax.lax.map(multiply, (spectrum, gradient_y.reshape(len(spectrum), 2 * channels, -1)))
    convolved = _float32_matmul(inverse_y, product.reshape(2 * len(product), -1))
    return convolved.reshape(size, inputs, size, batch).swapaxes(1, 2)


def _block_in_bands(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep) -> Maps:
    """Convolves and pools causal maps that have few channels, by a Fourier transform along y alone.

    A transform along x too would be undone for every output channel, which costs more than it saves. So each pair of
    output columns meets the kernel's taps directly, in one large product for each y frequency. The maps go in bands of
    rows, and each band ends at the diagonal.
    """
    length, _, inputs, batch = maps.shape
    side, _, _, channels = kernel.shape
    pooled_side = (length - side + 1) // 2
    field = TILE + side - 1  # the rows of the maps that a band sees
    tops = range(0, 2 * pooled_side, TILE)
    forward_y, inverse_y = _transform_along_y(field)
    by_channel = kernel.transpose(0, 3, 1, 2)
    for_pair = jnp.hstack([jnp.pad(by_channel, ((0, 0), (0, 0), (shift, 1 - shift), (0, 0))) for shift in (0, 1)])
    spectrum = _spectrum_along_y(for_pair, forward_y)

    # With even and odd columns apart, a tap is one stretch of the last axis.
    pairs = pooled_side + side // 2
    paired = jnp.pad(maps, ((0, 0), (0, 1), (0, 0), (0, 0)))[:, : 2 * pairs].reshape(length, pairs, -1, batch)
    turned = fence.fenced(lambda: paired.swapaxes(1, 2), paired)  # It is slow if it is fused with the next reshape.
    along_y = np.vstack([np.pad(forward_y, ((0, 0), (top, length)))[:, :length] for top in tops])
    band_spectra = _cpu_matmul(along_y, turned.reshape(length, -1)).reshape(len(tops), -1, 2, inputs, pairs * batch)
    masks = None if keep is None else keep.swapaxes(1, 2).reshape(pooled_side, 1, channels, -1)

    bands = []
    for top in tops:
        rows = min(TILE, 2 * pooled_side - top)
        live = batch * min(pooled_side, (top + field + 1) // 2)  # The rest of the last axis is above the diagonal.
        own = band_spectra[top // TILE]
        taps = jnp.hstack([own[:, tap % 2, :, tap // 2 * batch :][..., :live] for tap in range(side + 1)])
        product = _cpu_matmul(spectrum, taps.reshape(len(spectrum), -1, live)).reshape(2 * len(spectrum), -1)
        convolved = _cpu_matmul(inverse_y[:rows], product).reshape(rows, 2, channels, live)
        parts = convolved, jnp.zeros((rows, 2, channels, pooled_side * batch - live))
        kept = [None, None] if masks is None else jnp.split(masks[top // 2 :][: rows // 2], [live], axis=3)
        pooled = [fenced(part, bias, mask) for part, mask in zip(parts, kept, strict=True) if part.size]
        bands.append(jnp.concatenate(pooled, axis=3))
    return jnp.vstack(bands).reshape(pooled_side, channels, pooled_side, batch).swapaxes(1, 2)
