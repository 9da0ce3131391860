"""The parts that a decoder block is made of, and the one description of a weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from memojax.devices import MODEL, put
from memojax.kernels.matmul import Matmul, split
from memojax.model.architecture import Architecture


class Weight(NamedTuple):
    """One description of a weight serves loading, sharding and planning."""

    name: str
    shape: tuple[int, ...]
    spec: P = P()  # how it is split over devices
    matrix: bool = False  # In mixed precision a matrix keeps the checkpoint's type. All else is float32.
    layers: range | None = None  # For a block's weight, these are the layers along its first axis.


Provider = Callable[[Weight], nnx.Param]  # makes the parameter that a weight describes


class LoRA(nnx.Module):
    """An adapter's update of a matrix, which turns it into `gain * (matrix + up @ down)`. Only DoRA has a gain.

    The factors stay apart and in float32, since an update is often smaller than a 16-bit weight's last digit.
    """

    def __init__(self, down: Array, up: Array, gain: Array | None = None) -> None:
        self.down = nnx.Param(down)  # [rank, input]
        self.up = nnx.Param(up)  # [output, rank]
        self.gain = None if gain is None else nnx.Param(gain)

    def __call__(self, inputs: Array, matrix: Array, matmul: Matmul) -> Array:
        """Returns `gain * (inputs @ matrix.T + inputs @ down.T @ up.T)`.

        If the matrix has 16 bits, each factor is written as a sum of pieces in bfloat16, which tensor cores can take.
        One product takes all pieces of `down`, and its parts are summed. Another sums over the pieces of `up`.
        """
        dtype = jnp.dtype("float32" if matrix.dtype == jnp.float32 else "bfloat16")  # float16 loses small numbers.
        downs = split(self.down[...], dtype)
        ups = split(self.up[...], dtype)
        reduced = sum(jnp.split(matmul(inputs, jnp.vstack(downs)), len(downs), axis=-1))
        outputs = matmul(inputs, matrix) + matmul(jnp.tile(reduced, len(ups)), jnp.hstack(ups))
        return outputs if self.gain is None else outputs * self.gain[...]


class Dense(nnx.Module):
    """A matrix [output, input], as most checkpoints store it, and a bias.

    It is split over devices by its outputs or, if it `reduces`, by its inputs.
    """

    def __init__(self, provide: Provider, name: str, shape: tuple[int, int], reduces: bool, bias: bool = True) -> None:
        self.reduces = reduces
        kernel_spec = P(None, MODEL) if reduces else P(MODEL)
        self.kernel = provide(Weight(f"{name}.kernel", shape, kernel_spec, matrix=True))
        self.bias = provide(Weight(f"{name}.bias", shape[:1], P() if reduces else P(MODEL))) if bias else None
        self.lora: LoRA | None = nnx.data(None)

    def __call__(self, inputs: Array, matmul: Matmul) -> Array:
        kernel = self.kernel[...]
        outputs = matmul(inputs, kernel) if self.lora is None else self.lora(inputs, kernel, matmul)
        outputs = outputs.astype(jnp.float32)
        if self.reduces and jax.lax.axis_size(MODEL) > 1:  # A CPU would copy the outputs to add up one part.
            outputs = jax.lax.psum(outputs, MODEL)
        return outputs if self.bias is None else outputs + self.bias[...]

    def attach(self, down: np.ndarray, up: np.ndarray, mesh: Mesh, gain: np.ndarray | None = None) -> None:
        """Gives a stack of matrices a `LoRA`, whose arrays are split over the devices as the matrices are."""
        by_input, by_output = (P(None, None, MODEL), P()) if self.reduces else (P(), P(None, MODEL))
        self.lora = LoRA(put(down, mesh, by_input), *put((up, gain), mesh, by_output))

    def merged(self, place: Any = ...) -> Array:
        """Returns the stack's matrices, or the one at `place`, in float32 and with any update added."""
        matrix = self.kernel[place].astype(jnp.float32)
        if self.lora is None:
            return matrix
        matrix += jnp.matmul(self.lora.up[place], self.lora.down[place], precision="highest")
        return matrix if self.lora.gain is None else matrix * self.lora.gain[place][..., None]


def dense_layers(block: nnx.Module) -> dict[str, Dense]:
    return {name: module for name, module in vars(block).items() if isinstance(module, Dense)}


class Norm(nnx.Module):
    """LayerNorm, or RMSNorm, which is the same without the centring and the bias."""

    def __init__(self, provide: Provider, name: str, architecture: Architecture) -> None:
        self.epsilon = architecture.epsilon
        shape = (architecture.hidden_size,)
        self.scale = provide(Weight(f"{name}.scale", shape))
        self.bias = None if architecture.rms_norm else provide(Weight(f"{name}.bias", shape))

    def __call__(self, stream: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.bias is not None:
            stream = stream - stream.mean(-1, keepdims=True)
        stream = stream * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True) + self.epsilon) * self.scale[...]
        return stream if self.bias is None else stream + self.bias[...]


class HeadNorm(nnx.Module):
    """RMSNorm of queries or keys, over each head or over all the `heads` of a layer, which devices may share."""

    def __init__(self, provide: Provider, name: str, heads: int, architecture: Architecture) -> None:
        self.epsilon = architecture.epsilon
        self.spans_layer = architecture.query_key_norm == "layer"
        size, spec = (heads * architecture.head_size, P(MODEL)) if self.spans_layer else (architecture.head_size, P())
        self.scale = provide(Weight(f"{name}.scale", (size,), spec))

    def __call__(self, vectors: Float[Array, "batch group head position size"]) -> Array:
        squares = jnp.square(vectors).mean(-1, keepdims=True)
        scale = self.scale[...]
        if self.spans_layer:
            squares = jax.lax.pmean(squares.mean((1, 2), keepdims=True), MODEL)
            scale = scale.reshape(*vectors.shape[1:3], 1, -1)
        return vectors * jax.lax.rsqrt(squares + self.epsilon) * scale
