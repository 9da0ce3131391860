"""One CNN's gradient for a class and against the others, with respect to the maps that it reads."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from memojax import devices
from memojax.localize.guided import RELUS
from memojax.probe import direct, rows, transposed
from memojax.probe.cnn import Affine, Cnn
from memojax.probe.pool import Maps


def _block(maps: Maps, weights: Affine, cpu_convolve: direct.Convolution) -> Maps:
    """Convolution, ReLU and pool. No ties are left to break on the way back, so there a CPU may use the transform."""
    convolve = jax.custom_vjp(cpu_convolve)
    convolve.defvjp(
        lambda maps, kernel: (cpu_convolve(maps, kernel), kernel),
        lambda kernel, gradient: (transposed.convolve(gradient, kernel), None),
    )
    chosen = convolve if devices.on_cpu() else direct.convolve
    return direct.block(maps, weights.kernel[...], weights.bias[...], keep=None, causal=False, convolve=chosen)


def contrast(cnn: Cnn, maps: Maps, labels: Int[Array, " batch"], gradients: str) -> Maps:
    """The gradient of the true class's logit, less the mean of the other classes' gradients."""
    relu = RELUS[gradients]

    def rest(hidden: Maps) -> Float[Array, "class batch"]:
        # After a block's own ReLU, a second one changes only the way back.
        hidden = relu(_block(relu(hidden), cnn.conv2, rows.convolve))
        return cnn.dense2(relu(cnn.dense1(hidden.reshape(-1, hidden.shape[-1]))))

    hidden, to_maps = jax.vjp(lambda maps: _block(maps, cnn.conv1, rows.convolve_causal), maps)
    logits, to_hidden = jax.vjp(rest, hidden)
    classes = len(logits)

    def add(index: Array, total: Maps) -> Maps:
        (gradient,) = to_hidden(jnp.zeros_like(logits).at[index].set(1))
        return total + gradient * jnp.where(labels == index, 1, -1 / (classes - 1))

    # Guided gradients are not linear in the logit, so each class goes back alone, but only as far as the first block:
    # that is linear, and most of the work.
    return to_maps(jax.lax.fori_loop(0, classes, add, jnp.zeros_like(hidden)))[0]
