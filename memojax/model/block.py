"""One block of the decoder: attention and an MLP, with their norms, their cache and their knock-outs."""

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
from memojax.kernels.fence import Fence
from memojax.kernels.matmul import Matmul
from memojax.model import rotary
from memojax.model.architecture import Architecture
from memojax.model.attention import Inner, attend
from memojax.model.layers import Dense, HeadNorm, Norm, Provider, Weight
from memojax.model.rotary import Rotary
from memojax.model.tree_attention import Trees, attend_in_blocks

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}

Stream = Float[Array, "batch position width"]
# The keys and values of one stack of layers. With an axis of its own for the layer, a CPU would copy them at each step.
Cache = tuple[Float[Array, "layer*batch group slot size"], Float[Array, "layer*batch group slot size"]]


class Knockout(NamedTuple):
    """Heads whose output is replaced. These are values and not shapes, so one program serves every choice."""

    heads: Bool[Any, "*condition layer head"]  # With several conditions, each is tried in turn on the same tokens.
    # False: the output is zero. True: it is the part of the head's values that the biases give, whatever the tokens.
    keep_bias: Bool[Any, ""]
    mlp: Int[Any, ""] = np.array(-1, np.int32)  # The MLP of the layer with this number gives zero too.


class PassSettings(NamedTuple):
    """How one pass reads its tokens. It is the same for every layer."""

    matmul: Matmul
    fence: Fence
    # Of the tokens in their texts, and so in a cache. By default a row is one text from its start.
    positions: Int[Any, "#batch position"] = None
    trees: Trees | None = None  # Rows with these hold prefix trees, and take no cache.
    attend_in_trees: Callable[..., Array] = attend_in_blocks
    knockout: Knockout | None = None
    together: Int[Any, "#batch"] | None = None  # If it is given, later tokens are read as if they came one by one.
    recomputes: bool = False  # A gradient keeps only each layer's input, and computes the rest again.


class Layer(NamedTuple):
    """The settings that may differ by layer. They are values, so that one loop can run all the layers of a stack."""

    number: Int[Any, ""]
    place: Int[Any, ""]  # in its stack
    sliding_window: Int[Any, ""]  # how many tokens a query sees, itself included
    rotary: Rotary


