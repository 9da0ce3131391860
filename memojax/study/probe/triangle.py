"""A causal map as its lower triangle, row by row, which takes half the room."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def pack(maps: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "... cell"]:
    """Returns the lower triangles of square maps."""
    return maps[..., *np.tril_indices(maps.shape[-1])]


def unpack(cells: Float[np.ndarray, "... cell"]) -> Float[np.ndarray, "... query key"]:
    """Returns the square maps that have these lower triangles, and zeros above them."""
    length = window_length(cells.shape[-1])
    maps = np.zeros((*cells.shape[:-1], length, length), np.float32)
    maps[..., *np.tril_indices(length)] = cells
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
