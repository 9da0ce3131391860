"""All variants' forward passes as one computation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from memojax.shapes import POOLINGS
from memojax.study.probe.cnn import DENSE_WIDTH, Cnn, Variant
from memojax.study.probe.kernels.pool import Keep, Maps, draw_keep
from memojax.study.probe.triangle import as_images, window_length
from memojax.study.probe.tuning import Block, Kernels

Cells = Float[Array, "batch pooling layer cell"]


def dropout_masks(variant: Variant, key: Array | None, batch: int, length: int) -> tuple[Keep, Keep, Keep]:
    """Returns what dropout keeps after the two convolutions and after the dense layer, which reads only bit 0."""
    if key is None:
        return None, None, None
    first, second = variant.sides(length)
    features = variant.features
    bits = draw_keep(jax.random.fold_in(key, variant.stream), (first * first * features + DENSE_WIDTH, batch))
    cells = bits[DENSE_WIDTH:].reshape(first, first, features, batch)
    # A cell uses four bits of its byte; the second convolution takes the other four.
    return cells, cells[:second, :second] >> 4, bits[:DENSE_WIDTH]


def logits(cnns: list[Cnn], cells: Cells, key: Array | None, kernels: Kernels) -> Float[Array, "variant batch class"]:
    """Returns every CNN's logits, with dropout if there is a key."""
    block, length = kernels.block, window_length(cells.shape[-1])
    masks = {cnn.variant: dropout_masks(cnn.variant, key, len(cells), length) for cnn in cnns}
    first: dict[Variant, Maps] = {}
    for index, pooling in enumerate(POOLINGS):
        if sharing := [cnn for cnn in cnns if cnn.variant.pooling == pooling]:
            first |= _first_blocks(sharing, cells[:, index], [masks[cnn.variant][0] for cnn in sharing], block)

    def rest(cnn: Cnn) -> Array:
        _, keep_conv, keep_dense = masks[cnn.variant]
        hidden = block(first[cnn.variant], cnn.conv2.kernel[...], cnn.conv2.bias[...], keep_conv, False)
        hidden = jax.nn.relu(cnn.dense1(hidden.reshape(-1, len(cells)), kernels.product))
        if keep_dense is not None:
            hidden = jnp.where(keep_dense & 1 != 0, 2 * hidden, 0)
        return cnn.dense2(hidden, kernels.product).T

    return jnp.stack([rest(cnn) for cnn in cnns])


def _first_blocks(
    cnns: list[Cnn], cells: Float[Array, "batch layer cell"], keeps: list[Keep], block: Block
) -> dict[Variant, Maps]:
    """Computes the first blocks of CNNs that read the same maps as one wide block, padding small kernels with zeros."""
    sides = [cnn.variant.kernel for cnn in cnns]
    pooled = [cnn.variant.sides(window_length(cells.shape[-1]))[0] for cnn in cnns]

    def side_by_side(arrays: list[Array], size: int, axis: int) -> Array:
        padded = [jnp.pad(a, ((0, size - len(a)), (0, size - len(a)), (0, 0), (0, 0))) for a in arrays]
        return jnp.concatenate(padded, axis)

    masks = [keep for keep in keeps if keep is not None]
    wide = block(
        as_images(cells, max(sides) - min(sides)),
        side_by_side([cnn.conv1.kernel[...] for cnn in cnns], max(sides), axis=3),
        jnp.concatenate([cnn.conv1.bias[...] for cnn in cnns]),
        side_by_side(masks, max(pooled), axis=2) if masks else None,
        True,
    )
    parts = jax.lax.split(wide, [cnn.variant.features for cnn in cnns], axis=2)
    return {cnn.variant: part[:side, :side] for cnn, part, side in zip(cnns, parts, pooled, strict=True)}
