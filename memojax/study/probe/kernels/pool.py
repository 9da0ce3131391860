"""The 2 x 2 max-pool, fused with bias, ReLU and dropout.

Attention maps are zero above the diagonal, so ties are everywhere. Like PyTorch, a pool sends its whole gradient to the
first of the equal elements, where `jnp.max` would split it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from memojax.kernels import fence
from memojax.study.probe.kernels import dense

Maps = Float[Array, "y x channel batch"]
# One byte for each 2 x 2 cell: bit i is set if dropout keeps the cell's element i. None means no dropout.
Keep = UInt8[Array, "y x channel batch"] | None
Bias = Float[Array, " channel"]
# pool(maps, bias, keep) is max_pool(dropout(relu(maps + bias))) in one pass. Both sides of the maps must be even.
Pool = Callable[[Maps, Bias, Keep], Maps]

_NOWHERE = 4


def _corners(maps: Maps) -> list[Maps]:
    rows, columns = maps.shape[0] // 2, maps.shape[1] // 2
    cells = maps[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, *maps.shape[2:])
    return [cells[:, i, :, j] for i in (0, 1) for j in (0, 1)]


def _first_max(corners: list[Maps]) -> tuple[Maps, Array]:
    best, winner = corners[0], jnp.zeros(corners[0].shape, jnp.int8)
    for index, corner in enumerate(corners[1:], 1):
        better = corner > best
        best, winner = jnp.where(better, corner, best), jnp.where(better, jnp.int8(index), winner)
    return best, winner


def draw_keep(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws random bytes for `Keep`, four with each call of the generator."""
    size = int(np.prod(shape))
    words = jax.random.bits(key, (-(-size // 4),), jnp.uint32)
    return jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[:size].reshape(shape)


def _forward(maps: Maps, bias: Array, keep: Keep) -> tuple[Maps, tuple[Array, float]]:
    corners = [corner + bias[:, None] for corner in _corners(maps)]
    scale = 1.0
    if keep is not None:
        corners = [jnp.where(keep & (1 << index) != 0, corner, 0) for index, corner in enumerate(corners)]
        scale = 2.0
    best, winner = _first_max(corners)
    return scale * jnp.maximum(best, 0), (jnp.where(best > 0, winner, jnp.int8(_NOWHERE)), scale)


def _spread(winner: Array, gradient: Maps) -> Array:
    """Sends each cell's gradient to its winner. The result's axes are [y, 2, x, 2, ...]."""
    corner = np.arange(4, dtype=np.int8).reshape(2, 1, 2, *(1,) * (winner.ndim - 2))
    return jnp.where(winner[:, None, :, None] == corner, gradient[:, None, :, None], 0)


def _spread_behind_a_fence(winner: Array, gradient: Maps) -> Array:
    def spread() -> Array:
        shape = (*winner.shape[:2], -1)
        return _spread(winner.reshape(shape), gradient.reshape(shape))

    # If the next reshape were fused into this loop, that would divide to find each index and not be vectorised.
    return fence.fenced(spread, winner)


def _by_channel(gradient: Maps) -> Bias:
    return gradient.sum((0, 1, 3))


def _by_channel_in_order(gradient: Maps) -> Bias:
    return dense.sum_in_order(jax.lax.collapse(gradient, 0, 2)).sum(1)


def _backward(
    spread: Callable[[Array, Maps], Array], total: Callable[[Maps], Bias], saved: tuple[Array, float], gradient: Maps
) -> tuple:
    winner, scale = saved
    rows, columns, channels, batch = gradient.shape
    gradient = jnp.where(winner == _NOWHERE, 0, scale * gradient)
    return spread(winner, gradient).reshape(2 * rows, 2 * columns, channels, batch), total(gradient), None


def _pool(spread: Callable[[Array, Maps], Array], total: Callable[[Maps], Bias], finish: Callable[[Any], Any]) -> Pool:
    """`finish` is applied to the arrays that the way forward gives."""

    def forward(maps: Maps, bias: Array, keep: Keep) -> tuple[Maps, tuple[Array, float]]:
        pooled, (winner, scale) = _forward(maps, bias, keep)
        pooled, winner = finish((pooled, winner))
        return pooled, (winner, scale)

    pool = jax.custom_vjp(lambda maps, bias, keep: finish(_forward(maps, bias, keep)[0]))
    pool.defvjp(forward, functools.partial(_backward, spread, total))
    return pool


# Without the barrier, XLA's GPU compiler repeats the pool, and reads all the maps again, for each CNN that shares it.
plain = _pool(_spread, _by_channel, jax.lax.optimization_barrier)
fenced = _pool(_spread_behind_a_fence, _by_channel_in_order, lambda arrays: arrays)  # for a CPU
