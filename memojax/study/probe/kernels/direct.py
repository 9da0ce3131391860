"""The standard convolution, which is cuDNN's on a GPU. On a CPU its weight gradient is slow, so see `spectral`."""

from collections.abc import Callable

import jax

from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps, Pool


def convolve(maps: Maps, kernel: Kernel, precision: str = "highest") -> Maps:
    layout = ("HWCN", "HWIO", "HWCN")
    return jax.lax.conv_general_dilated(maps, kernel, (1, 1), "VALID", dimension_numbers=layout, precision=precision)


def block(
    maps: Maps, kernel: Kernel, bias: Bias, keep: Keep, causal: bool, convolve: Callable[..., Maps], pool: Pool
) -> Maps:
    """Convolves and pools, as a `tuning.ConvBlock`. It leaves out a last row and column that the pool would drop."""
    used = len(maps) - (len(maps) - len(kernel) + 1) % 2
    return pool(convolve(maps[:used, :used], kernel), bias, keep)
