"""Convolution by Fourier transforms that are written as real matrix products. It is the fast one on a CPU.

Maps stay in the layout [y, x, channel, batch], where a transform along y or x is a matrix product from the left, and
mixing channels is a batched product over frequencies. Nothing is transposed. docs/performance.md has the reasoning.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.kernels import fence
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps, fenced, plain

# The side of a tile of outputs, and the height of a band. Larger ones overlap less but cost more to transform.
TILE = 20
# Outputs up to this side are one tile.
_LARGEST_SINGLE_TILE = 24
# Up to this many channels of attention, bands are faster than tiles on a CPU.
FEW_INPUTS = 11


class _FourierMatrices(NamedTuple):
    """Matrices for a circular convolution of period n.

    Along y the data is real, so n // 2 + 1 frequencies suffice, each a (real, imaginary) pair of rows. Along x each
    complex frequency becomes three rows, so that the complex product (a + bi)(c + di) is Gauss's three real ones:
    (a + b)c, a(d - c) and b(c + d). The sums that make and combine them are folded into the matrices.
    """

    maps_y: np.ndarray
    maps_x: np.ndarray
    kernel_y: np.ndarray
    kernel_x: np.ndarray
    inverse_x: np.ndarray
    inverse_y: np.ndarray


@cache
def _fourier_matrices(size: int, side: int, transposed: bool = False) -> _FourierMatrices:
    """Returns the transforms for a convolution, which shrinks maps of this size by `side - 1`, or for its transpose."""
    outputs = size + side - 1 if transposed else size - side + 1
    period = max(size, outputs)
    dft = np.exp(-2j * np.pi * np.outer(range(period), range(period)) / period)
    frequencies = np.arange(period // 2 + 1)

    def along_y(length: int) -> np.ndarray:
        half = dft[frequencies, :length]
        return np.hstack([half.real, half.imag]).reshape(-1, length)

    def along_x(length: int) -> tuple[np.ndarray, np.ndarray]:
        part = dft[:, :length]
        return np.hstack([part.real, -part.imag]), np.hstack([part.imag, part.real])

    a, b = along_x(size)
    c, d = along_x(side)
    if not transposed:
        d = -d  # A CNN's convolution is a correlation, which multiplies by the kernel's conjugate.
    real, imaginary = along_x(outputs)
    mirror_images = np.where(2 * frequencies % period, 2, 1).repeat(2)
    exact = _FourierMatrices(
        maps_y=along_y(size),
        maps_x=np.vstack([a + b, a, b]),
        kernel_y=along_y(side),
        kernel_x=np.vstack([c, d - c, c + d]),
        inverse_x=np.vstack([real + imaginary, imaginary, -real]).T / period,
        inverse_y=along_y(outputs).T * mirror_images / period,
    )
    return jax.tree.map(np.float32, exact)


_float32_matmul = partial(jnp.matmul, precision="highest")


@jax.custom_gradient
def _cpu_matmul(left: Array, right: Array) -> tuple:
    """Multiplies in float32. Its gradient copies the left side transposed, as XLA's fast kernels need that."""

    def backward(gradient: Array) -> tuple:
        turned = jax.lax.optimization_barrier(left.mT)
        return _float32_matmul(gradient, right.mT), _float32_matmul(turned, gradient)

    return _float32_matmul(left, right), backward


def _convolve(
    maps: Maps,
    kernel: Float[Array, "side side output input"],
    matmul: Callable,
    over_frequencies: Callable,
    transposed: bool = False,
) -> Maps:
    """Transforms the maps and the kernel, multiplies their spectra, and transforms the product back.

    `over_frequencies(function, spectra)` applies the function to the y frequencies: all at once, or one after another.
    """
    size, _, inputs, batch = maps.shape
    side, _, channels, _ = kernel.shape
    fourier = _fourier_matrices(size, side, transposed)

    def along_x(matrix: np.ndarray, rows: Array) -> Array:
        # With a shared left operand XLA would transpose the right one.
        return matmul(jax.lax.broadcast(matrix, rows.shape[:-2]), rows)

    def multiply(spectra: tuple[Array, Array]) -> Array:
        maps_y, kernel_y = spectra
        maps_x = along_x(fourier.maps_x, maps_y).reshape(-1, inputs, batch)
        kernel_x = along_x(fourier.kernel_x, kernel_y).reshape(-1, channels, inputs)
        return along_x(fourier.inverse_x, matmul(kernel_x, maps_x).reshape(*maps_y.shape[:-2], -1, channels * batch))

    maps_y = matmul(fourier.maps_y, maps.reshape(size, -1)).reshape(-1, 2 * size, inputs * batch)
    kernel_y = matmul(fourier.kernel_y, kernel.reshape(side, -1)).reshape(len(maps_y), 2 * side, -1)
    product = over_frequencies(multiply, (maps_y, kernel_y))
    convolved = matmul(fourier.inverse_y, product.reshape(2 * len(product), -1))
    return convolved.reshape(len(convolved), -1, channels, batch)


def _unrolled(function: Callable, spectra: tuple[Array, Array]) -> Array:
    """Finishes each y frequency before the next, so that spectra stay in a CPU's cache."""
    by_frequency = zip(*(jnp.split(spectrum, len(spectrum)) for spectrum in spectra), strict=True)
    return jnp.concatenate(list(map(function, by_frequency)))


def convolve_transposed(gradient: Maps, kernel: Kernel) -> Maps:
    """Returns a convolution's gradient with respect to its maps, by one transform of the whole, without tiles."""
    return _convolve(gradient, kernel, _float32_matmul, jax.lax.map, transposed=True)


