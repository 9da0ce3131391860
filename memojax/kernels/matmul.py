"""Ways to multiply float32 activations by a matrix of weights, which may be held in 16 bits. All sum in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Inputs = Float[Array, "... input"]
Matrix = Float[Array, "output input"]
Outputs = Float[Array, "... output"]
Matmul = Callable[[Inputs, Matrix], Outputs]

# JAX's names for the precision of a product. A GPU's tensor cores round the operands to TF32 and sum in float32.
FLOAT32, TF32 = "highest", "tensorfloat32"

_FLOAT32_DIGITS = 22  # Pieces that hold this many binary digits lose less than a float32 sum of them does.
_FEW_ROWS = 128
_FLOAT16_TOP = 14  # A row is scaled to just under 2 to this power, which float16 can hold.


def _multiply(inputs: Inputs, matrix: Matrix, precision: str) -> Outputs:
    """The inputs go in as a matrix. With more axes, XLA would transpose the weights at every call."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = jnp.einsum("ri,oi->ro", rows, matrix, precision=precision, preferred_element_type=jnp.float32)
    return outputs.reshape(*inputs.shape[:-1], -1)


def narrow(inputs: Inputs, matrix: Matrix) -> Outputs:
    """Rounds the inputs to the weights' type. If that is float32, a GPU rounds both to TF32 inside the product."""
    return _multiply(inputs.astype(matrix.dtype), matrix, "default")


def in_16_bits(inputs: Inputs, matrix: Matrix) -> Outputs:
    """Rounds the outputs to the weights' type too, which halves what a GPU writes and reads."""
    rows = inputs.astype(matrix.dtype).reshape(-1, inputs.shape[-1])
    return jnp.einsum("ri,oi->ro", rows, matrix).reshape(*inputs.shape[:-1], -1)


def widened(inputs: Inputs, matrix: Matrix) -> Outputs:
    """Computes the float32 product. Weights are widened on their way into it, and no wide copy is kept."""
    return _multiply(inputs, matrix.astype(jnp.float32), FLOAT32)


def on_a_cpu(inputs: Inputs, matrix: Matrix) -> Outputs:
    """Gives what `widened` does. XLA repacks a product's right side at every call, so a few rows are put there."""
    if inputs.size > _FEW_ROWS * inputs.shape[-1]:
        return widened(inputs, matrix)
    turned = widened(matrix.astype(jnp.float32), inputs.reshape(-1, inputs.shape[-1]))
    return jax.lax.optimization_barrier(turned).T.reshape(*inputs.shape[:-1], -1)


def pieces(dtype: jnp.dtype) -> int:
    """Returns how many numbers of this type `in_pieces` writes each input as."""
    return -(-_FLOAT32_DIGITS // (jnp.finfo(dtype).nmant + 1))


def in_pieces(inputs: Inputs, matrix: Matrix) -> Outputs:
    """Computes the float32 product on tensor cores, if the weights have 16 bits.

    The weights are exact as they stand, so only the inputs need care. Each is written as a sum of two float16 or three
    bfloat16 numbers, and all the pieces go through one 16-bit product. An A100 runs that 16 times as fast as float32.
    """
    if matrix.dtype == jnp.float32:
        return widened(inputs, matrix)
    scaled, scale = in_float16_range(inputs, axis=-1)
    return narrow(jnp.stack(split(scaled, matrix.dtype)), matrix).sum(0) * scale


def split(array: Array, dtype: jnp.dtype) -> list[Array]:
    """Writes a float32 array as a sum of arrays of this type."""
    kind = jnp.finfo(dtype)
    parts = []
    for _ in range(pieces(dtype)):
        # The compiler may drop a cast to 16 bits and back, but it must keep this rounding.
        parts.append(jax.lax.reduce_precision(array, kind.nexp, kind.nmant))
        array -= parts[-1]
    return [part.astype(dtype) for part in parts]


def in_float16_range(array: Array, axis: int | None) -> tuple[Array, Array]:
    """Returns the array scaled to the top of float16's short range, and the power of two that undoes that exactly."""
    exponent = jnp.maximum(jnp.frexp(jnp.abs(array).max(axis, keepdims=True))[1] - _FLOAT16_TOP, -100)
    return array * _power_of_two(-exponent), _power_of_two(exponent)


def _power_of_two(exponent: Array) -> Array:
    """Writes the float's bits, since `exp2` is not exact on every device."""
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
