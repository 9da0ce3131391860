"""The decoder, in Flax NNX. It runs inside `shard_map`, where a device may hold only some heads and hidden units.

Only the operands of the blocks' dense products may be narrower than float32. Pythia's attention scores reach 100,000
and its logits 1,500, so the residual stream, norms, attention and unembedding would lose the argmax in 16 bits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from memojax.devices import MODEL
from memojax.model.architecture import Architecture
from memojax.model.attention import Inner
from memojax.model.block import Block, Cache, Knockout, Layer, PassSettings, Stream, at_places
from memojax.model.layers import Norm, Weight


class Trace(NamedTuple):
    hidden: Float[Array, "*condition batch position width"]
    kept: list[Any]  # for each stack, what was kept of its layers, along a first axis
    caches: list[Any]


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
                stream = jax.lax.cond(runs(layer.number), lambda: run()[0], lambda: at_places(carry[0], wanted))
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
                stream = at_places(stream, picked)
            else:  # Outside a loop, the last block can skip the positions that nobody wants.
                (stream, cache), kept = run_layer(carry, jax.tree.map(lambda leaf: leaf[0], layers), picked)
                kept = jax.tree.map(lambda leaf: leaf[None], kept)
            all_kept.append(kept)
            all_caches.append(cache)
        return Trace(stream, all_kept, all_caches)