def _cut_tiles(whole: Array, places: list[tuple[int, int]], step: int, size: int) -> Array:
    """Cuts out a square of `size` at `step` times each (row, column), and lays them along the batch axis."""
    margin = max(0, np.max(places) * step + size - len(whole))
    whole = jnp.pad(whole, ((0, margin), (0, margin), (0, 0), (0, 0)))
    return jnp.concatenate([whole[y * step :, x * step :][:size, :size] for y, x in places], axis=-1)


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, for_cpu: bool) -> Maps:
    """Convolves and pools, as a `tuning.ConvBlock`. Tiles of a causal map that lie above the diagonal are skipped."""
    side, _, inputs, channels = kernel.shape
    pooled_side = (len(maps) - side + 1) // 2
    pool = fenced if for_cpu else plain
    matmul = _cpu_matmul if for_cpu else partial(jnp.matmul, precision="tensorfloat32")
    convolve = partial(_convolve, kernel=kernel.mT, matmul=matmul)
    if 2 * pooled_side <= _LARGEST_SINGLE_TILE:
        used = 2 * pooled_side + side - 1
        return pool(convolve(maps[:used, :used], over_frequencies=operator.call), bias, keep)
    if for_cpu and causal and inputs <= FEW_INPUTS:
        return _block_in_bands(maps, kernel, bias, keep)

    def pool_tiles(convolved: Maps, places: list[tuple[int, int]]) -> dict[tuple[int, int], Maps]:
        masks = None if keep is None else _cut_tiles(keep, places, TILE // 2, TILE // 2)
        return dict(zip(places, jnp.split(pool(convolved, bias, masks), len(places), axis=-1), strict=True))

    steps = range(-(-2 * pooled_side // TILE))
    field = TILE + side - 1  # the side of the part of the maps that a tile sees
    places = [(y, x) for y in steps for x in steps]
    empty = [(y, x) for y, x in places if causal and x * TILE >= y * TILE + field]
    live = [place for place in places if place not in empty]
    convolved = convolve(_cut_tiles(maps, live, TILE, field), over_frequencies=_unrolled if for_cpu else operator.call)
    tiles = pool_tiles(convolved, live)
    if empty:
        tiles |= pool_tiles(jnp.zeros((TILE, TILE, channels, len(empty) * maps.shape[-1])), empty)
    return jnp.vstack([jnp.hstack([tiles[y, x] for x in steps]) for y in steps])[:pooled_side, :pooled_side]


def _spectrum_for_column_pairs(kernel: Kernel, along_y: np.ndarray) -> Float[Array, "frequency output input"]:
    """Transforms the kernel along y, into a matrix for each frequency that gives two neighbouring output columns.

    Its outputs are [part, column, channel] and its inputs [part, tap, input], where a part is real or imaginary.
    """
    side, _, _, channels = kernel.shape
    real = along_y[::2]
    imaginary = along_y[1::2]
    turned = kernel.transpose(0, 3, 1, 2)
    shifted = jnp.hstack([jnp.pad(turned, ((0, 0), (0, 0), (shift, 1 - shift), (0, 0))) for shift in (0, 1)])
    # A CNN's convolution is a correlation, which multiplies by the kernel's conjugate.
    by_part = np.hstack([real, -imaginary]), np.hstack([imaginary, real])
    spectra = [_cpu_matmul(matrix.reshape(-1, side), shifted.reshape(side, -1)) for matrix in by_part]
    return jnp.dstack([part.reshape(len(real), 4 * channels, -1) for part in spectra])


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
    fourier = _fourier_matrices(field, side)
    spectrum = _spectrum_for_column_pairs(kernel, fourier.kernel_y)

    # With even and odd columns apart, a tap is one stretch of the last axis.
    pairs = pooled_side + side // 2
    paired = jnp.pad(maps, ((0, 0), (0, 1), (0, 0), (0, 0)))[:, : 2 * pairs].reshape(length, pairs, -1, batch)
    turned = fence.fenced(lambda: paired.swapaxes(1, 2), paired)  # It is slow if it is fused with the next reshape.
    along_y = np.vstack([np.pad(fourier.maps_y, ((0, 0), (top, length)))[:, :length] for top in tops])
    band_spectra = _cpu_matmul(along_y, turned.reshape(length, -1)).reshape(len(tops), -1, 2, inputs, pairs * batch)
    masks = None if keep is None else keep.swapaxes(1, 2).reshape(pooled_side, 1, channels, -1)

    bands = []
    for top in tops:
        rows = min(TILE, 2 * pooled_side - top)
        live = batch * min(pooled_side, (top + field + 1) // 2)  # The rest of the last axis is above the diagonal.
        own = band_spectra[top // TILE]
        taps = jnp.hstack([own[:, tap % 2, :, tap // 2 * batch :][..., :live] for tap in range(side + 1)])
        product = _cpu_matmul(spectrum, taps.reshape(len(spectrum), -1, live)).reshape(2 * len(spectrum), -1)
        convolved = _cpu_matmul(fourier.inverse_y[:rows], product).reshape(rows, 2, channels, live)
        parts = convolved, jnp.zeros((rows, 2, channels, pooled_side * batch - live))
        kept = [None, None] if masks is None else jnp.split(masks[top // 2 :][: rows // 2], [live], axis=3)
        pooled = [fenced(part, bias, mask) for part, mask in zip(parts, kept, strict=True) if part.size]
        bands.append(jnp.concatenate(pooled, axis=3))
    return jnp.vstack(bands).reshape(pooled_side, channels, pooled_side, batch).swapaxes(1, 2)