class Block(nnx.Module):
    """A stack of decoder blocks: each weight has a first axis over `layers`. A call takes one block cut out of it."""

    def __init__(self, provide_stacked: Provider, layers: range, architecture: Architecture) -> None:
        def provide(weight: Weight) -> Any:
            shape = (len(layers), *weight.shape)
            return provide_stacked(weight._replace(shape=shape, spec=P(None, *weight.spec), layers=layers))

        def norm(name: str, present: bool) -> Norm | None:
            return Norm(provide, name, architecture) if present else None

        self.architecture = architecture
        self.layers = layers
        self.attention_norm = norm("attention_norm", architecture.norm_before)
        # The outputs go group by group: its queries, its key and its value.
        fused = (architecture.heads + 2 * architecture.num_kv_heads) * architecture.head_size
        self.qkv = Dense(
            provide, "qkv", (fused, architecture.hidden_size), reduces=False, bias=architecture.attention_bias
        )
        self.query_norm = (
            HeadNorm(provide, "query_norm", architecture.heads, architecture) if architecture.query_key_norm else None
        )
        self.key_norm = (
            HeadNorm(provide, "key_norm", architecture.num_kv_heads, architecture)
            if architecture.query_key_norm
            else None
        )
        self.out = Dense(
            provide,
            "out",
            (architecture.hidden_size, architecture.heads * architecture.head_size),
            reduces=True,
            bias=architecture.out_bias,
        )
        self.out_norm = norm("out_norm", architecture.norm_after)
        self.mlp_norm = norm("mlp_norm", architecture.norm_before)
        widening = functools.partial(
            Dense,
            provide,
            shape=(architecture.intermediate_size, architecture.hidden_size),
            reduces=False,
            bias=architecture.mlp_bias,
        )
        self.gate = widening("gate") if architecture.gated else None
        self.up = widening("up")
        self.down = Dense(
            provide,
            "down",
            (architecture.hidden_size, architecture.intermediate_size),
            reduces=True,
            bias=architecture.mlp_bias,
        )
        self.down_norm = norm("down_norm", architecture.norm_after)

    def settings(self) -> Layer:
        """Returns the settings of the stack's layers, along a first axis."""
        architecture = self.architecture
        numbers = np.array(self.layers)
        sliding_window = np.array(architecture.sliding_window or (architecture.context,) * architecture.layers)[numbers]
        return Layer(numbers, numbers - numbers[0], sliding_window, rotary.by_layer(architecture, numbers))

    def __call__(
        self, stream: Stream, cache: Cache | None, layer: Layer, reading: PassSettings, wanted: Array | None = None
    ) -> tuple[Stream, Cache | None, Inner]:
        """Adds attention and the MLP to the stream. If only some positions are `wanted`, the MLP skips the others."""
        with jax.named_scope("attention"):
            mixed, cache, inner = self._attend(_normed(self.attention_norm, stream), cache, layer, reading)
            stream, mixed = at_places(stream, wanted), at_places(mixed, wanted)
            if reading.knockout is not None:
                mixed = self._knock_out(mixed, layer, reading.knockout, reading.matmul)
            attended = stream + _normed(self.out_norm, self.out(mixed.reshape(*stream.shape[:2], -1), reading.matmul))
        with jax.named_scope("mlp"):
            normed = _normed(self.mlp_norm, stream if self.architecture.parallel_residual else attended)
            activate = _ACTIVATIONS[self.architecture.activation]
            hidden = self.up(normed, reading.matmul)
            hidden = activate(hidden) if self.gate is None else activate(self.gate(normed, reading.matmul)) * hidden
            written = _normed(self.down_norm, self.down(hidden, reading.matmul))
            if reading.knockout is not None:
                written = jnp.where(reading.knockout.mlp == layer.number, 0, written)
            return attended + written, cache, inner

    def by_group(self, fused: Float[Any, "... fused"]) -> Float[Any, "... group part size"]:
        """Splits the outputs of `qkv` by group. The parts of a group are its queries, then its key, then its value."""
        return fused.reshape(*fused.shape[:-1], -1, self.architecture.group_size + 2, self.architecture.head_size)

    def _attend(
        self, stream: Stream, cache: Cache | None, layer: Layer, reading: PassSettings
    ) -> tuple[Float[Array, "batch position head size"], Cache | None, Inner]:
        """Returns what each head reads, and the cache with the keys and values of these tokens written into it."""
        parts = self.by_group(self.qkv(stream, reading.matmul)).transpose(0, 2, 3, 1, 4)
        positions = reading.positions
        together = positions[:, -1] + 1 if reading.together is None else reading.together
        queries, keys = _normed(self.query_norm, parts[:, :, :-2]), _normed(self.key_norm, parts[:, :, -2:-1])
        if self.architecture.rotary_size:
            # Without the fence, a CPU would compute the same sines again for each row and head.
            waves = reading.fence(lambda: rotary.waves(positions, together, layer.rotary, self.architecture), stream)
            queries, keys = rotary.rotate(queries, waves), rotary.rotate(keys, waves)
        if self.architecture.query_growth:
            factor, step = self.architecture.query_growth
            queries *= 1 + factor * jnp.log1p(positions // step)[:, None, None, :, None]
        keys, values = keys[:, :, 0], parts[:, :, -1]
        if reading.trees:
            mixed = reading.attend_in_trees(
                queries, keys, values, positions, reading.trees, layer.sliding_window, self.architecture
            )
            return mixed, None, Inner(None, None, keys, values)
        if cache is not None:  # Each row brings one token.
            first = layer.place * len(stream)
            cache = _stored(cache[0], keys, first, positions), _stored(cache[1], values, first, positions)
            keys, values = (jax.lax.dynamic_slice_in_dim(part, first, len(stream)) for part in cache)
        mixed, inner = attend(queries, keys, values, positions, layer.sliding_window, self.architecture)
        return mixed, cache, inner

    def _knock_out(
        self, mixed: Float[Array, "batch position head size"], layer: Layer, knockout: Knockout, matmul: Matmul
    ) -> Array:
        """Replaces what the knocked-out heads among this device's have read, by zero or by their values' bias."""
        own = knockout.heads[layer.number].reshape(-1, mixed.shape[2])[jax.lax.axis_index(MODEL)]
        blank = self.qkv(_normed(self.attention_norm, jnp.zeros(self.architecture.hidden_size)), matmul)
        constant = self.by_group(blank)[:, -1].repeat(self.architecture.group_size, axis=0)
        return jnp.where(own[:, None], constant * knockout.keep_bias, mixed)


def _stored(cache: Array, new: Float[Array, "batch group 1 size"], first: Array, positions: Array) -> Array:
    """Writes one token's keys or values into each row of a cache from the `first` on."""
    if len(positions) == 1:
        return jax.lax.dynamic_update_slice(cache, new, (first, 0, positions[0, 0], 0))
    return cache.at[first + jnp.arange(len(new)), :, positions[:, 0]].set(new[:, :, 0])


def _normed(norm: Norm | HeadNorm | None, array: Array) -> Array:
    return array if norm is None else norm(array)


def at_places(array: Float[Array, "batch position ..."], wanted: Int[Array, "batch place"] | None) -> Array:
    """Keeps the `wanted` positions of each row, or all of them if that is None."""
    return array if wanted is None else jax.vmap(lambda row, places: row.take(places, 0, mode="clip"))(array, wanted)
