import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from memojax.shapes import POOLINGS
from memojax.study.probe import ensemble, metrics, steps
from memojax.study.probe.cnn import Cnn, Variant, parameter_count, variants
from memojax.study.probe.triangle import as_images, unpack
from memojax.study.probe.tuning import CPU
from tests import literal
from tests.conftest import KERNELS

CELLS = literal.pooled_cells(literal.random_attention(4, layers=2, heads=2))
LABELS = np.array([0, 1, 2, 1])
KEY = jax.random.key(3)
logits = jax.jit(ensemble.logits, static_argnums=3)
gradients = jax.jit(jax.grad(steps.loss), static_argnums=4)


def make(chosen):
    return [Cnn(variant, layers=2, classes=3, seed=0) for variant in chosen]


def assert_close(ours, theirs, tolerance):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance * np.abs(other).max())


@pytest.mark.parametrize(
    ("variant", "layers", "classes", "count"),
    [(Variant("max", 10, 8), 32, 3, 91_159), (Variant("mean", 16, 6), 36, 4, 177_764)],
)
def test_parameter_counts(variant, layers, classes, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(Cnn(variant, layers, classes, 0))) == count
    assert parameter_count(variant, layers, classes) == count


def test_weights_start_uniform_within_one_over_root_fan_in():
    kernel = Cnn(Variant("max", 16, 8), 36, 3, 0).conv1.kernel[...] * np.sqrt(8 * 8 * 36)
    assert 0.999 < np.abs(kernel).max() <= 1
    assert kernel.std() == pytest.approx(3**-0.5, rel=0.02)


@pytest.mark.parametrize("pooling", ["both", "mean"])
def test_there_are_eight_variants_with_weights_of_their_own(pooling):
    assert len({float(cnn.conv1.kernel[...].flat[0]) for cnn in make(variants(pooling))}) == 8


def element_masks(variant):
    """Dropout's bits as one mask an element, for each window."""
    *cells, dense = ensemble.dropout_masks(variant, KEY, len(CELLS), 64)

    def expand(keep):
        bits = np.asarray(keep).transpose(3, 2, 0, 1)[..., None] >> np.arange(4) & 1
        batch, channels, side = bits.shape[:3]
        return (
            bits.reshape(batch, channels, side, side, 2, 2).swapaxes(3, 4).reshape(batch, channels, 2 * side, 2 * side)
        )

    return list(zip(*map(expand, cells), np.asarray(dense).T & 1, strict=True))


@pytest.mark.parametrize("convolution", ["cpu spectral", "cpu direct", "cpu patches", "gpu spectral", "gpu direct"])
@pytest.mark.parametrize("dropout", [False, True])
def test_the_fused_logits_equal_the_literal_network(convolution, dropout, unoptimized):
    cnns = make(variants())
    for cnn, ours in zip(cnns, logits(cnns, CELLS, KEY if dropout else None, KERNELS[convolution]), strict=True):
        maps = unpack(CELLS[:, POOLINGS.index(cnn.variant.pooling)]).astype(float)
        masks = element_masks(cnn.variant) if dropout else [(None,) * 3] * len(maps)
        np.testing.assert_allclose(ours, list(map(literal.Network(cnn).forward, maps, masks)), atol=2e-6)


def test_dropout_keeps_half_and_differs_by_variant_and_layer():
    first, second = (element_masks(variant)[0] for variant in variants()[::4])
    assert first[0].mean() == pytest.approx(0.5, abs=0.01)
    assert (first[0] == second[0]).mean() == pytest.approx(0.5, abs=0.01)
    assert (first[0][:, :24, :24] == first[1]).mean() == pytest.approx(0.5, abs=0.03)


