import jax
import numpy as np
import pytest
import torch

from benchmarks.peers import baselines
from memojax.study.delta.delta import contrast, delta
from memojax.study.probe import ensemble, steps
from memojax.study.probe.cnn import variants
from memojax.study.probe.triangle import as_images
from memojax.study.probe.tuning import cnn_tuning
from tests import literal
from tests.conftest import KERNELS

# A gradient jumps where a ReLU's input is within rounding of zero. With seed 0, one such input is 5e-9.
ATTENTION = literal.random_attention(6, layers=3, heads=4, seed=1)
CELLS = literal.pooled_cells(ATTENTION)
HEADS = baselines.tensor(ATTENTION).float()
LABELS = np.array([0, 1, 2, 3, 1, 0])
STATE = steps.initial_state("both", layers=3, classes=4, seed=0)


def parameters(cnn):
    return [parameter.detach().cpu().numpy() for parameter in baselines.network(cnn).parameters()]


@pytest.mark.parametrize("convolution", ["cpu spectral", "gpu direct"])
def test_logits_gradients_and_adamw_steps(convolution):
    logits = jax.jit(ensemble.logits, static_argnums=3)(STATE.cnns, CELLS, None, KERNELS[convolution])
    gradients = jax.jit(jax.grad(steps.loss), static_argnums=4)(STATE.cnns, CELLS, LABELS, None, KERNELS[convolution])
    state, step = STATE, jax.jit(steps.step, static_argnums=4)
    for _ in range(3):
        state = step(state, CELLS, LABELS, None, KERNELS[convolution])

    for index, cnn in enumerate(STATE.cnns):
        net, maps = baselines.network(cnn).eval(), baselines.pool_heads(HEADS, cnn.variant.pooling)
        np.testing.assert_allclose(logits[index], net(maps).detach().cpu(), atol=1e-6)
        optimizer = baselines.adamw(net)
        baselines.train_step(net, optimizer, maps, baselines.tensor(LABELS))
        for ours, theirs in zip(parameters(gradients[index]), net.parameters(), strict=True):
            np.testing.assert_allclose(ours, theirs.grad.cpu(), atol=1e-4 * float(theirs.grad.abs().max()))
        for _ in range(2):
            baselines.train_step(net, optimizer, maps, baselines.tensor(LABELS))
        # Three steps move a weight by 3e-3. Adam divides by a gradient's size, so where that is all rounding the
        # two may differ; weight decay alone moves the typical weight by 1e-5, and shows in the mean.
        for ours, theirs in zip(parameters(state.cnns[index]), net.parameters(), strict=True):
            difference = np.abs(ours - theirs.detach().cpu().numpy())
            assert difference.mean() < 5e-7
            assert np.quantile(difference, 0.99) < 1e-5


@pytest.mark.parametrize("index", [0, 7], ids=lambda index: variants()[index].name)
def test_guided_gradients_match_hooks_on_relu_modules(index, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its Fourier transforms would break the pools' ties.
    cnn = STATE.cnns[index]
    maps, ours = as_images(CELLS[:, index // 4]), {}
    weights = baselines.tensor(np.where(np.eye(4)[LABELS], 1, -1 / 3)).float()
    for kind in ("guided", "plain"):
        net = baselines.network(cnn).eval()
        pooled = baselines.pool_heads(HEADS, cnn.variant.pooling).requires_grad_()
        logits = (baselines.guide(net) if kind == "guided" else net)(pooled)
        each = [torch.autograd.grad(logit.sum(), pooled, retain_graph=True)[0] for logit in logits.T]
        expected = torch.einsum("bc,cblyx->yxlb", weights, torch.stack(each)).cpu()
        ours[kind] = jax.jit(contrast, static_argnums=(3, 4))(cnn, maps, LABELS, kind, cnn_tuning().exact)
        np.testing.assert_allclose(ours[kind], expected, atol=1e-5 * float(expected.abs().max()))
    assert np.abs(ours["guided"] - ours["plain"]).max() > 0.3 * np.abs(ours["plain"]).max()


def test_delta_matches_pytorch_head_by_head():
    nets = [(cnn.variant.pooling, baselines.guide(baselines.network(cnn).eval())) for cnn in STATE.cnns]
    sums = baselines.per_head_delta(nets, HEADS, baselines.tensor(LABELS)).cpu().numpy()
    expected = sums / np.bincount(LABELS)[:, None, None, None]
    np.testing.assert_allclose(
        delta(STATE.cnns, CELLS.__getitem__, np.arange(6), LABELS), expected, atol=1e-4 * expected.max()
    )
