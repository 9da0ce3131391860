"""All variants' forward passes as one computation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.shapes import POOLINGS
from memojax.study.probe.cnn import DENSE_WIDTH, Cnn, Variant
from memojax.study.probe.kernels.pool import Keep, Maps
from memojax.study.probe.triangle import as_images, window_length
from memojax.study.probe.tuning import Kernels

AttentionBatch = Float[Array, "batch pooling layer cell"]


def dropout_masks(variant: Variant, key: Array | None, batch: int, length: int) -> tuple[Keep, Keep, Keep]:
    """Returns what dropout keeps after the two convolutions and after the dense layer, which reads only bit 0."""
    if key is None:
        return None, None, None
    first, second = variant.sides(length)
    count = (first * first * variant.features + DENSE_WIDTH) * batch
    # Each random word gives four bytes. The batch is even and so are the features, so none is left over.
    words = jax.random.bits(jax.random.fold_in(key, variant.seed), (count // 4,))
    masks = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel().reshape(-1, batch)
    cells = masks[DENSE_WIDTH:].reshape(first, first, -1, batch)
    # A cell uses four bits of its byte; the second convolution takes the other four.
    return cells, cells[:second, :second] >> 4, masks[:DENSE_WIDTH]


def logits(
    cnns: list[Cnn], cells: AttentionBatch, key: Array | None, kernels: Kernels
) -> Float[Array, "variant batch class"]:
    """Returns every CNN's logits, with dropout if there is a key."""
    batch = len(cells)
    masks = {cnn.variant: dropout_masks(cnn.variant, key, batch, window_length(cells.shape[-1])) for cnn in cnns}
    first_blocks: dict[Variant, Maps] = {}
    for index, pooling in enumerate(POOLINGS):
        sharing = [cnn for cnn in cnns if cnn.variant.pooling == pooling]
        if sharing:
            first_blocks |= _first_blocks(sharing, cells[:, index], [masks[cnn.variant][0] for cnn in sharing], kernels)

    outputs = []
    for cnn in cnns:
        _, keep_second, keep_dense = masks[cnn.variant]
        hidden = kernels.block(
            first_blocks[cnn.variant], cnn.conv2.kernel[...], cnn.conv2.bias[...], keep_second, False
        )
        hidden = jax.nn.relu(cnn.dense1(hidden.reshape(-1, batch), kernels.product))
        if keep_dense is not None:
            hidden = jnp.where(keep_dense & 1 != 0, 2 * hidden, 0)
        outputs.append(cnn.dense2(hidden, kernels.product).T)
    return jnp.stack(outputs)


def _side_by_side(squares: list, axis: int) -> Array:
    """Pads the first two axes of the arrays with zeros to those of the largest, and joins them along `axis`."""
    side = max(map(len, squares))
    padded = [jnp.pad(one, ((0, side - len(one)), (0, side - len(one)), (0, 0), (0, 0))) for one in squares]
    return jnp.concatenate(padded, axis)


def _first_blocks(
    cnns: list[Cnn], cells: Float[Array, "batch layer cell"], keeps: list[Keep], kernels: Kernels
) -> dict[Variant, Maps]:
    """Computes the first blocks of CNNs that read the same maps as one wide block, padding small kernels with zeros."""
    sides = [cnn.variant.kernel for cnn in cnns]
    wide = kernels.block(
        as_images(cells, max(sides) - min(sides)),
        _side_by_side([cnn.conv1.kernel[...] for cnn in cnns], axis=3),
        jnp.concatenate([cnn.conv1.bias[...] for cnn in cnns]),
        None if keeps[0] is None else _side_by_side(keeps, axis=2),
        True,
    )
    parts = jax.lax.split(wide, [cnn.variant.features for cnn in cnns], axis=2)
    by_variant = {}
    for cnn, part in zip(cnns, parts, strict=True):
        side, _ = cnn.variant.sides(window_length(cells.shape[-1]))
        by_variant[cnn.variant] = part[:side, :side]
    return by_variant
