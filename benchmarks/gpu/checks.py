"""Compares what memojax computes on the card with what PyTorch computes there in float32."""

import functools
import tempfile
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.gpu import ours, pytorch
from benchmarks.gpu.sizes import CLASSES, Sizes
from benchmarks.gpu.timing import Figures
from benchmarks.peers import baselines
from benchmarks.workloads import sources
from memojax.backends.jax.loading import load_model
from memojax.backends.jax.tuning import GPU
from memojax.shapes import PAPER, POOLINGS
from memojax.study.delta.delta import batch_delta
from memojax.study.probe import ensemble, steps
from memojax.study.probe.cnn import Cnn
from memojax.study.probe.triangle import pack, unpack
from memojax.study.probe.tuning import GPU as CNN_GPU

_HEADS, _WINDOWS = 3, 64


def _distance(found: Any, expected: Any) -> float:
    """Returns the length of the difference, as a share of the length of what was expected."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _within(errors: dict[str, tuple[float, float]]) -> Figures:
    """Takes each error with its limit."""
    for name, (error, limit) in errors.items():
        if not error <= limit:
            raise AssertionError(f"memojax and PyTorch differ by {error:.2g} in {name}, and the limit is {limit}.")
    return {name: error for name, (error, _) in errors.items()}


def _start(sizes: Sizes) -> tuple[list[Cnn], np.ndarray, np.ndarray, np.ndarray]:
    """Returns CNNs of both kernel sides, and a batch: each head's attention, the pooled cells and the labels."""
    ours.start()
    pytorch.start(sizes, tf32=False)
    heads = sources.random_attention(steps.BATCH, sizes.layers, _HEADS)
    cells = pack(np.stack([heads.max(2), heads.mean(2)], axis=1))
    return sizes.cnns()[::3], heads, cells, np.arange(steps.BATCH) % CLASSES


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([array.detach().cpu().numpy().ravel() for array in arrays])


def training(sizes: Sizes, convolution: str) -> Figures:
    """Two taxonomies read the same windows in opposite orders of pooling, so that a mix-up of the two would show."""
    (cnns, _, cells, labels), kernels = _start(sizes), CNN_GPU.kernels(convolution)
    both = np.stack([cells, cells[:, ::-1]])
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), cnns)

    def one(cnns: list[Cnn], cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        return steps.loss(cnns, cells, jax.numpy.asarray(labels), None, kernels), ensemble.logits(
            cnns, cells, None, kernels
        )

    def total(cnns: list[Cnn], cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        each = jax.vmap(one) if kernels.batched else lambda *all_: jax.lax.map(lambda pair: one(*pair), all_)
        losses, logits = each(cnns, cells)
        return losses.sum(), logits

    gradients, logits = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(stacked, both))
    maps, errors = unpack(both), []
    for taxonomy, index in np.ndindex(len(both), len(cnns)):
        net = baselines.network(cnns[index]).eval()
        expected = net(baselines.tensor(maps[taxonomy, :, POOLINGS.index(cnns[index].variant.pooling)]))
        torch.nn.functional.cross_entropy(expected, baselines.tensor(labels)).backward()
        found = baselines.network(jax.tree.map(functools.partial(np.take, indices=taxonomy, axis=0), gradients[index]))
        pairs = zip(found.parameters(), net.parameters(), strict=True)
        worst = max(_distance(_flat([mine]), _flat([theirs.grad])) for mine, theirs in pairs)
        errors.append((_distance(logits[taxonomy, index].ravel(), _flat([expected])), worst))
    # TF32 keeps three decimal digits. That changes a few of the pools' winners, and with them the gradients' paths.
    in_logits, in_gradients = np.max(errors, axis=0).tolist()
    return _within({"the logits": (in_logits, 0.01), "the gradients": (in_gradients, 0.2)})


def delta(sizes: Sizes) -> Figures:
    cnns, heads, cells, labels = _start(sizes)
    nets = [(cnn.variant.pooling, baselines.guide(baselines.network(cnn).eval())) for cnn in cnns]
    with torch.backends.cudnn.flags(enabled=False):  # Its Fourier transforms would break the pools' ties.
        expected = baselines.per_head_delta(nets, baselines.tensor(heads), baselines.tensor(labels)).cpu()
    found = jax.jit(batch_delta, static_argnums=(3, 4))(cnns, cells, labels, "guided", CNN_GPU.exact)
    return _within({"Delta": (_distance(found, expected), 0.01)})


def language_model(sizes: Sizes) -> Figures:
    """Both sides read one checkpoint, which has two layers of the first model's shape."""
    ours.start()
    pytorch.start(sizes, tf32=False)
    model = pytorch.random_model(next(iter(sizes.models.values())) | {"num_hidden_layers": 2}, torch.float16)
    count = min(_WINDOWS, sizes.rows)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        lm = load_model(folder, GPU.precision, batch_size=count, bos_ids=())
    windows = np.random.default_rng(0).integers(1, lm.architecture.vocab, size=(count, PAPER.length))
    suffixes = baselines.generate(model.float(), windows, count)
    verdicts = np.arange(count) % 2 == 0
    windows[verdicts, PAPER.prefix :] = suffixes[verdicts]
    _, cells = pytorch.attend(model, np.hstack([windows[:, : PAPER.prefix], suffixes]))
    found = lm.continued(windows, verdicts)
    same = (found.suffixes == suffixes).all(1)
    # Random weights give many near ties, of which float32's own rounding may flip one.
    return _within(
        {
            "the share of greedy suffixes": (float((~same).mean()), 0.05),
            "the share of labels": (float((lm.memorized(windows) != verdicts).mean()), 0.05),
            "the attention": (_distance(found.attention[same], cells[same]), 0.01),
        }
    )
