import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memojax.study.delta.delta import delta, guided_relu
from memojax.study.probe import grid
from memojax.study.probe.cnn import Cnn, Variant
from memojax.study.probe.kernels import direct, rows, spectral
from memojax.study.probe.triangle import as_images, pack
from memojax.study.probe.tuning import cnn_tuning
from tests import literal

ATTENTION = literal.random_attention(5, layers=2, heads=4)
CELLS = literal.pooled_cells(ATTENTION)
LABELS = np.array([0, 1, 2, 2, 0])


def ours(cnns, gradients):
    return delta(cnns, CELLS.__getitem__, np.arange(5), LABELS, gradients)


def test_guided_relu_passes_only_positive_gradients_at_positive_inputs():
    _, back = jax.vjp(guided_relu, jnp.array([-1.0, -1.0, 0.0, 2.0, 2.0]))
    assert back(jnp.array([3.0, -3.0, 3.0, 3.0, -3.0]))[0].tolist() == [0, 0, 0, 3, 0]


@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_delta_from_pooled_attention_equals_the_per_head_formulas(pooling):
    cnns = [Cnn(Variant(pooling, 10, 6), 2, 3, seed=1), Cnn(Variant(pooling, 16, 8), 2, 3, seed=1)]
    results = {}
    for gradients in ("guided", "plain"):
        results[gradients] = ours(cnns, gradients)
        literal.assert_delta(results[gradients], 1e-4, cnns, ATTENTION, LABELS, 3, guided=gradients == "guided")
    assert np.abs(results["guided"] - results["plain"]).max() > 0.1 * results["guided"].max()


@pytest.mark.parametrize("side", [6, 8])
def test_the_convolution_by_rows_equals_the_standard_one_and_keeps_ties(side):
    kernel = Cnn(Variant("max", 10, side), 2, 3, seed=0).conv1.kernel[...]
    maps = as_images(CELLS[:, 0])
    np.testing.assert_allclose(rows.convolve_by_rows(maps, kernel, True), direct.convolve(maps, kernel), atol=1e-6)
    stripes = rows.convolve_by_rows(as_images(pack(np.tile(np.tri(64) / 3, (5, 2, 1, 1)))), kernel, True)
    assert (stripes[1::2, 1::2] == stripes[:-1:2, :-1:2]).all()  # the equal patches of each 2 x 2 cell
    np.testing.assert_allclose(
        rows.convolve_by_rows(maps + 1, kernel, False), direct.convolve(maps + 1, kernel), atol=1e-5
    )
    flat = rows.convolve_by_rows(jnp.full((29, 29, 2, 5), 1 / 3), kernel, False)
    assert (flat == flat[0, 0]).all()


@settings(max_examples=6)
@given(st.integers(9, 70), st.integers(1, 8), st.integers(1, 3))
def test_bands_lose_no_cell_of_a_causal_map_of_any_length(length, side, batch):
    rng = np.random.default_rng(length)
    maps = np.tril(rng.random((2, batch, length, length), np.float32)).transpose(2, 3, 0, 1)
    kernel = rng.normal(size=(side, side, 2, 3)).astype(np.float32)
    convolved = jax.jit(rows.convolve_by_rows, static_argnums=2)(maps, kernel, True)
    np.testing.assert_allclose(convolved, direct.convolve(maps, kernel), atol=1e-4)


@settings(max_examples=8)
@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 3), st.integers(1, 3))
def test_the_transposed_convolution_spreads_each_gradient_over_its_patch(size, side, inputs, channels):
    rng = np.random.default_rng(size)
    gradient, kernel = rng.normal(size=(size, size, channels, 2)), rng.normal(size=(side, side, inputs, channels))
    expected = np.zeros((size + side - 1, size + side - 1, inputs, 2))
    for y, x in np.ndindex(side, side):
        expected[y : y + size, x : x + size] += kernel[y, x] @ gradient
    np.testing.assert_allclose(jax.jit(spectral.convolve_transposed)(gradient, kernel), expected, atol=1e-4)


def test_cnns_of_one_shape_keep_their_own_weights_and_pooling():
    cnns = [Cnn(Variant(pooling, 10, 6, copy), 2, 3, seed=1) for pooling, copy in (("mean", 1), ("max", 1), ("max", 2))]
    literal.assert_delta(ours(cnns, "guided"), 1e-4, cnns, ATTENTION, LABELS, 3)


def test_batches_side_by_side_count_each_window_once_in_its_class():
    cnns = [Cnn(Variant("max", 10, 6), 2, 3, seed=0)]
    windows = np.random.default_rng(0).permutation(35) % 5
    np.testing.assert_allclose(
        delta(cnns, CELLS.__getitem__, windows, LABELS[windows]), ours(cnns, "guided"), rtol=1e-5, atol=1e-9
    )


def test_a_network_without_gradient_gives_zero_and_not_nan():
    cnn = Cnn(Variant("max", 10, 6), 2, 3, seed=0)
    cnn.dense2.kernel.set_value(np.zeros((64, 3), np.float32))
    assert not ours([cnn], "guided").any()


def test_delta_peaks_where_each_class_has_its_planted_pattern():
    planted = [(layer, slice(40, 48), slice(key, key + 8)) for layer, key in ((3, 8), (0, 18), (2, 28))]
    labels, attention = np.arange(144) % 3, np.tril(np.random.default_rng(0).lognormal(size=(144, 4, 2, 64, 64)))
    for index, (layer, queries, keys) in enumerate(planted):
        attention[labels == index, layer, index % 2, queries, keys] *= 50
    cells, trained = literal.pooled_cells(attention / attention.sum(-1, keepdims=True)), []

    def read(rows, out):
        out[:] = cells[rows]

    task = grid.Task("planted", 3, np.arange(120), labels[:120], np.arange(120, 144))
    settings = grid.Settings(4, 10, 0, "both", cnn_tuning().kernels(), per_device=1, data_bytes=1 << 30)
    grid.train_grid([task], read, settings, None, lambda _, result: trained.append(result))
    maps = delta(trained[-1].state.cnns, cells.__getitem__, task.eval_rows, labels[120:])
    for own, (layer, queries, keys) in zip(maps, planted, strict=True):
        assert own.mean((1, 2)).argmax() == layer
        assert own[layer, queries, keys].max() == own.max()
