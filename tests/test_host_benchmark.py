import dataclasses

import numpy as np
import pytest

from benchmarks.gpu import host, rehearsal
from benchmarks.gpu_check.cards import A100
from benchmarks.workloads import models
from memojax.backends.jax.tolerance import MarginTolerance
from memojax.study.store import Store

SECONDS = {"extraction": 1e-4, "recheck": 0, "decoding": 2e-4, "training": 1e-3, "evaluation": 2e-3}


def test_the_host_does_all_its_work_and_waits_for_every_unit(tmp_path):
    architecture = dataclasses.replace(models.architecture(models.TOY), layers=1)
    sizes = host.Sizes(taxonomies=1, windows=280, train=160, eval=32, epochs=1)
    found = host.measure(architecture, A100, sizes, SECONDS, tmp_path / "run")
    # Both kinds of window fill up their last batch.
    assert found["extraction"][0] == pytest.approx(256 * 1e-4 + 256 * 2e-4)
    assert found["training"][0] == pytest.approx((3 + 4) * (10 * 1e-3 + 2 * 2e-3))
    assert all(took >= waited for waited, took, _ in found.values())
    assert len(Store(tmp_path / "run/attention", layers=1)) == 280
    assert len(list(tmp_path.glob("run/checkpoints/*/epoch-1"))) == 2


def test_the_assumed_close_calls_do_not_raise_the_tolerance():
    tokens, tolerance = np.arange(1000)[:, None], MarginTolerance(0.25)
    tolerance.observe(rehearsal.assumed_margins(tokens), rehearsal.assumed_margins(tokens))
    assert (rehearsal.assumed_margins(tokens).min(1) < tolerance.limit).mean() == pytest.approx(0.14, abs=0.011)
