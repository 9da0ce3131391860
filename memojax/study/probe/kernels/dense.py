"""The product of a CNN's dense layer."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Weights = Float[Array, "input output"]
Inputs = Float[Array, "input batch"]
Outputs = Float[Array, "output batch"]


def product(weights: Weights, inputs: Inputs, precision: str) -> Outputs:
    return jnp.matmul(weights.T, inputs, precision=precision)


def product_in_short_sums(weights: Weights, inputs: Inputs) -> Outputs:
    """Computes the same product for a CPU, with a result that does not depend on the number of cores.

    XLA's CPU product splits a long sum among its threads, and Adam magnifies the change in rounding. It does not
    split short sums.
    """
    length = math.gcd(len(weights), 160)
    parts = weights.reshape(-1, length, weights.shape[1]), inputs.reshape(-1, length, inputs.shape[1])
    return sum_in_order(jnp.einsum("pio,pib->pob", *parts, precision="highest"))


def sum_in_order(parts: Float[Array, "part ..."]) -> Float[Array, "..."]:
    """Sums over the first axis. As a product with ones, that is not split among threads as `sum` would be."""
    totals = jnp.matmul(jnp.ones((2, len(parts))), parts.reshape(len(parts), -1), precision="highest")
    return jax.lax.optimization_barrier(totals)[0].reshape(parts.shape[1:])
