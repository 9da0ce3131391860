"""The matrix product of a CNN's dense layer."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

DenseKernel = Float[Array, "input output"]
Activations = Float[Array, "unit batch"]
DenseMatmul = Callable[[DenseKernel, Activations], Activations]


def product(kernel: DenseKernel, inputs: Activations, precision: str) -> Activations:
    return jnp.matmul(kernel.T, inputs, precision=precision)


def product_in_short_sums(kernel: DenseKernel, inputs: Activations) -> Activations:
    """Computes `kernel.T @ inputs` on a CPU, with a result that does not depend on the number of cores.

    XLA's CPU product splits a long sum among its threads, and Adam magnifies the change in rounding. It does not
    split short sums.
    """
    length = math.gcd(len(kernel), 160)
    parts = kernel.reshape(-1, length, kernel.shape[1]), inputs.reshape(-1, length, inputs.shape[1])
    return sum_in_order(jnp.einsum("pio,pib->pob", *parts, precision="highest"))


def sum_in_order(parts: Float[Array, "part ..."]) -> Float[Array, "..."]:
    """Sums over the first axis. As a product with ones, that is not split among threads as `sum` would be."""
    totals = jnp.matmul(jnp.ones((2, len(parts))), parts.reshape(len(parts), -1), precision="highest")
    return jax.lax.optimization_barrier(totals)[0].reshape(parts.shape[1:])
