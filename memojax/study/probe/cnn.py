"""The paper's CNN and its eight variants."""

import math
import zlib
from typing import NamedTuple

import numpy as np
from flax import nnx

from memojax.errors import UserError
from memojax.shapes import PAPER, POOLINGS
from memojax.study.probe.kernels.dense import Activations, DenseMatmul

DENSE_WIDTH = 64
# Two convolutions of side 8, each with its pool, leave one cell of a window of this many tokens.
LEAST_LENGTH = 25


class Variant(NamedTuple):
    """The hyperparameters of one of the eight CNNs."""

    pooling: str  # how it pools a layer's heads
    features: int  # the channels of its convolutions
    kernel: int  # the side of their kernels
    copy: int = 1  # It tells apart CNNs that differ only in their seeds.

    @property
    def name(self) -> str:
        return f"{self.pooling}-f{self.features}-k{self.kernel}" + (f"-{self.copy}" if self.copy > 1 else "")

    def sides(self, length: int) -> tuple[int, int]:
        """Returns the side of the feature maps after the first and the second pool, for windows of `length` tokens."""
        first = (length - self.kernel + 1) // 2
        return first, (first - self.kernel + 1) // 2

    @property
    def seed(self) -> int:
        """A number that seeds this variant's weights and dropout, whichever other variants are trained."""
        return zlib.crc32(self.name.encode())


def variants(pooling: str = "both") -> tuple[Variant, ...]:
    """Returns the eight variants. With one pooling, each of the four shapes comes twice, with different seeds."""
    halves = [(name, 1) for name in POOLINGS] if pooling == "both" else [(pooling, 1), (pooling, 2)]
    return tuple(
        Variant(name, features, kernel, copy) for name, copy in halves for features in (10, 16) for kernel in (6, 8)
    )


class Affine(nnx.Module):
    """A kernel (outputs last) and a bias, drawn as PyTorch draws them: uniform in +-1/sqrt(fan-in)."""

    def __init__(self, shape: tuple[int, ...], rng: np.random.Generator) -> None:
        bound = 1 / math.sqrt(math.prod(shape[:-1]))
        self.kernel = nnx.Param(rng.uniform(-bound, bound, shape).astype(np.float32))
        self.bias = nnx.Param(rng.uniform(-bound, bound, shape[-1]).astype(np.float32))

    def __call__(self, inputs: Activations, product: DenseMatmul) -> Activations:
        return product(self.kernel[...], inputs) + self.bias[...][:, None]


class Cnn(nnx.Module):
    """One variant. The batch is the last axis throughout, so that 16 windows fill a vector register."""

    def __init__(self, variant: Variant, layers: int, classes: int, seed: int, length: int = PAPER.length) -> None:
        rng = np.random.default_rng([seed, variant.seed])
        self.variant = variant
        shapes = _kernel_shapes(variant, layers, classes, length)
        self.conv1, self.conv2, self.dense1, self.dense2 = (Affine(shape, rng) for shape in shapes)


def parameter_count(variant: Variant, layers: int, classes: int, length: int = PAPER.length) -> int:
    return sum(math.prod(shape) + shape[-1] for shape in _kernel_shapes(variant, layers, classes, length))


def _kernel_shapes(variant: Variant, layers: int, classes: int, length: int) -> list[tuple[int, ...]]:
    """Returns the shapes of the two convolutions' kernels and of the two dense layers'."""
    if length < LEAST_LENGTH:
        raise UserError(f"the CNNs need windows of at least {LEAST_LENGTH} tokens, and these have {length}")
    features = variant.features
    kernel = variant.kernel
    return [
        (kernel, kernel, layers, features),
        (kernel, kernel, features, features),
        (variant.sides(length)[1] ** 2 * features, DENSE_WIDTH),
        (DENSE_WIDTH, classes),
    ]
