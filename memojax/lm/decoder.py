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
from jaxtyping import Array, Bool, Float, Int

from memojax.devices import MODEL
from memojax.lm.architecture import Architecture

# Without this, float32 products on a GPU are TF32.
_einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}

Stream = Float[Array, "batch position width"]
# One layer's keys and values.
Cache = tuple[Float[Array, "batch group key size"], Float[Array, "batch group key size"]]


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
    scores: list[Float[Array, "batch head query key"]]  # before the mask and the softmax


class Knockout(NamedTuple):
    """Heads whose output is replaced. These are values and not shapes, so one program serves every choice."""

    heads: Bool[Any, "layer head"]
    # False: the output is zero. True: it is the part of the head's values that the biases give, whatever the tokens.
    keep_bias: Bool[Any, ""]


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
    """LayerNorm, or RMSNorm: that without the centring and the bias."""

    def __init__(self, provide: Provider, name: str, architecture: Architecture) -> None:
        self.epsilon, shape = architecture.epsilon, (architecture.width,)
        self.scale = nnx.Param(provide(Weight(f"{name}.scale", shape, P())))
        self.bias = None if architecture.rms_norm else nnx.Param(provide(Weight(f"{name}.bias", shape, P())))

    def __call__(self, stream: Stream) -> Stream:
        if self.bias is not None:
            stream = stream - stream.mean(-1, keepdims=True)
        stream = stream * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True) + self.epsilon) * self.scale[...]
        return stream if self.bias is None else stream + self.bias[...]


