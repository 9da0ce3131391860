"""The decoder, in Flax NNX. It runs inside `shard_map`, where a device may hold only some heads and hidden units.

Only the operands of the blocks' dense products may be narrower than float32. Pythia's attention scores reach 100,000
and its logits 1,500, so the residual stream, norms, attention and unembedding would lose the argmax in 16 bits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from memojax.devices import MODEL
from memojax.lm.architecture import Architecture

# Without this, float32 products on a GPU are TF32.
_einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}

Stream = Float[Array, "batch position width"]
# One layer's keys and values.
Cache = tuple[Float[Array, "batch head key size"], Float[Array, "batch head key size"]]


class Weight(NamedTuple):
    """One description of a weight serves loading, sharding and planning."""

    name: str
    shape: tuple[int, ...]
    spec: P
    operand: bool = False  # of a block's dense product, and so 16 bits wide in mixed precision


Provider = Callable[[Weight], Any]


class Trace(NamedTuple):
    """All that a pass can tell. The compiler drops what its caller does not use."""

    hidden: Stream
    attention: list[Float[Array, "batch head query key"]]
    cache: list[Cache]


class Dense(nnx.Module):
    """Split over devices by its outputs or, if it `reduces`, by its inputs."""

    def __init__(self, provide: Provider, name: str, shape: tuple[int, int], reduces: bool, bias: bool = True) -> None:
        self.reduces = reduces
        self.kernel = nnx.Param(provide(Weight(f"{name}.kernel", shape, P(MODEL) if reduces else P(None, MODEL), True)))
        self.bias = (
            nnx.Param(provide(Weight(f"{name}.bias", shape[1:], P() if reduces else P(MODEL)))) if bias else None
        )

    def __call__(self, inputs: Array) -> Array:
        kernel = self.kernel[...]
        precision = "highest" if kernel.dtype == jnp.float32 else None
        outputs = _einsum("...i,io->...o", inputs.astype(kernel.dtype), kernel, precision=precision)
        if self.reduces:
            outputs = jax.lax.psum(outputs, MODEL)
        return outputs if self.bias is None else outputs + self.bias[...]


class Norm(nnx.Module):
    def __init__(self, provide: Provider, name: str, architecture: Architecture) -> None:
        self.epsilon = architecture.epsilon
        self.scale = nnx.Param(provide(Weight(f"{name}.scale", (architecture.width,), P())))
        self.bias = nnx.Param(provide(Weight(f"{name}.bias", (architecture.width,), P())))

    def __call__(self, stream: Stream) -> Stream:
        stream = stream - stream.mean(-1, keepdims=True)
        stream = stream * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True) + self.epsilon)
        return stream * self.scale[...] + self.bias[...]


def _rotate(
    vectors: Float[Array, "batch head position size"], positions: Int[Array, " position"], architecture: Architecture
) -> Array:
    size = architecture.rotary_size
    rates = (architecture.rotary_base ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    angles = positions[:, None] * rates
    first, second, rest = jnp.split(vectors, [len(rates), 2 * len(rates)], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Writing the turned part back with `.at[].set` gave wrong values on a CPU with jax 0.10.2.
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


class Block(nnx.Module):
    def __init__(self, provide: Provider, name: str, architecture: Architecture) -> None:
        width, hidden, bias = architecture.width, architecture.hidden, architecture.attention_bias
        self.architecture = architecture
        self.attention_norm = Norm(provide, f"{name}.attention_norm", architecture)
        # Head by head: its query, key and value.
        self.qkv = Dense(provide, f"{name}.qkv", (width, 3 * width), reduces=False, bias=bias)
        self.out = Dense(provide, f"{name}.out", (width, width), reduces=True, bias=bias)
        self.mlp_norm = Norm(provide, f"{name}.mlp_norm", architecture)
        self.up = Dense(provide, f"{name}.up", (width, hidden), reduces=False)
        self.down = Dense(provide, f"{name}.down", (hidden, width), reduces=True)

    def __call__(
        self, stream: Stream, start: int | Array, cache: Cache | None, wanted: slice
    ) -> tuple[Stream, Array, Cache]:
        with jax.named_scope("attention"):
            mixed, attention, cache = self._attend(self.attention_norm(stream), start, cache)
            stream = stream[:, wanted]
            attended = stream + self.out(mixed[:, wanted])
        with jax.named_scope("mlp"):
            normed = self.mlp_norm(stream if self.architecture.parallel_residual else attended)
            return attended + self.down(_ACTIVATIONS[self.architecture.activation](self.up(normed))), attention, cache

    def _attend(self, stream: Stream, start: int | Array, cache: Cache | None) -> tuple[Stream, Array, Cache]:
        batch, length, _ = stream.shape
        size = self.architecture.head_size
        positions = start + jnp.arange(length)
        queries, keys, values = self.qkv(stream).reshape(batch, length, -1, 3, size).transpose(3, 0, 2, 1, 4)
        queries, keys = (_rotate(vectors, positions, self.architecture) for vectors in (queries, keys))
        if cache is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, start, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, start, axis=2)
        scores = _einsum("bhqd,bhkd->bhqk", queries, keys) * size**-0.5
        # Scores can be far below any finite mask.
        attention = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[2]) <= positions[:, None], scores, -jnp.inf))
        mixed = _einsum("bhqk,bhkd->bhqd", attention, values).swapaxes(1, 2).reshape(batch, length, -1)
        return mixed, attention, (keys, values)


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture, provide: Provider) -> None:
        vocab, width = architecture.vocab, architecture.width
        self.architecture = architecture
        self.embedding = nnx.Param(provide(Weight("embedding", (vocab, width), P())))
        self.blocks = nnx.List(Block(provide, f"{layer}", architecture) for layer in range(architecture.layers))
        self.final_norm = Norm(provide, "final_norm", architecture)
        self.unembedding = nnx.Param(provide(Weight("unembedding", (width, vocab), P())))

    def __call__(
        self,
        tokens: Int[Array, "batch position"],
        wanted: slice = slice(None),
        start: int | Array = 0,
        cache: list[Cache] | None = None,
    ) -> Trace:
        """`hidden` holds only the `wanted` positions, which spares the last block the others.

        With a cache, the tokens sit at `start` and after, and attention has a column for each place in the cache.
        """
        stream = self.embedding[...][tokens]
        attention, caches = [], []
        for layer, block in enumerate(self.blocks):
            last = layer == len(self.blocks) - 1
            stream, maps, entry = block(stream, start, cache[layer] if cache else None, wanted if last else slice(None))
            attention.append(maps)
            caches.append(entry)
        return Trace(self.final_norm(stream), attention, caches)

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        with jax.named_scope("unembed"):
            return _einsum("...w,wv->...v", hidden, self.unembedding[...])