def test_the_hand_written_gradients_equal_those_of_the_plain_network():
    def plain(cnns):
        outputs = [
            literal.direct_logits(cnn, as_images(CELLS[:, POOLINGS.index(cnn.variant.pooling)])).T for cnn in cnns
        ]
        return sum(-jax.nn.log_softmax(output)[jnp.arange(4), LABELS].mean() for output in outputs)

    cnns = make(variants()[2:6])
    assert_close(gradients(cnns, CELLS, LABELS, None, CPU.kernels()), jax.jit(jax.grad(plain))(cnns), 1e-4)


@pytest.mark.parametrize("convolution", ["gpu direct", "cpu patches"])
def test_the_convolutions_give_the_same_gradients_under_dropout(convolution):
    cnns = make(variants()[2:6])
    assert_close(*(gradients(cnns, CELLS, LABELS, KEY, one) for one in (CPU.kernels(), KERNELS[convolution])), 1e-4)


def test_dropout_gradients_are_the_slope_of_the_loss():
    cnns, kernels = make(variants()[:1]), KERNELS["gpu direct"]
    slope = gradients(cnns, CELLS, LABELS, KEY, kernels)
    loss = jax.jit(functools.partial(steps.loss, cells=CELLS, labels=LABELS, key=KEY, kernels=kernels))
    up, down = (loss(jax.tree.map(lambda w, g, h=h: w + h * g, cnns, slope)) for h in (1e-3, -1e-3))
    assert float(up - down) / 2e-3 == pytest.approx(
        sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(slope)), rel=0.03
    )


def test_padding_in_the_last_batch_counts_for_nothing(unoptimized):
    cnns = make(variants()[2:6])
    padded = np.array([0, 1, steps.PADDING, steps.PADDING])
    doubled = gradients(cnns, CELLS[[0, 1, 0, 1]], LABELS[[0, 1, 0, 1]], None, CPU.kernels())
    assert_close(gradients(cnns, CELLS, padded, None, CPU.kernels()), doubled, 1e-4)


def test_a_variant_trained_with_the_others_equals_that_variant_alone(unoptimized):
    def train(chosen):
        cnns = make(chosen)
        state, step = steps.State(cnns, steps.OPTIMIZER.init(cnns)), jax.jit(steps.step, static_argnums=4)
        for index in range(3):
            state = step(state, CELLS, LABELS, jax.random.key(index), CPU.kernels())
        return state.cnns

    together = train(variants())
    for index in (1, 6):
        (alone,) = train(variants()[index : index + 1])
        # Three steps move a weight by 3e-3. Adam magnifies the rounding of the few gradients that are all but zero.
        difference = np.abs(ravel_pytree(alone)[0] - ravel_pytree(together[index])[0])
        assert difference.mean() < 1e-7
        assert (difference > 1e-5).mean() < 1e-3


def test_scores_sum_the_confusion_matrices_before_they_divide():
    predicted = np.array([[[0, 0, 0, 0], [0, 1, 1, 1]], [[0, 0, 1, 1], [0, 0, 1, 0]]])  # epoch, variant, window
    result = metrics.tally(np.log(np.where(np.eye(2)[predicted], 0.8, 0.2)), np.array([0, 0, 1, 1]))
    assert result.confusion.sum(0).tolist() == [[7, 1], [3, 5]]
    assert metrics.scores(result) == pytest.approx(
        {
            "min_f1": 10 / 14,
            "min_f1_last_epoch": 6 / 7,
            "min_f1_normalized": (10 / 14 - 0.5) / 0.5,
            "mean_f1": (14 / 18 + 10 / 14) / 2,
            "min_precision": 0.7,
            "mean_precision": (0.7 + 5 / 6) / 2,
            "min_recall": 5 / 8,
            "mean_recall": 0.75,
            "mean_loss": -(12 * np.log(0.8) + 4 * np.log(0.2)) / 16,
        }
    )


def test_a_class_that_is_never_predicted_scores_0():
    assert [values[1] for values in metrics.per_class(np.array([[4, 0], [4, 0]]))] == [0, 0, 0]
