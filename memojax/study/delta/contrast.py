"""One CNN's gradient for a class and against the others, with respect to the maps that it reads."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from memojax.study.delta.guided import RELUS
from memojax.study.probe.cnn import Affine, Cnn
from memojax.study.probe.kernels.pool import Maps
from memojax.study.probe.tuning import Kernels


def contrast(cnn: Cnn, maps: Maps, labels: Int[Array, " batch"], gradients: str, kernels: Kernels) -> Maps:
    """Returns the gradient of the true class's logit, less the mean of the other classes' gradients."""
    relu = RELUS[gradients]

    def block(maps: Maps, weights: Affine, causal: bool) -> Maps:
        return kernels.block(maps, weights.kernel[...], weights.bias[...], None, causal)

    def rest(hidden: Maps) -> Float[Array, "class batch"]:
        # After a block's own ReLU, a second one changes only the way back.
        hidden = relu(block(relu(hidden), cnn.conv2, causal=False))
        hidden = relu(cnn.dense1(hidden.reshape(-1, hidden.shape[-1]), kernels.product))
        return cnn.dense2(hidden, kernels.product)

    hidden, to_maps = jax.vjp(lambda maps: block(maps, cnn.conv1, causal=True), maps)
    logits, to_hidden = jax.vjp(rest, hidden)
    classes = len(logits)

    def add(index: Array, total: Maps) -> Maps:
        (gradient,) = to_hidden(jnp.zeros_like(logits).at[index].set(1))
        return total + gradient * jnp.where(labels == index, 1, -1 / (classes - 1))

    # Guided gradients are not linear in the logit, so each class goes back alone, but only as far as the first block:
    # that is linear, and most of the work.
    return to_maps(jax.lax.fori_loop(0, classes, add, jnp.zeros_like(hidden)))[0]
