"""Puts a checkpoint's weights on the devices, and an adapter beside them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices
from memojax.errors import UserError
from memojax.lanes import read_ahead
from memojax.model.adapter import Update
from memojax.model.architecture import Architecture
from memojax.model.decoder import Decoder
from memojax.model.layers import Dense, Weight, dense_layers
from memojax.model.merging import Merged
from memojax.model.naming import Tensors

Arrays = dict[Weight, jax.Array]

_READERS = 4  # This many tensors are read while the one before them goes to the device.


def describe(architecture: Architecture, stacked: bool = True) -> list[Weight]:
    """Lists the weights of a decoder, in the order in which it asks for them, without making any."""
    weights: list[Weight] = []
    Decoder(architecture, weights.append, stacked)
    return weights


def _by_layer(weights: list[Weight]) -> list[tuple[Weight, int | None]]:
    """Lists each weight once for each of its layers, or with None if it is no block's."""
    return [(weight, layer) for weight in weights for layer in weight.layers or [None]]


def stored_type(tensors: Tensors) -> str:
    """Checks that the checkpoint has the tensors that it should, and returns a type that holds all its matrices."""
    is_matrix = {
        name: weight.matrix
        for weight, layer in _by_layer(describe(tensors.architecture))
        for name in tensors.sources(weight.name, layer)
    }
    tensors.require_exactly(set(is_matrix))
    types = {tensors.type_of(name) for name in is_matrix if is_matrix[name]}
    return types.pop() if types in ({"float16"}, {"bfloat16"}) else "float32"


def load(tensors: Tensors | Merged, weights: list[Weight], matrix_type: str, mesh: Mesh) -> Arrays:
    """Puts weights on the devices. The host holds a few tensors at a time, and each device gets only its shard."""

    def make(weight: Weight) -> jax.Array:
        if weight.layers is None:
            return devices.put(next(arrays), mesh, weight.spec)
        is_transposed = weight.matrix and tensors.layout.inputs_first
        if not weight.matrix or (len(weight.layers) == 1 and not is_transposed):
            layers = list(itertools.islice(arrays, len(weight.layers)))
            return devices.put(np.stack(layers) if len(layers) > 1 else layers[0][None], mesh, weight.spec)
        sharding = NamedSharding(mesh, weight.spec)
        stack = jnp.zeros(weight.shape, matrix_type, device=sharding)
        spec = (*weight.spec, None)[1:3]
        for place in range(len(weight.layers)):
            matrix = devices.put(next(arrays), mesh, P(*(spec[::-1] if is_transposed else spec)))
            # Waiting keeps matrices from piling up on the device. The readers go on meanwhile.
            stack = _stack_writer(sharding, is_transposed)(stack, matrix, place).block_until_ready()
        return stack

    def read(one: tuple[Weight, int | None]) -> np.ndarray:
        return read_weight(tensors, *one).astype(matrix_type if one[0].matrix else "float32", "C", copy=False)

    arrays = read_ahead(read, _by_layer(weights), _READERS)
    return {weight: make(weight) for weight in weights}


def adapted(base: Arrays, tensors: Merged, mesh: Mesh, merge: bool) -> Decoder:
    """Builds an adapter's decoder, which shares with its base all the arrays that the adapter does not replace.

    With `merge`, the low-rank updates are added to float32 copies of their matrices.
    """
    architecture = tensors.architecture
    stacked = any(len(weight.layers or ()) > 1 for weight in base)

    def is_replaced(weight: Weight) -> bool:
        names = [name for _, layer in _by_layer([weight]) for name in tensors.sources(weight.name, layer)]
        return weight not in base or any(map(tensors.changes, names))

    arrays = base | load(tensors, list(filter(is_replaced, describe(architecture, stacked))), "float32", mesh)
    decoder = Decoder(architecture, arrays.__getitem__, stacked)
    for module in dense_layers(decoder.blocks[0]):
        down, up, gain = read_updates(tensors, module, tensors.update)
        has_gain = (gain != 1).any()
        for stack in decoder.blocks if down.size else ():
            dense = dense_layers(stack)[module]
            own = list(stack.layers)
            dense.attach(down[own], up[own], mesh, gain[own] if has_gain else None)
            if merge:
                dense.kernel = nnx.Param(jax.jit(Dense.merged, out_shardings=dense.kernel[...].sharding)(dense))
                dense.lora = None
    return decoder


