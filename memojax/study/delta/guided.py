"""Guided backpropagation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_vjp
def guided_relu(inputs: Array) -> Array:
    """A ReLU that passes a gradient back only where both its input and that gradient are positive."""
    return jnp.maximum(inputs, 0)


def _forward(inputs: Array) -> tuple[Array, Array]:
    return guided_relu(inputs), inputs > 0


def _backward(active: Array, gradient: Array) -> tuple[Array]:
    return (jnp.where(active & (gradient > 0), gradient, 0),)


guided_relu.defvjp(_forward, _backward)

RELUS: dict[str, Callable[[Array], Array]] = {"guided": guided_relu, "plain": jax.nn.relu}
