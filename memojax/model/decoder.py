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


class Trace(NamedTuple):
    hidden: Float[Array, "*condition batch position width"]
    kept: list[Any]  # for each stack, what was kept of its layers, along a first axis
    caches: list[Any]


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
            stream, mixed = _pick(stream, wanted), _pick(mixed, wanted)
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


def _pick(array: Float[Array, "batch position ..."], wanted: Int[Array, "batch place"] | None) -> Array:
    """Keeps the `wanted` positions of each row, or all of them if that is None."""
    return array if wanted is None else jax.vmap(lambda row, places: row.take(places, 0, mode="clip"))(array, wanted)


class Decoder(nnx.Module):
    """If it is `stacked`, all layers are one stack and run as a loop. Otherwise each layer is a stack of its own."""

    def __init__(self, architecture: Architecture, make_array: Callable[[Weight], Any], stacked: bool) -> None:
        def provide(weight: Weight) -> nnx.Param:
            return nnx.Param(make_array(weight))

        def table(name: str, rows: int) -> nnx.Param:
            return provide(Weight(name, (rows, architecture.hidden_size), matrix=True))

        self.architecture = architecture
        depth = architecture.layers if stacked else 1
        self.embedding = table("embedding", architecture.vocab)
        self.positions = table("positions", architecture.context) if architecture.learned_positions else None
        self.blocks = nnx.List(
            Block(provide, range(first, first + depth), architecture) for first in range(0, architecture.layers, depth)
        )
        self.final_norm = Norm(provide, "final_norm", architecture)
        self.head = None if architecture.tied else table("unembedding", architecture.vocab)

    @property
    def unembedding(self) -> Float[Array, "vocab width"]:
        return (self.embedding if self.head is None else self.head)[...]

    def empty_caches(self, rows: int, slots: int) -> list[Cache]:
        """Returns a cache for each stack, for the heads that this device holds."""
        groups = self.architecture.num_kv_heads // jax.lax.axis_size(MODEL)
        shapes = [(len(stack.layers) * rows, groups, slots, self.architecture.head_size) for stack in self.blocks]
        return [(jnp.zeros(shape), jnp.zeros(shape)) for shape in shapes]

    def predict(
        self,
        tokens: Int[Array, "batch position"],
        reading: PassSettings,
        places: Int[Array, "batch place"],
        keep: Callable[[Inner], Any] = lambda _: None,
    ) -> Trace:
        """Runs the model for the hidden states from which decoding would choose the tokens at `places`.

        What follows a place never matters to it, even where rotary rates depend on the length of the text.
        """
        if self.architecture.dynamic_factor:
            reading = reading._replace(together=places.min(1))
        trace = self(tokens, reading, places - 1, keep)
        switch = self.architecture.rotary_switch
        if 0 < switch < tokens.shape[1]:  # The places up to the switch need the rates of a short text.
            alone = reading._replace(positions=None, trees=None)  # Such a model has one text in a row.
            early = self(tokens[:, :switch], alone, places - 1).hidden
            return trace._replace(hidden=jnp.where(places[..., None] <= switch, early, trace.hidden))
        return trace

    def __call__(
        self,
        tokens: Int[Array, "batch position"],
        reading: PassSettings,
        wanted: Int[Array, "batch place"] | None = None,
        keep: Callable[[Inner], Any] = lambda _: None,
        caches: list[Cache] | None = None,
    ) -> Trace:
        """Runs the model up to its final norm, for the `wanted` positions.

        `keep` chooses what the trace keeps of each layer. With caches, attention has a column for each slot.
        """
        if reading.positions is None:
            reading = reading._replace(positions=jnp.arange(tokens.shape[1])[None])
        stream = self.embedding[...][tokens].astype(jnp.float32) * self.architecture.embedding_scale
        if self.positions is not None:
            stream += self.positions[...].take(reading.positions, 0, mode="clip")
        if reading.knockout is not None and reading.knockout.heads.ndim == 3:
            trace = Trace(self._under_each_condition(stream, reading, reading.knockout, wanted), [], [])
        else:
            trace = self._through_blocks(stream, reading, wanted, keep, caches)
        return trace._replace(hidden=self.final_norm(trace.hidden) * self.architecture.logit_scale)

    def _under_each_condition(
        self, stream: Stream, reading: PassSettings, knockout: Knockout, wanted: Array | None
    ) -> Float[Array, "condition batch position width"]:
        """Runs the blocks once under each of a knock-out's conditions.

        Below its lowest head a condition changes nothing. So the conditions go from low to high and share one intact
        stream, which each takes up to its own first layer.
        """
        first_layers = knockout.heads.any(2).argmax(1)
        order = first_layers.argsort()

        def run_condition(carry: tuple[Stream, Array], index: Array) -> tuple[tuple[Stream, Array], Stream]:
            intact, reached = carry
            first = first_layers[index]
            own = reading._replace(knockout=knockout._replace(heads=knockout.heads[index]))
            intact = self._through_blocks(intact, own, runs=lambda layer: (reached <= layer) & (layer < first)).hidden
            final = self._through_blocks(intact, own, wanted, runs=lambda layer: layer >= first).hidden
            return (intact, first), final

        _, streams = jax.lax.scan(run_condition, (stream, jnp.zeros_like(first_layers[0])), order)
        return streams[order.argsort()]

    def _through_blocks(
        self,
        stream: Stream,
        reading: PassSettings,
        wanted: Array | None = None,
        keep: Callable[[Inner], Any] = lambda _: None,
        caches: list[Cache] | None = None,
        runs: Callable[[Array], Array] | None = None,
    ) -> Trace:
        """Passes the stream through all the stacks of blocks.

        `runs` may tell by a layer's number whether it runs. With it, nothing is kept and there is no cache.
        """
        structure = jax.tree.structure(self.blocks[0])

        @jax.jit  # Blocks differ only in their weights, so this traces one for all of them.
        def step(carry: tuple[Stream, Any], one: tuple[list, Layer], wanted: Array | None = None) -> tuple[Any, Any]:
            weights, layer = one
            run = functools.partial(jax.tree.unflatten(structure, weights), *carry, layer, reading, wanted)
            if runs is not None:
                stream = jax.lax.cond(runs(layer.number), lambda: run()[0], lambda: _pick(carry[0], wanted))
                return (stream, None), None
            stream, cache, inner = run()
            return (stream, cache), keep(inner)

        run_layer = jax.checkpoint(step, prevent_cse=False) if reading.recomputes else step
        all_kept, all_caches = [], []
        for index, stack in enumerate(self.blocks):
            carry = stream, caches[index] if caches else None
            layers = jax.tree.leaves(stack), stack.settings()
            picked = wanted if stack is self.blocks[-1] else None
            if len(stack.layers) > 1:
                (stream, cache), kept = jax.lax.scan(run_layer, carry, layers)
                stream = _pick(stream, picked)
            else:  # Outside a loop, the last block can skip the positions that nobody wants.
                (stream, cache), kept = run_layer(carry, jax.tree.map(lambda leaf: leaf[0], layers), picked)
                kept = jax.tree.map(lambda leaf: leaf[None], kept)
            all_kept.append(kept)
            all_caches.append(cache)
        return Trace(stream, all_kept, all_caches)
