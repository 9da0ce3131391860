"""A causal map as its lower triangle: 2,080 cells in place of 4,096."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from memojax.shapes import WINDOW

QUERIES, KEYS = np.tril_indices(WINDOW)


def pack(maps: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "... cell"]:
    return maps.reshape(*maps.shape[:-2], -1).take(QUERIES * WINDOW + KEYS, axis=-1)


def unpack(cells: Float[np.ndarray, "... cell"]) -> Float[np.ndarray, "... query key"]:
    maps = np.zeros((*cells.shape[:-1], WINDOW, WINDOW), np.float32)
    maps[..., QUERIES, KEYS] = cells
    return maps


def window_length(cells: int) -> int:
    """Returns the number of tokens in a window whose triangle has this many cells."""
    return math.isqrt(2 * cells)


def as_images(cells: Float[Array, "batch layer cell"], margin: int = 0) -> Float[Array, "y x layer batch"]:
    """Returns the maps in the CNNs' layout, with `margin` more rows and columns of zeros below and to the right."""
    count = cells.shape[-1]
    length = window_length(count)
    source = np.full((length + margin, length + margin), count)
    source[np.tril_indices(length)] = np.arange(count)
    return jnp.pad(cells.T.astype(jnp.float32), ((0, 1), (0, 0), (0, 0)))[source]
