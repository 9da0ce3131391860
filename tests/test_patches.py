import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memojax.study.probe.kernels import patches
from tests.conftest import KERNELS


def both_ways(name, maps, kernel, bias, keep, causal, gradient):
    def run(*arrays):
        pooled, back = jax.vjp(lambda *arrays: KERNELS[name].block(*arrays, keep, causal), *arrays)
        return pooled, *back(gradient)

    return jax.jit(run)(maps, kernel, bias)


def operands(length, side, causal, rng):
    """Small whole numbers are exact in every precision, so the pools' ties and their winners must agree too."""
    maps, half = rng.integers(4, size=(length, length, 3, 2)), (length - side + 1) // 2
    maps = maps * (np.tri(length) if causal else np.ones((1, 1)))[..., None, None]
    kernel, bias = rng.integers(-2, 3, (side, side, 3, 5)), rng.integers(-1, 3, 5)
    maps, kernel, bias, gradient = map(np.float32, (maps, kernel, bias, rng.integers(-3, 4, (half, half, 5, 2))))
    return maps, kernel, bias, jax.random.bits(jax.random.key(0), gradient.shape, np.uint8), causal, gradient


@settings(max_examples=6)
@given(st.integers(9, 40), st.sampled_from([6, 8]), st.booleans())
def test_a_block_of_any_size_equals_the_standard_one(length, side, causal):
    arguments = operands(length, side, causal, np.random.default_rng(length))
    (pooled, to_maps, *rest), (expected, expected_to_maps, *expected_rest) = (
        both_ways(name, *arguments) for name in ("gpu patches", "cpu direct")
    )
    np.testing.assert_array_equal(pooled, expected)
    cells = np.tril_indices(length) if causal else ...
    np.testing.assert_array_equal(to_maps[cells], expected_to_maps[cells])
    for ours, theirs in zip(rest, expected_rest, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e12])
def test_float16_keeps_the_digits_of_tf32_for_gradients_of_any_size(size):
    rng = np.random.default_rng(0)
    cells, weights = rng.random((64, 32)).astype(np.float16), np.float32(rng.normal(0, 0.02, (32, 16)))
    gradient = np.float32(size * rng.normal(size=(64, 16)) * np.logspace(0, -7, 16))
    product, back = jax.vjp(lambda weights: patches.in_float16(cells, weights), weights)
    cells = cells.astype(float)
    assert (np.abs(product - cells @ weights) <= 2**-11 * (cells @ np.abs(weights))).all()
    assert (np.abs(back(gradient)[0] - cells.T @ gradient) <= 2**-11 * (cells.T @ np.abs(gradient))).all()
