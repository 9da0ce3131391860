"""Convolution by a tiled Fourier transform written as real matrix products. It is the fast one on a CPU.

Maps stay in the layout [y, x, channel, batch], where a transform along y or x is a matrix product from the left, and
mixing channels is a batched product over frequencies. Nothing is transposed. docs/performance.md has the reasoning.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from memojax.study.probe.kernels import bands, fourier
from memojax.study.probe.kernels.direct import Kernel
from memojax.study.probe.kernels.pool import Bias, Keep, Maps, Pool

# The side of an output tile. Larger tiles overlap less but cost more to transform.
TILE = 20
# Up to this side, a map is one tile.
WHOLE = 24
# Up to this many channels of attention, `bands` is faster on a CPU.
FEW_INPUTS = 11


def _convolve_tile(maps: Maps, kernel: Kernel, matmul: Callable[..., Array], by_frequency: bool) -> Maps:
    """With `by_frequency`, each y frequency is finished before the next, so that spectra stay in a CPU's cache."""
    n, _, inputs, batch = maps.shape
    side, _, _, channels = kernel.shape
    outputs, frequencies = n - side + 1, n // 2 + 1
    transform = fourier.matrices(n, side)

    def along_x(matrix: np.ndarray, rows: Array) -> Array:
        # With a shared left operand XLA would transpose the right one.
        return matmul(jnp.broadcast_to(matrix, (len(rows), *matrix.shape)), rows)

    def multiply(maps_y: Array, kernel_y: Array) -> Array:
        maps_x = along_x(transform.maps_x, maps_y).reshape(-1, inputs, batch)
        kernel_x = along_x(transform.kernel_x, kernel_y).reshape(-1, channels, inputs)
        return along_x(transform.inverse_x, matmul(kernel_x, maps_x).reshape(len(maps_y), 3 * n, -1))

    maps_y = matmul(transform.maps_y, maps.reshape(n, -1)).reshape(frequencies, 2 * n, -1)
    kernel_y = matmul(transform.kernel_y, kernel.swapaxes(2, 3).reshape(side, -1)).reshape(frequencies, 2 * side, -1)
    groups = frequencies if by_frequency else 1
    product = jnp.concatenate(list(map(multiply, jnp.split(maps_y, groups), jnp.split(kernel_y, groups))))
    return matmul(transform.inverse_y, product.reshape(2 * frequencies, -1)).reshape(outputs, outputs, channels, batch)


def _cut(whole: Array, places: list[tuple[int, int]], step: int, size: int) -> Array:
    """Tiles side by side along the batch axis."""
    margin = max(0, max(map(max, places)) * step + size - len(whole))
    whole = jnp.pad(whole, ((0, margin), (0, margin), (0, 0), (0, 0)))
    return jnp.concatenate([whole[i * step :, j * step :][:size, :size] for i, j in places], axis=-1)


def _join(tiles: dict[tuple[int, int], Maps], count: int) -> Maps:
    return jnp.concatenate([jnp.concatenate([tiles[i, j] for j in range(count)], axis=1) for i in range(count)])


def block(
    maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, precision: str, pool: Pool, small_cache: bool
) -> Maps:
    """A `tuning.Block`. Tiles of a causal map that lie wholly above the diagonal are not transformed."""
    side, batch = len(kernel), maps.shape[-1]
    matmul = functools.partial(fourier.matmul if small_cache else jnp.matmul, precision=precision)
    pooled = (len(maps) - side + 1) // 2
    if 2 * pooled <= WHOLE:
        used = 2 * pooled + side - 1
        return pool(_convolve_tile(maps[:used, :used], kernel, matmul, by_frequency=False), bias, keep)

    if small_cache and causal and maps.shape[2] <= FEW_INPUTS:
        return bands.block(maps, kernel, bias, keep, precision, pool)

    count, half, reach = -(-2 * pooled // TILE), TILE // 2, TILE + side - 1
    grid = [(i, j) for i in range(count) for j in range(count)]
    live = [(i, j) for i, j in grid if not causal or j * TILE < i * TILE + reach]

    def pool_tiles(convolved: Maps, places: list[tuple[int, int]]) -> dict[tuple[int, int], Maps]:
        tiles = pool(convolved, bias, None if keep is None else _cut(keep, places, half, half))
        return dict(zip(places, jnp.split(tiles, len(places), axis=-1), strict=True))

    tiles = pool_tiles(_convolve_tile(_cut(maps, live, TILE, reach), kernel, matmul, by_frequency=small_cache), live)
    if empty := [place for place in grid if place not in live]:
        tiles |= pool_tiles(jnp.zeros((TILE, TILE, len(bias), len(empty) * batch)), empty)
    return _join(tiles, count)[:pooled, :pooled]
