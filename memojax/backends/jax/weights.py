"""Puts a checkpoint's weights on the devices, and fetches them back."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices
from memojax.backends.jax.tuning import tuning_for
from memojax.errors import UserError
from memojax.lanes import read_ahead
from memojax.model.architecture import Architecture
from memojax.model.decoder import Decoder
from memojax.model.layers import Dense, Weight
from memojax.model.merging import Merged
from memojax.model.naming import Tensors

_READERS = 4  # This many tensors are read while the one before them goes to the device.


def describe(architecture: Architecture, stacked: bool = True) -> list[Weight]:
    """Lists the weights of a decoder, in the order in which it asks for them, without making any."""
    weights: list[Weight] = []
    Decoder(architecture, weights.append, stacked)
    return weights


def build_decoder(
    architecture: Architecture, matrix_type: str, mesh: Mesh, make: Callable[[Weight, Any], Any]
) -> Decoder:
    """Builds a decoder whose arrays come from `make`, which gets each weight with its shape, type and sharding."""

    def provide(weight: Weight) -> Any:
        dtype = jnp.dtype(matrix_type if weight.matrix else "float32")
        return make(weight, jax.ShapeDtypeStruct(weight.shape, dtype, sharding=NamedSharding(mesh, weight.spec)))

    return Decoder(architecture, provide, tuning_for(mesh).stacked)


def _weights_by_layer(architecture: Architecture, stacked: bool = True) -> list[tuple[Weight, int | None]]:
    """Lists each weight once for each of its layers, or with None if it is no block's."""
    return [(weight, layer) for weight in describe(architecture, stacked) for layer in weight.layers or [None]]


def stored_type(tensors: Tensors) -> str:
    """Checks that the checkpoint has the tensors that it should, and returns a type that holds all its matrices."""
    is_matrix = {
        name: weight.matrix
        for weight, layer in _weights_by_layer(tensors.architecture)
        for name in tensors.sources(weight.name, layer)
    }
    tensors.require_exactly(set(is_matrix))
    types = {tensors.type_of(name) for name in is_matrix if is_matrix[name]}
    return types.pop() if types in ({"float16"}, {"bfloat16"}) else "float32"


def load_decoder(tensors: Tensors | Merged, matrix_type: str, mesh: Mesh) -> Decoder:
    """Puts a checkpoint on the devices. The host holds a few tensors at a time, and each device gets only its shard."""

    def make(weight: Weight, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if weight.layers is None:
            return devices.put(next(arrays), mesh, weight.spec)
        is_transposed = weight.matrix and tensors.layout.inputs_first
        if not weight.matrix or (len(weight.layers) == 1 and not is_transposed):
            layers = list(itertools.islice(arrays, len(weight.layers)))
            return devices.put(np.stack(layers) if len(layers) > 1 else layers[0][None], mesh, weight.spec)
        stack = jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)
        spec = (*weight.spec, None)[1:3]
        for place in range(len(weight.layers)):
            matrix = devices.put(next(arrays), mesh, P(*(spec[::-1] if is_transposed else spec)))
            # Waiting keeps matrices from piling up on the device. The readers go on meanwhile.
            stack = _stack_writer(shape.sharding, is_transposed)(stack, matrix, place).block_until_ready()
        return stack

    wanted = _weights_by_layer(tensors.architecture, tuning_for(mesh).stacked)
    arrays = read_ahead(lambda one: _read_weight(tensors, *one, matrix_type), wanted, _READERS)
    return build_decoder(tensors.architecture, matrix_type, mesh, make)


@functools.cache
def _stack_writer(sharding: NamedSharding, is_transposed: bool) -> Callable[..., jax.Array]:
    """Returns a program that writes one layer's matrix into its stack. A device transposes far faster than the host."""

    def write(stack: jax.Array, matrix: jax.Array, index: int) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, matrix.T if is_transposed else matrix, index, 0)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


def _read_weight(tensors: Tensors | Merged, weight: Weight, layer: int | None, matrix_type: str) -> np.ndarray:
    """Makes one layer of a weight out of the checkpoint's tensors. A matrix stays the way round that it is stored."""
    layout = tensors.layout
    names = tensors.sources(weight.name, layer)
    misfit = UserError(f"{tensors.name}: the shape of {' or '.join(names)} does not fit its config")
    shape = weight.shape if layer is None else weight.shape[1:]
    is_transposed = layer is not None and layout.inputs_first
    parts = list(map(tensors.read, names))
    array = parts[0]
    if weight.name.startswith("qkv.") and not layout.grouped:
        output_axis = -1 if is_transposed else 0
        sizes = _qkv_sizes(tensors.architecture)
        try:
            array = np.concatenate(parts, output_axis)
        except ValueError as error:
            raise misfit from error
        if [part.shape[output_axis] for part in parts] not in (sizes.tolist(), [sizes.sum()]):
            raise misfit
        array = array.take(_qkv_order(tensors.architecture), output_axis)
    if layout.fused_mlp and weight.name in ("gate.kernel", "up.kernel"):
        gate, up = np.array_split(array, 2)
        array = up if weight.name == "up.kernel" else gate
    if layout.gain_offset and weight.name.endswith(".scale"):
        array = array.astype(np.float32) + layout.gain_offset
    if array.shape != (shape[::-1] if is_transposed else shape):
        raise misfit
    return array.astype(matrix_type if weight.matrix else "float32", "C", copy=False)


def _qkv_sizes(architecture: Architecture) -> np.ndarray:
    """Returns how many outputs a layer has for its queries, its keys and its values."""
    return np.array([architecture.heads, architecture.num_kv_heads, architecture.num_kv_heads]) * architecture.head_size


def _qkv_order(architecture: Architecture) -> np.ndarray:
    """Lists a checkpoint's outputs in the decoder's order: group by group, its queries, its key and its value."""
    sizes = _qkv_sizes(architecture)
    parts = np.split(np.arange(sizes.sum()), sizes.cumsum()[:2])
    return np.hstack([part.reshape(architecture.num_kv_heads, -1) for part in parts]).ravel()


def fetch_back(decoder: Decoder, tensors: Tensors) -> None:
    """Undoes `load_decoder`, so that `tensors` holds all the matrices that the decoder was loaded from."""
    architecture = tensors.architecture
    layout = tensors.layout

    def hold(name: str, matrix: np.ndarray) -> None:
        tensors.held[name] = matrix.astype(tensors.type_of(name))

    tables = {"embedding": decoder.embedding, "positions": decoder.positions, "unembedding": decoder.head}
    for ours, table in tables.items():
        if table is not None:
            hold(tensors.sources(ours, None)[0], devices.gather(table[...]))
    for stack in decoder.blocks:
        dense = {ours: module for ours, module in vars(stack).items() if isinstance(module, Dense)}
        for place, layer in enumerate(stack.layers):
            matrices = {ours: devices.gather(module.kernel[place]) for ours, module in dense.items()}
            if not layout.grouped:
                matrices["qkv"] = matrices["qkv"][_qkv_order(architecture).argsort()]
            if layout.fused_mlp:
                matrices["up"] = np.vstack([matrices.pop("gate"), matrices["up"]])
            for ours, matrix in matrices.items():
                names = tensors.sources(f"{ours}.kernel", layer)
                parts = np.split(matrix, _qkv_sizes(architecture).cumsum()[: len(names) - 1])
                for name, part in zip(names, parts, strict=True):
                    hold(name, part.T if layout.inputs_first else part)
