"""A CPU's two first convolutions, which it chooses between by the number of layers, against the standard one."""

import jax
import numpy as np
import pytest

from memojax.study.probe.kernels import spectral
from memojax.study.probe.tuning import CPU


@pytest.mark.parametrize(
    ("length", "side", "layers", "dropout"),
    [(66, 8, 3, True), (47, 6, 1, False), (39, 7, 2, True), (102, 8, 2, True), (66, 8, spectral.FEW_INPUTS + 1, True)],
)
def test_outputs_and_gradients_equal_the_standard_convolution(length, side, layers, dropout):
    rng, pooled = np.random.default_rng(length), (length - side + 1) // 2
    maps = np.tril(rng.random((layers, 2, length, length), np.float32)).transpose(2, 3, 0, 1)
    kernel, bias = rng.normal(size=(side, side, layers, 3)).astype(np.float32), np.float32([0.5, -0.5, 1])
    keep = rng.integers(0, 16, (pooled, pooled, 3, 2), np.uint8) if dropout else None
    weights = rng.normal(size=(pooled, pooled, 3, 2)).astype(np.float32)

    def both_ways(block):
        outputs, back = jax.vjp(lambda kernel, bias: block(maps, kernel, bias, keep, True), kernel, bias)
        return outputs, *back(weights)

    ours, plain = (jax.jit(both_ways, static_argnums=0)(CPU.kernels(name).block) for name in ("spectral", "direct"))
    for one, other in zip(ours, plain, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())
