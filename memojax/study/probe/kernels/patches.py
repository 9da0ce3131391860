"""Convolution as one large matrix product. It is the fast one on a GPU, where cuDNN is slow with so few channels.

The outputs are cut into square tiles. The patch of the maps that a tile sees is a row of the left matrix, and the right
matrix has a shifted copy of the kernel for each place in a tile. Its zeros waste about half of the arithmetic, but each
cell of the maps is copied 8 times and not 64, and the product is wide enough for the tensor cores.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from memojax.kernels import products
from memojax.study.probe.kernels.direct import Kernel
from memojax.study.probe.kernels.pool import Bias, Keep, Maps, Pool

Patches = Float[Array, "patch value"]
Shifted = Float[Array, "value output"]

TILE = 4
_ALIGNMENT = 8  # The fastest products need rows whose length is a multiple of this.
_ZERO = 1 << 30  # Any place past the end of an axis picks zeros.


def _pick(array: Array, places: Int[np.ndarray, "..."], axis: int) -> Array:
    """Works like `take`. Its gradient is a `take` too, since a GPU's scatter is either slow or adds in any order."""
    take = functools.partial(jnp.take, axis=axis, mode="fill", fill_value=0)
    count = array.shape[axis]

    def back(_: None, gradient: Array) -> tuple[Array]:
        return (take(jax.lax.collapse(gradient, axis, axis + places.ndim), _uses(places, count)).sum(axis + 1),)

    pick = jax.custom_vjp(lambda array: take(_laid_out(array), places))
    pick.defvjp(lambda array: (pick(array), None), back)
    return pick(array)


def _uses(places: Int[np.ndarray, "..."], count: int) -> Int[np.ndarray, "count use"]:
    """Returns where each number below `count` stands in the flattened places."""
    flat = places.ravel()
    order = np.argsort(flat, kind="stable")[: (flat < count).sum()]
    turn = np.arange(len(order)) - np.searchsorted(flat[order], flat[order])
    uses = np.full((count, turn.max() + 1), _ZERO)
    uses[flat[order], turn] = order
    return uses


def _laid_out(array: Array) -> Array:
    """Puts the array into memory in the order of its axes. XLA would otherwise gather from scattered addresses."""
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def _cells(corners: Int[np.ndarray, "... 2"], side: int) -> Int[np.ndarray, "... cell 2"]:
    """Returns the y and x of each cell of the squares that start at these corners."""
    return corners[..., None, :] + np.indices((side, side)).reshape(2, -1).T


def _places(cells: Int[np.ndarray, "... 2"], side: int) -> Int[np.ndarray, "..."]:
    """Numbers the cells of a square row by row. Those outside it pick zeros."""
    return np.where(((cells >= 0) & (cells < side)).all(-1), cells @ (side, 1), _ZERO)


def block(maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, pool: Pool, precision: str) -> Maps:
    """A `tuning.Block`. Tiles of a causal map that see only the zeros above the diagonal are left out."""
    product: Callable[[Patches, Shifted], Array] = functools.partial(jnp.matmul, precision=precision)
    if causal and precision == products.TF32:
        maps, product = maps.astype(jnp.float16), in_float16
    (length, _, inputs, batch), (side, _, _, channels) = maps.shape, kernel.shape
    half, reach, origin = (length - side + 1) // 2, TILE + side - 1, np.zeros(2, int)
    outputs = 2 * half
    corners = TILE * _cells(origin, -(-outputs // TILE))
    corners = corners[(corners[:, 1] < corners[:, 0] + reach) | (not causal)]

    def aligned(places: np.ndarray) -> np.ndarray:
        return np.pad(places, ((0, 0), (0, -(reach**2) % _ALIGNMENT)), constant_values=_ZERO)

    by_window = maps.transpose(3, 0, 1, 2).reshape(batch, -1, inputs)
    patches = _pick(by_window, aligned(_places(_cells(corners, reach), length)), axis=1)
    taps = aligned(_places(_cells(-_cells(origin, TILE), reach), side))
    shifted = _pick(kernel.reshape(-1, inputs, channels), taps.T, axis=0).swapaxes(1, 2)
    tiles = product(patches.reshape(batch * len(corners), -1), shifted.reshape(-1, TILE**2 * channels))

    # The pool sees one cell with very many channels. With more axes, XLA would transpose all this several times.
    sources = _uses(_places(_cells(corners, TILE), outputs), outputs**2).reshape(half, 2, half, 2)
    sources = sources.transpose(1, 3, 0, 2)[:, :, None] + len(corners) * TILE**2 * np.arange(batch)[:, None, None]
    convolved = _pick(tiles.reshape(-1, channels), sources, axis=0).reshape(2, 2, -1, 1)
    masks = None if keep is None else keep.transpose(3, 0, 1, 2).reshape(1, 1, -1, 1)
    pooled = pool(convolved, jnp.tile(bias, batch * half**2), masks)
    return pooled.reshape(batch, half, half, channels).transpose(1, 2, 3, 0)


def _multiply(left: Array, right: Array) -> Array:
    return jnp.matmul(left.astype(jnp.float16), right.astype(jnp.float16), preferred_element_type=jnp.float32)


@jax.custom_vjp
def in_float16(patches: Patches, shifted: Shifted) -> Array:
    """Multiplies attention, which is stored in float16, by weights. It has TF32's digits at twice the speed."""
    return _multiply(patches, shifted)


def _back(saved: tuple[Patches, Shifted], gradient: Array) -> tuple[Array, Array]:
    (patches, shifted), (scaled, scale) = saved, products.in_float16_range(gradient, axis=None)
    return (_multiply(scaled, shifted.T) * scale).astype(patches.dtype), _multiply(patches.T, scaled) * scale


in_float16.defvjp(lambda *operands: (_multiply(*operands), operands), _back)
