"""Decoders on their devices: with a checkpoint's weights, with random ones, or with only the weights' shapes."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices
from memojax.errors import UserError
from memojax.kernels.tuning import tuning_for
from memojax.model.architecture import Architecture
from memojax.model.decoder import Decoder
from memojax.model.layers import Weight
from memojax.model.merging import Merged
from memojax.model.naming import Tensors

_READERS = 4  # This many tensors are read while the one before them goes to the device.


def describe(architecture: Architecture, stacked: bool = True) -> list[Weight]:
    weights: list[Weight] = []
    Decoder(architecture, weights.append, stacked)
    return weights


def _build(architecture: Architecture, matrix_type: str, mesh: Mesh, make: Callable[[Weight, Any], Any]) -> Decoder:
    def provide(weight: Weight) -> Any:
        dtype = jnp.dtype(matrix_type if weight.matrix else "float32")
        return make(weight, jax.ShapeDtypeStruct(weight.shape, dtype, sharding=NamedSharding(mesh, weight.spec)))

    return Decoder(architecture, provide, tuning_for(mesh).stacked)


def abstract_decoder(architecture: Architecture, matrix_type: str, mesh: Mesh) -> Decoder:
    return _build(architecture, matrix_type, mesh, lambda _, shape: shape)


def random_decoder(architecture: Architecture, matrix_type: str, mesh: Mesh, seed: int = 0) -> Decoder:
    """The weights are drawn on the devices, at a scale at which activations stay near 1."""
    counter = itertools.count()

    def make(weight: Weight, shape: jax.ShapeDtypeStruct) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), next(counter))
        spread, centre = shape.shape[-1] ** -0.5 if weight.matrix else 0.1, float(weight.name.endswith(".scale"))
        return _drawing(shape, weight.layers is not None)(key, spread, centre)

    return _build(architecture, matrix_type, mesh, make)


@functools.cache
def _drawing(shape: jax.ShapeDtypeStruct, by_layer: bool) -> Callable[..., jax.Array]:
    def draw(key: jax.Array, spread: float, centre: float) -> jax.Array:
        def one(key: jax.Array) -> jax.Array:
            return (centre + spread * jax.random.normal(key, shape.shape[by_layer:])).astype(shape.dtype)

        # The random bits of a whole stack would take more memory than the model.
        return jax.lax.map(one, jax.random.split(key, shape.shape[0])) if by_layer else one(key)

    return jax.jit(draw, out_shardings=shape.sharding)


def _parts(weights: Iterable[Weight]) -> list[tuple[Weight, int | None]]:
    """Lists each weight once for each of its layers, in the order in which a decoder asks for them."""
    return [(weight, layer) for weight in weights for layer in weight.layers or [None]]


def stored_type(tensors: Tensors) -> str:
    """Checks that the checkpoint has the tensors that it should, and returns a type that holds all its matrices."""
    parts = _parts(describe(tensors.architecture))
    sources = [(weight, name) for weight, layer in parts for name in tensors.sources(weight.name, layer)]
    tensors.require_exactly({name for _, name in sources})
    types = {tensors.type_of(name) for weight, name in sources if weight.matrix}
    return types.pop() if types in ({"float16"}, {"bfloat16"}) else "float32"


def load_decoder(tensors: Tensors | Merged, matrix_type: str, mesh: Mesh) -> Decoder:
    """The host holds a few tensors at a time, and each device gets only its shard of them."""

    def read(weight: Weight, layer: int | None) -> np.ndarray:
        return _read(tensors, weight, layer).astype(matrix_type if weight.matrix else "float32", "C", copy=False)

    def make(weight: Weight, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if weight.layers is None:
            return devices.put(next(arrays), mesh, weight.spec)
        turned = weight.matrix and tensors.layout.inputs_first
        if not weight.matrix or (len(weight.layers) == 1 and not turned):
            layers = list(itertools.islice(arrays, len(weight.layers)))
            return devices.put(np.stack(layers) if len(layers) > 1 else layers[0][None], mesh, weight.spec)
        stack, spec = jnp.zeros(shape.shape, shape.dtype, device=shape.sharding), (*weight.spec, None)[1:3]
        for place in range(len(weight.layers)):
            matrix = devices.put(next(arrays), mesh, P(*(spec[::-1] if turned else spec)))
            # Waiting keeps matrices from piling up on the device. The readers go on meanwhile.
            stack = _placing(shape.sharding, turned)(stack, matrix, place).block_until_ready()
        return stack

    with ThreadPoolExecutor(_READERS) as pool:
        arrays = _ahead(pool, read, _parts(describe(tensors.architecture, tuning_for(mesh).stacked)))
        return _build(tensors.architecture, matrix_type, mesh, make)


@functools.cache
def _placing(sharding: NamedSharding, turned: bool) -> Callable[..., jax.Array]:
    """Returns a program that writes one layer's matrix into its stack. A device transposes far faster than the host."""

    def place(stack: jax.Array, matrix: jax.Array, index: int) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, matrix.T if turned else matrix, index, 0)

    return jax.jit(place, donate_argnums=0, out_shardings=sharding)