def _rotary_rates(architecture: Architecture) -> np.ndarray:
    rates = architecture.rotary_base ** -(np.arange(0, architecture.rotary_size, 2) / architecture.rotary_size)
    if architecture.rotary_scaling:
        # Slow waves are slowed further, fast ones are left, and those between get a blend.
        factor, low, high, context = architecture.rotary_scaling
        kept = np.clip((context * rates / (2 * np.pi) - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / factor)
    return rates.astype(np.float32)


def _rotate(
    vectors: Float[Array, "... position size"], positions: Int[Array, " position"], architecture: Architecture
) -> Array:
    if not architecture.rotary_size:
        return vectors
    rates = _rotary_rates(architecture)
    angles = positions[:, None] * rates
    first, second, rest = jnp.split(vectors, [len(rates), 2 * len(rates)], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Writing the turned part back with `.at[].set` gave wrong values on a CPU with jax 0.10.2.
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


class Block(nnx.Module):
    def __init__(self, provide: Provider, layer: int, architecture: Architecture) -> None:
        a = self.architecture = architecture
        self.layer = layer
        self.attention_norm = Norm(provide, f"{layer}.attention_norm", a)
        # Group by group: its queries, its key and its value.
        fused = (a.heads + 2 * a.groups) * a.head_size
        self.qkv = Dense(provide, f"{layer}.qkv", (a.width, fused), reduces=False, bias=a.attention_bias)
        self.out = Dense(provide, f"{layer}.out", (a.heads * a.head_size, a.width), reduces=True, bias=a.out_bias)
        self.mlp_norm = Norm(provide, f"{layer}.mlp_norm", a)
        widening = functools.partial(Dense, provide, shape=(a.width, a.hidden), reduces=False, bias=a.mlp_bias)
        self.gate = widening(f"{layer}.gate") if a.gated else None
        self.up = widening(f"{layer}.up")
        self.down = Dense(provide, f"{layer}.down", (a.hidden, a.width), reduces=True, bias=a.mlp_bias)

    def __call__(
        self, stream: Stream, start: int | Array, cache: Cache | None, wanted: Any, knockout: Knockout | None
    ) -> tuple[Stream, Array, Cache, Array]:
        with jax.named_scope("attention"):
            mixed, attention, cache, scores = self._attend(self.attention_norm(stream), start, cache)
            stream, mixed = stream[:, wanted], mixed[:, wanted]
            if knockout is not None:
                mixed = self._knock_out(mixed, knockout)
            attended = stream + self.out(mixed.reshape(*stream.shape[:2], -1))
        with jax.named_scope("mlp"):
            normed = self.mlp_norm(stream if self.architecture.parallel_residual else attended)
            activation = _ACTIVATIONS[self.architecture.activation]
            hidden = self.up(normed)
            hidden = activation(hidden) if self.gate is None else activation(self.gate(normed)) * hidden
            return attended + self.down(hidden), attention, cache, scores

    def by_group(self, fused: Float[Any, "... fused"]) -> Float[Any, "... group part size"]:
        """The parts of a group are its queries, then its key, then its value."""
        return fused.reshape(*fused.shape[:-1], -1, self.architecture.group_size + 2, self.architecture.head_size)

    def _attend(
        self, stream: Stream, start: int | Array, cache: Cache | None
    ) -> tuple[Float[Array, "batch position head size"], Array, Cache, Array]:
        batch, length, _ = stream.shape
        size = self.architecture.head_size
        positions = start + jnp.arange(length)
        parts = self.by_group(self.qkv(stream)).transpose(0, 2, 3, 1, 4)
        queries, keys = (_rotate(part, positions, self.architecture) for part in (parts[:, :, :-2], parts[:, :, -2]))
        values = parts[:, :, -1]
        if cache is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, start, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, start, axis=2)
        groups, places = keys.shape[1:3]
        # A group's heads go through the products as one head with more queries.
        scores = _einsum("bgqd,bgkd->bgqk", queries.reshape(batch, groups, -1, size), keys) * size**-0.5
        scores = scores.reshape(batch, -1, length, places)
        behind = positions[:, None] - jnp.arange(places)
        reach = self.architecture.reach[self.layer] if self.architecture.reach else places
        # Scores can be far below any finite mask.
        attention = jax.nn.softmax(jnp.where((behind >= 0) & (behind < reach), scores, -jnp.inf))
        mixed = _einsum("bgqk,bgkd->bgqd", attention.reshape(batch, groups, -1, places), values)
        return mixed.reshape(batch, -1, length, size).swapaxes(1, 2), attention, (keys, values), scores

    def _knock_out(self, mixed: Float[Array, "batch position head size"], knockout: Knockout) -> Array:
        own = knockout.heads[self.layer].reshape(-1, mixed.shape[2])[jax.lax.axis_index(MODEL)]
        blank = self.qkv(self.attention_norm(jnp.zeros(self.architecture.width)))
        constant = self.by_group(blank)[:, -1].repeat(self.architecture.group_size, axis=0)
        return jnp.where(own[:, None], constant * knockout.keep_bias, mixed)


class Decoder(nnx.Module):
    def __init__(self, architecture: Architecture, provide: Provider) -> None:
        def table(name: str, rows: int) -> nnx.Param:
            return nnx.Param(provide(Weight(name, (rows, architecture.width), P())))

        self.architecture = architecture
        self.embedding = table("embedding", architecture.vocab)
        self.positions = table("positions", architecture.context) if architecture.learned_positions else None
        self.blocks = nnx.List(Block(provide, layer, architecture) for layer in range(architecture.layers))
        self.final_norm = Norm(provide, "final_norm", architecture)
        self.unembedding = table("unembedding", architecture.vocab)

    def __call__(
        self,
        tokens: Int[Array, "batch position"],
        wanted: slice | np.ndarray = slice(None),
        start: int | Array = 0,
        cache: list[Cache] | None = None,
        knockout: Knockout | None = None,
    ) -> Trace:
        """`hidden` holds only the `wanted` positions, which spares the last block the others.

        With a cache, the tokens sit at `start` and after, and attention has a column for each place in the cache.
        """
        stream = self.embedding[...][tokens]
        if self.positions is not None:
            stream += self.positions[...][start + jnp.arange(tokens.shape[1])]
        seen = []
        for layer, block in enumerate(self.blocks):
            kept = wanted if layer == len(self.blocks) - 1 else slice(None)
            stream, *inner = block(stream, start, cache[layer] if cache else None, kept, knockout)
            seen.append(inner)
        return Trace(self.final_norm(stream), *map(list, zip(*seen, strict=True)))
