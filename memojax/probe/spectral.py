"""Convolution by a tiled Fourier transform written as real matrix products: the fast one on CPUs.

Maps stay in the layout [y, x, channel, batch], where a transform along y or x is a matrix product from the left, and
mixing channels is a batched product over frequencies. Nothing is transposed. docs/performance.md has the reasoning.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.probe.direct import Kernel
from memojax.probe.pool import Keep, Maps, activate_and_pool

# The side of an output tile. Larger tiles overlap less but cost more to transform.
TILE = 20
# Up to this side, a map is one tile.
WHOLE = 24

_matmul = functools.partial(jnp.matmul, precision="highest")


class Transform(NamedTuple):
    """Matrices for a circular correlation of period n.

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


@functools.cache
def _transform(outputs: int, side: int) -> Transform:
    n = outputs + side - 1
    dft = np.exp(-2j * np.pi * np.outer(np.arange(n), np.arange(n)) / n)

    def along_y(length: int) -> np.ndarray:
        half = dft[: n // 2 + 1, :length]
        return np.stack([half.real, half.imag], axis=1).reshape(-1, length)

    def along_x(length: int) -> tuple[np.ndarray, np.ndarray]:
        part = dft[:, :length]
        return np.hstack([part.real, -part.imag]), np.hstack([part.imag, part.real])

    a, b = along_x(n)
    c, d = along_x(side)
    d = -d  # A correlation multiplies by the kernel's conjugate.
    real, imaginary = along_x(outputs)
    frequency = np.arange(n // 2 + 1).repeat(2)
    mirrored = np.where(2 * frequency % n == 0, 1, 2)
    matrices = Transform(
        maps_y=along_y(n),
        maps_x=np.vstack([a + b, a, b]),
        kernel_y=along_y(side),
        kernel_x=np.vstack([c, d - c, c + d]),
        inverse_x=np.vstack([real + imaginary, imaginary, -real]).T / n,
        inverse_y=along_y(outputs).T * mirrored / n,
    )
    return Transform(*(matrix.astype(np.float32) for matrix in matrices))


def _convolve_tile(maps: Maps, kernel: Kernel, by_frequency: bool) -> Maps:
    """`by_frequency` finishes one y frequency before the next, so that large spectra never leave the cache."""
    n, _, inputs, batch = maps.shape
    side, _, _, channels = kernel.shape
    outputs, frequencies = n - side + 1, n // 2 + 1
    transform = _transform(outputs, side)

    def along_x(matrix: np.ndarray, rows: Array) -> Array:
        # With a shared left operand XLA would transpose the right one.
        return _matmul(jnp.broadcast_to(matrix, (len(rows), *matrix.shape)), rows)

    def multiply(maps_y: Array, kernel_y: Array) -> Array:
        maps_x = along_x(transform.maps_x, maps_y).reshape(-1, inputs, batch)
        kernel_x = along_x(transform.kernel_x, kernel_y).reshape(-1, channels, inputs)
        return along_x(transform.inverse_x, _matmul(kernel_x, maps_x).reshape(len(maps_y), 3 * n, -1))

    maps_y = _matmul(transform.maps_y, maps.reshape(n, -1)).reshape(frequencies, 2 * n, -1)
    kernel_y = _matmul(transform.kernel_y, kernel.swapaxes(2, 3).reshape(side, -1)).reshape(frequencies, 2 * side, -1)
    groups = frequencies if by_frequency else 1
    product = jnp.concatenate(list(map(multiply, jnp.split(maps_y, groups), jnp.split(kernel_y, groups))))
    return _matmul(transform.inverse_y, product.reshape(2 * frequencies, -1)).reshape(outputs, outputs, channels, batch)


def _cut(whole: Array, places: list[tuple[int, int]], step: int, size: int) -> Array:
    """Tiles side by side along the batch axis."""
    margin = max(0, max(map(max, places)) * step + size - len(whole))
    whole = jnp.pad(whole, ((0, margin), (0, margin), (0, 0), (0, 0)))
    return jnp.concatenate([whole[i * step :, j * step :][:size, :size] for i, j in places], axis=-1)


def convolve(maps: Maps, kernel: Kernel) -> Maps:
    """The same as `direct.convolve`, on square maps."""
    outputs = len(maps) - len(kernel) + 1
    count = -(-outputs // WHOLE)
    tile = -(-outputs // count)
    grid = [(i, j) for i in range(count) for j in range(count)]
    tiles = _convolve_tile(_cut(maps, grid, tile, tile + len(kernel) - 1), kernel, by_frequency=False)
    return _join(dict(zip(grid, jnp.split(tiles, len(grid), axis=-1), strict=True)), count)[:outputs, :outputs]


def _join(tiles: dict[tuple[int, int], Maps], count: int) -> Maps:
    return jnp.concatenate([jnp.concatenate([tiles[i, j] for j in range(count)], axis=1) for i in range(count)])


def block(maps: Maps, kernel: Kernel, bias: Float[Array, " channel"], keep: Keep, causal: bool) -> Maps:
    """See `ensemble.Block`."""
    side, batch = len(kernel), maps.shape[-1]
    pooled = (len(maps) - side + 1) // 2
    if 2 * pooled <= WHOLE:
        used = 2 * pooled + side - 1
        return activate_and_pool(_convolve_tile(maps[:used, :used], kernel, by_frequency=False), bias, keep)

    count, half, reach = -(-2 * pooled // TILE), TILE // 2, TILE + side - 1
    grid = [(i, j) for i in range(count) for j in range(count)]
    live = [(i, j) for i, j in grid if not causal or j * TILE < i * TILE + reach]

    def pool(convolved: Maps, places: list[tuple[int, int]]) -> dict[tuple[int, int], Maps]:
        tiles = activate_and_pool(convolved, bias, None if keep is None else _cut(keep, places, half, half))
        return dict(zip(places, jnp.split(tiles, len(places), axis=-1), strict=True))

    tiles = pool(_convolve_tile(_cut(maps, live, TILE, reach), kernel, by_frequency=True), live)
    if empty := [place for place in grid if place not in live]:
        tiles |= pool(jnp.zeros((TILE, TILE, len(bias), len(empty) * batch)), empty)
    return _join(tiles, count)[:pooled, :pooled]
