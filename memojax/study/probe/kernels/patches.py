"""Convolution as one large matrix product. It is the fast one on a GPU, where cuDNN is slow with so few channels.

The outputs are cut into square tiles. The patch of the maps that a tile sees is a row of the left matrix, and the right
matrix has a shifted copy of the kernel for each place in a tile. Its zeros waste about half of the arithmetic, but each
cell of the maps is copied 8 times and not 64, and the product is wide enough for the tensor cores.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.kernels import matmul
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps, Pool

TILE = 4
_ALIGNMENT = 8  # The fastest products need rows whose length is a multiple of this.
_ZERO = 1 << 30  # Any index past the end of an axis takes zeros.


def _take(array: Array, indices: np.ndarray, axis: int) -> Array:
    """Works like `jnp.take`. Its gradient is a `take` too, since a GPU's scatter is slow or adds in any order."""
    take = partial(jnp.take, axis=axis, mode="fill", fill_value=0)

    def backward(gradient: Array) -> Array:
        flat = jax.lax.collapse(gradient, axis, axis + indices.ndim)
        return take(flat, _occurrences(indices, array.shape[axis])).sum(axis + 1)

    @jax.custom_gradient
    def forward(array: Array) -> tuple:
        # This puts the array into memory in the order of its axes. XLA would otherwise gather from scattered addresses.
        contiguous = jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)
        return take(contiguous, indices), backward

    return forward(array)


def _occurrences(indices: np.ndarray, count: int) -> Int[np.ndarray, "count occurrence"]:
    """Returns where each number below `count` stands in the flattened indices. Short rows are filled with `_ZERO`."""
    places = np.argsort(indices, axis=None, kind="stable")[: (indices < count).sum()]
    numbers = indices.take(places)
    occurrence = np.arange(len(numbers)) - numbers.searchsorted(numbers)
    table = np.full((count, occurrence.max() + 1), _ZERO)
    table[numbers, occurrence] = places
    return table


def _coordinates(side: int) -> Int[np.ndarray, "cell 2"]:
    """Returns the y and x of each cell of a square, row by row."""
    return np.argwhere(np.ones((side, side)))


def _square_indices(corners: Int[np.ndarray, "square 2"], side: int, whole_side: int) -> Int[np.ndarray, "square cell"]:
    """Returns the flat indices, in a square of `whole_side`, of the squares of `side` that start at these corners.

    Cells that lie outside it get `_ZERO`, and so do those that fill a row up to the alignment.
    """
    cells = corners[:, None] + _coordinates(side)
    inside = ((cells >= 0) & (cells < whole_side)).all(-1)
    indices = np.where(inside, cells @ (whole_side, 1), _ZERO)
    return np.pad(indices, ((0, 0), (0, -(side**2) % _ALIGNMENT)), constant_values=_ZERO)


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, pool: Pool, precision: str) -> Maps:
    """Convolves and pools, as a `tuning.ConvBlock`. Tiles of a causal map that lie above the diagonal are skipped."""
    in_half_precision = causal and precision == matmul.TF32
    if in_half_precision:
        maps = maps.astype(jnp.float16)
    multiply = in_float16 if in_half_precision else partial(jnp.matmul, precision=precision)
    length, _, inputs, batch = maps.shape
    side, _, _, channels = kernel.shape
    pooled_side = (length - side + 1) // 2
    outputs = 2 * pooled_side
    field = TILE + side - 1  # the side of the patch that a tile sees
    corners = TILE * _coordinates(-(-outputs // TILE))
    if causal:
        corners = corners[corners[:, 1] < corners[:, 0] + field]

    by_window = maps.transpose(3, 0, 1, 2).reshape(batch, -1, inputs)
    patches = _take(by_window, _square_indices(corners, field, length), axis=1)
    taps = _square_indices(-_coordinates(TILE), field, side)
    shifted_kernels = _take(kernel.reshape(-1, inputs, channels), taps.T, axis=0).swapaxes(1, 2)
    tiles = multiply(patches.reshape(batch * len(corners), -1), shifted_kernels.reshape(-1, TILE**2 * channels))

    # The pool sees one cell with very many channels. With more axes, XLA would transpose all this several times.
    in_tiles = _square_indices(corners, TILE, outputs)
    sources = _occurrences(in_tiles, outputs**2).reshape(pooled_side, 2, 1, pooled_side, 2).transpose(1, 4, 2, 0, 3)
    window_starts = in_tiles.size * np.arange(batch).reshape(-1, 1, 1)
    convolved = _take(tiles.reshape(-1, channels), sources + window_starts, axis=0).reshape(2, 2, -1, 1)
    masks = None if keep is None else keep.transpose(3, 0, 1, 2).reshape(1, 1, -1, 1)
    pooled = pool(convolved, jnp.tile(bias, batch * pooled_side**2), masks)
    return pooled.reshape(batch, pooled_side, pooled_side, channels).transpose(1, 2, 3, 0)


def _float16_matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(left.astype(jnp.float16), right.astype(jnp.float16), preferred_element_type=jnp.float32)


@jax.custom_gradient
def in_float16(patches: Float[Array, "patch value"], weights: Float[Array, "value output"]) -> tuple:
    """Multiplies attention, which is stored in float16, by weights. It has TF32's digits at twice the speed."""

    def backward(gradient: Array) -> tuple:
        scaled, scale = matmul.in_float16_range(gradient, axis=None)
        to_patches = _float16_matmul(scaled, weights.T) * scale
        return to_patches.astype(patches.dtype), _float16_matmul(patches.T, scaled) * scale

    return _float16_matmul(patches, weights), backward