def read_updates(tensors: Merged, module: str, update: Callable[[str], Update], xp: Any = np) -> Update:
    """Returns a dense module's updates along an axis of layers. Zeros fill them up to the largest rank.

    `update` gives that of each of the checkpoint's matrices, in arrays of the library `xp`.
    """
    layers = range(tensors.architecture.layers)
    by_layer = [list(map(update, tensors.sources(f"{module}.kernel", layer))) for layer in layers]
    rank = max(sum(len(part.down) for part in parts) for parts in by_layer)

    def joined(parts: list[Update]) -> Update:
        downs, ups, gains = zip(*parts, strict=True)
        ends = np.cumsum(list(map(len, downs)))
        blocks = [xp.pad(up, ((0, 0), (end - up.shape[1], rank - end))) for up, end in zip(ups, ends, strict=True)]
        up, gain = (_own_outputs(tensors, module, xp.concatenate(arrays)) for arrays in (blocks, gains))
        return Update(xp.pad(xp.concatenate(downs), ((0, rank - ends[-1]), (0, 0))), up, gain)

    return Update(*map(xp.stack, zip(*map(joined, by_layer), strict=True)))


@functools.cache
def _stack_writer(sharding: NamedSharding, is_transposed: bool) -> Callable[..., jax.Array]:
    """Returns a program that writes one layer's matrix into its stack. A device transposes far faster than the host."""

    def write(stack: jax.Array, matrix: jax.Array, index: int) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, matrix.T if is_transposed else matrix, index, 0)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)


def read_weight(tensors: Tensors | Merged, weight: Weight, layer: int | None, xp: Any = np) -> Any:
    """Makes one layer of a weight out of the checkpoint's tensors, which are arrays of the library `xp`.

    A matrix stays the way round that it is stored.
    """
    layout = tensors.layout
    names = tensors.sources(weight.name, layer)
    misfit = UserError(f"{tensors.name}: the shape of {' or '.join(names)} does not fit its config")
    shape = weight.shape if layer is None else weight.shape[1:]
    is_transposed = layer is not None and layout.inputs_first
    parts = list(map(tensors.read, names))
    array = parts[0]
    module = weight.name.partition(".")[0]
    output_axis = -1 if is_transposed else 0
    if module == "qkv" and not layout.grouped:
        sizes = qkv_sizes(tensors.architecture)
        try:
            array = xp.concatenate(parts, output_axis)
        except ValueError as error:
            raise misfit from error
        if [part.shape[output_axis] for part in parts] not in (sizes.tolist(), [sizes.sum()]):
            raise misfit
    array = _own_outputs(tensors, module, array, output_axis)
    if layout.gain_offset and weight.name.endswith(".scale"):
        array = array.astype(np.float32) + layout.gain_offset
    if array.shape != (shape[::-1] if is_transposed else shape):
        raise misfit
    return array


def _own_outputs(tensors: Tensors | Merged, module: str, array: np.ndarray, axis: int = 0) -> np.ndarray:
    """Takes one of our modules' outputs, in our order, from those of the checkpoint's modules that make it up."""
    if module == "qkv" and not tensors.layout.grouped:
        return array.take(qkv_order(tensors.architecture), axis)
    if module in ("gate", "up") and tensors.layout.fused_mlp:
        half = len(array) // 2
        return array[half:] if module == "up" else array[:half]
    return array


def qkv_sizes(architecture: Architecture) -> np.ndarray:
    """Returns how many outputs a layer has for its queries, its keys and its values."""
    return np.array([architecture.heads, architecture.num_kv_heads, architecture.num_kv_heads]) * architecture.head_size


def qkv_order(architecture: Architecture) -> np.ndarray:
    """Lists a checkpoint's outputs in the decoder's order: group by group, its queries, its key and its value."""
    sizes = qkv_sizes(architecture)
    parts = np.split(np.arange(sizes.sum()), sizes.cumsum()[:2])
    return np.hstack([part.reshape(architecture.num_kv_heads, -1) for part in parts]).ravel()
