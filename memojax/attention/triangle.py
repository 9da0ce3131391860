"""A causal map as its lower triangle: 2,080 cells in place of 4,096."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.shapes import CELLS, WINDOW

QUERIES, KEYS = np.tril_indices(WINDOW)


def pack(maps: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "... cell"]:
    return maps.reshape(*maps.shape[:-2], -1).take(QUERIES * WINDOW + KEYS, axis=-1)


def unpack(cells: Float[np.ndarray, "... cell"]) -> Float[np.ndarray, "... query key"]:
    maps = np.zeros((*cells.shape[:-1], WINDOW, WINDOW), np.float32)
    maps[..., QUERIES, KEYS] = cells
    return maps


def as_images(cells: Float[Array, "batch layer cell"], size: int = WINDOW) -> Float[Array, "y x layer batch"]:
    """The maps in the CNNs' layout, with zeros to the right and below up to `size`."""
    source = np.full((size, size), CELLS)
    source[QUERIES, KEYS] = np.arange(CELLS)
    return jnp.pad(cells.T.astype(jnp.float32), ((0, 1), (0, 0), (0, 0)))[source]
