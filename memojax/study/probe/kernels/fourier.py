"""A two-dimensional Fourier transform as real matrices, for `spectral` and `transposed`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Transform(NamedTuple):
    """Matrices for a circular product of period n.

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
def matrices(inputs: int, side: int, transposed: bool = False) -> Transform:
    """Returns the transforms for a convolution, which shrinks the maps by `side - 1`, or for its transpose."""
    outputs = inputs + side - 1 if transposed else inputs - side + 1
    n = max(inputs, outputs)
    dft = np.exp(-2j * np.pi * np.outer(np.arange(n), np.arange(n)) / n)

    def along_y(length: int) -> np.ndarray:
        half = dft[: n // 2 + 1, :length]
        return np.stack([half.real, half.imag], axis=1).reshape(-1, length)

    def along_x(length: int) -> tuple[np.ndarray, np.ndarray]:
        part = dft[:, :length]
        return np.hstack([part.real, -part.imag]), np.hstack([part.imag, part.real])

    a, b = along_x(inputs)
    c, d = along_x(side)
    if not transposed:
        d = -d  # A CNN's convolution is a correlation, which multiplies by the kernel's conjugate.
    real, imaginary = along_x(outputs)
    frequency = np.arange(n // 2 + 1).repeat(2)
    mirrored = np.where(2 * frequency % n == 0, 1, 2)
    exact = Transform(
        maps_y=along_y(inputs),
        maps_x=np.vstack([a + b, a, b]),
        kernel_y=along_y(side),
        kernel_x=np.vstack([c, d - c, c + d]),
        inverse_x=np.vstack([real + imaginary, imaginary, -real]).T / n,
        inverse_y=along_y(outputs).T * mirrored / n,
    )
    return Transform(*(matrix.astype(np.float32) for matrix in exact))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(left: Array, right: Array, precision: str) -> Array:
    """Its gradient writes the left side's transpose out. XLA's fast kernels for a CPU cannot read one."""
    return jnp.matmul(left, right, precision=precision)


def _back(precision: str, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    left, right = operands
    turned = jax.lax.optimization_barrier(left.mT)
    return jnp.matmul(gradient, right.mT, precision=precision), jnp.matmul(turned, gradient, precision=precision)


matmul.defvjp(lambda left, right, precision: (matmul(left, right, precision), (left, right)), _back)
