"""The standard convolution: cuDNN's on a GPU. On a CPU its weight gradient is slow: see `spectral`."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from memojax.probe.pool import Keep, Maps, activate_and_pool

Kernel = Float[Array, "side side input channel"]
Convolution = Callable[[Maps, Kernel], Maps]


def convolve(maps: Maps, kernel: Kernel) -> Maps:
    layout = ("HWCN", "HWIO", "HWCN")
    return jax.lax.conv_general_dilated(maps, kernel, (1, 1), "VALID", dimension_numbers=layout, precision="highest")


def block(
    maps: Maps,
    kernel: Kernel,
    bias: Float[Array, " channel"],
    keep: Keep,
    causal: bool,
    convolve: Convolution = convolve,
) -> Maps:
    """See `ensemble.Block`."""
    used = len(maps) - (len(maps) - len(kernel) + 1) % 2
    return activate_and_pool(convolve(maps[:used, :used], kernel), bias, keep)
