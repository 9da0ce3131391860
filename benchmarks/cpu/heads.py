"""The whole `heads` command on GPT-2 small, and fits for as many heads as Pythia-12B has.

python -m benchmarks.cpu.heads
"""

import tempfile

import numpy as np
import torch

import memojax
from benchmarks import harness
from benchmarks.process import memojax_usage
from memojax.heads import cmr
from memojax.heads.survey import curves_of

MODEL, HEADS = "openai-community/gpt2", 1440


def _distances(curves: np.ndarray) -> np.ndarray:
    """One matrix product compares all curves with the whole table."""
    both = cmr.shipped_table().mean[..., 3:14].reshape(-1, 11).astype(np.float64), curves
    shapes, targets = (
        torch.tensor((one - one.min(1, keepdims=True)) / np.ptp(one, axis=1, keepdims=True)) for one in both
    )
    best = torch.cat(
        [torch.addmm(shapes.square().sum(1), part, shapes.T, alpha=-2).min(1).indices for part in targets.split(64)]
    )
    return ((shapes[best] - targets).square().mean(1) / targets.var(1, correction=0)).numpy()


def measure() -> harness.Result:
    memojax.fetch(memojax.Config(model=MODEL))
    with tempfile.TemporaryDirectory() as out:
        usage = memojax_usage("heads", model=MODEL, out=out)
        curves = np.resize(curves_of(memojax.open_run(out).heads()), (HEADS, 11))
    curves += np.random.default_rng(0).normal(0, 0.01, curves.shape)
    gaussians = harness.seconds(lambda: cmr.gaussian_distance(curves))
    return harness.compare(
        f"CMR fits for {HEADS:,} heads",
        lambda: cmr.fit(curves).distance,
        lambda: _distances(curves),
        lambda ours, theirs: harness.require_close(ours, theirs, 1e-9),
        note=f"their Gaussians take {gaussians:.2f} s; `heads` on GPT-2 small, {usage.seconds:.0f} s with its report",
    )


if __name__ == "__main__":
    harness.main(measure)