def _ahead(pool: ThreadPoolExecutor, function: Callable[..., np.ndarray], calls: Iterable[tuple]) -> Iterator[Any]:
    """Yields the results in order. Unlike `pool.map`, it works only a few calls ahead."""
    waiting: collections.deque = collections.deque()
    for arguments in calls:
        waiting.append(pool.submit(function, *arguments))
        if len(waiting) > _READERS:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _read(tensors: Tensors | Merged, weight: Weight, layer: int | None) -> np.ndarray:
    """Returns one layer of a weight. A matrix stays the way round that the checkpoint has it."""
    names, shape = tensors.sources(weight.name, layer), weight.shape[layer is not None :]
    turned = layer is not None and tensors.layout.inputs_first
    misfit = UserError(f"{tensors.name}: the shape of {' or '.join(names)} does not fit its config")
    parts = [tensors.read(name) for name in names]
    if weight.name.startswith("qkv.") and not tensors.layout.grouped:
        a, axis = tensors.architecture, len(shape) - 1 if turned else 0
        sizes = _qkv_sizes(a)
        try:
            whole = np.concatenate(parts, axis)
        except ValueError as error:
            raise misfit from error
        if [part.shape[axis] for part in parts] not in (sizes.tolist(), [sizes.sum()]):
            raise misfit
        parts = [whole.take(_qkv_order(a), axis)]
    if tensors.layout.fused_mlp and weight.name in ("gate.kernel", "up.kernel"):
        parts = [np.array_split(parts[0], 2)[weight.name == "up.kernel"]]
    if tensors.layout.gain_offset and weight.name.endswith(".scale"):
        parts = [parts[0].astype(np.float32) + tensors.layout.gain_offset]
    if parts[0].shape != (shape[::-1] if turned else shape):
        raise misfit
    return parts[0]


def _qkv_sizes(a: Architecture) -> np.ndarray:
    return np.array([a.heads, a.groups, a.groups]) * a.head_size


def _qkv_order(a: Architecture) -> np.ndarray:
    """Lists a checkpoint's outputs in the decoder's order: group by group, its queries, its key and its value."""
    sizes = _qkv_sizes(a)
    parts = np.split(np.arange(sizes.sum()), sizes.cumsum()[:2])
    return np.hstack([part.reshape(a.groups, -1) for part in parts]).ravel()


def fetch_back(decoder: Decoder, tensors: Tensors) -> None:
    """Undoes `load_decoder`, so that `tensors` holds all the matrices that the decoder was loaded from."""
    a, layout = tensors.architecture, tensors.layout

    def hold(name: str, matrix: np.ndarray) -> None:
        stored = tensors.type_of(name)
        tensors.held[name] = matrix.astype(stored if stored in ("float16", "bfloat16") else "float32")

    for ours, table in {
        "embedding": decoder.embedding,
        "positions": decoder.positions,
        "unembedding": decoder.head,
    }.items():
        if table is not None:
            hold(tensors.sources(ours, None)[0], devices.gather(table[...]))
    for stack in decoder.blocks:
        dense = {ours: getattr(stack, ours) for ours in ("qkv", "out", "gate", "up", "down") if getattr(stack, ours)}
        for place, layer in enumerate(stack.layers):
            matrices = {ours: devices.gather(one.kernel[place]) for ours, one in dense.items()}
            if not layout.grouped:
                matrices["qkv"] = matrices["qkv"][np.argsort(_qkv_order(a))]
            if layout.fused_mlp:
                matrices["up"] = np.vstack([matrices.pop("gate"), matrices["up"]])
            for ours, matrix in matrices.items():
                names = tensors.sources(f"{ours}.kernel", layer)
                for name, part in zip(names, np.split(matrix, _qkv_sizes(a).cumsum()[: len(names) - 1]), strict=True):
                    hold(name, part.T if layout.inputs_first else part)
