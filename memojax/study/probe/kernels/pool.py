"""The 2 x 2 max-pool, fused with bias, ReLU and dropout, and the types that all convolutions share.

Attention maps are zero above the diagonal, so ties are everywhere. Like PyTorch, a pool sends its whole gradient to the
first of the equal elements, where `jnp.max` would split it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from memojax.kernels import fence
from memojax.study.probe.kernels import dense

Maps = Float[Array, "y x channel batch"]
Kernel = Float[Array, "side side input channel"]
Bias = Float[Array, " channel"]
# One byte for each 2 x 2 cell: bit i is set if dropout keeps the cell's element i. None means no dropout.
Keep = UInt8[Array, "y x channel batch"] | None
# pool(maps, bias, keep) is max_pool(dropout(relu(maps + bias))) in one pass. Both sides of the maps must be even.
Pool = Callable[[Maps, Bias, Keep], Maps]

_NO_WINNER = 4


def _pool_with_winners(maps: Maps, bias: Bias, keep: Keep) -> tuple[Maps, Array]:
    """Returns the pooled maps, and which of each cell's four elements gets the gradient. None does if the cell is 0."""
    rows, columns, *rest = maps.shape
    cells = maps.reshape(rows // 2, 2, columns // 2, 2, *rest)
    corners = [cells[:, y, :, x] + bias[:, None] for y, x in np.ndindex(2, 2)]
    if keep is not None:
        corners = [jnp.where(keep & (1 << index) != 0, corner, 0) for index, corner in enumerate(corners)]
    best = corners[0]
    winner = jnp.zeros(best.shape, jnp.int8)
    for index in (1, 2, 3):
        better = corners[index] > best
        best = jnp.where(better, corners[index], best)
        winner = jnp.where(better, jnp.int8(index), winner)
    return _dropout_scale(keep) * jnp.maximum(best, 0), jnp.where(best > 0, winner, jnp.int8(_NO_WINNER))


def _dropout_scale(keep: Keep) -> float:
    """Dropout drops half of the elements, and doubles the rest."""
    return 1.0 if keep is None else 2.0


def _send_to_winners(winner: Array, gradient: Array) -> Float[Array, "y 2 x 2 ..."]:
    """Gives each cell's gradient to the element that won it, and zero to the other three."""
    corner = np.arange(4, dtype=np.int8).reshape(2, 1, 2, *(1,) * (winner.ndim - 2))
    return jnp.where(winner[:, None, :, None] == corner, gradient[:, None, :, None], 0)


def _make_pool(for_cpu: bool) -> Pool:
    """Returns a pool with a hand-written gradient, in the form that XLA compiles well for that kind of device."""
    # Without the barrier, XLA's GPU compiler reads all maps and pools them again for each CNN that shares them.
    finish = (lambda arrays: arrays) if for_cpu else jax.lax.optimization_barrier

    def forward(maps: Maps, bias: Bias, keep: Keep) -> tuple:
        pooled, winner = finish(_pool_with_winners(maps, bias, keep))
        return pooled, (winner, _dropout_scale(keep))

    def backward(saved: tuple, gradient: Maps) -> tuple:
        winner, scale = saved
        rows, columns, *rest = gradient.shape
        gradient = jnp.where(winner == _NO_WINNER, 0, scale * gradient)
        if for_cpu:
            # If the last reshape were fused into this loop, that would divide to find each index and not be vectorised.
            flat = rows, columns, -1
            to_maps = fence.fenced(lambda: _send_to_winners(winner.reshape(flat), gradient.reshape(flat)), winner)
            to_bias = dense.sum_in_order(gradient.reshape(-1, *rest)).sum(1)
        else:
            to_maps = _send_to_winners(winner, gradient)
            to_bias = gradient.sum((0, 1, 3))
        return to_maps.reshape(2 * rows, 2 * columns, *rest), to_bias, None

    pool = jax.custom_vjp(lambda *operands: finish(_pool_with_winners(*operands)[0]))
    pool.defvjp(forward, backward)
    return pool


plain = _make_pool(for_cpu=False)
fenced = _make_pool(for_cpu=True)
