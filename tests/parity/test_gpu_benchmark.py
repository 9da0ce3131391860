import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import memojax
from benchmarks.gpu import checks, pytorch, rehearsal, sizes
from benchmarks.workloads import models
from memojax.lm import Sampling
from memojax.study.probe import tuning
from memojax.study.store import Store


def test_the_small_benchmark_runs_offline_without_optional_libraries(tmp_path):
    for name in ("datasets", "rouge_score", "h5py"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('It is not installed.')")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", f"--json={tmp_path / 'out.json'}"]
    environment = os.environ | {"PYTHONPATH": paths, "HF_HOME": str(tmp_path / "empty")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["parts"]["check: training, direct"]["the gradients"] < 1e-3  # A CPU has no TF32.
    stages = found["summary"]["stages"]
    trainings = "training, direct", "training, patches", "training, spectral"
    for name in (*trainings, "toy, labelling", "toy, extraction", "toy, decoding", "audit, first pass"):
        assert stages[name]["against_best_pytorch"] > 0
        assert stages[name]["share_of_rate"] > 0
    assert found["summary"]["study"]["missing"] == []


def test_the_audits_peer_gives_our_scores_from_its_cached_system_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(pytorch, "_CHAT_ROWS", 4)
    model, chats = pytorch.random_model(models.TOY_CHAT, torch.float32), sizes.SMALL.chats
    model.save_pretrained(tmp_path)
    texts = chats.texts(model.config.vocab_size)
    positions = [np.arange(chats.prompt, len(text)) for text in texts]
    ours = memojax.load_model(tmp_path).score_tokens(texts, positions, Sampling())
    are_greedy, log_probabilities = pytorch.score_answers(model, texts, chats)
    assert (are_greedy == (ours.margins > 0)).all()
    np.testing.assert_allclose(log_probabilities, ours.log_probabilities, atol=1e-4)


def test_the_check_notices_a_wrong_kernel(monkeypatch):
    right = tuning.GPU.kernels("direct")
    flipped = right._replace(block=lambda maps, kernel, *rest: right.block(maps, kernel[::-1], *rest))
    monkeypatch.setitem(tuning.GPU.convolutions, "direct", flipped)
    with pytest.raises(AssertionError, match="memojax and PyTorch differ"):
        checks.training(sizes.SMALL, "direct")


def test_the_rehearsal_stores_every_window_and_trains_every_taxonomy(tmp_path):
    small = rehearsal.Sizes(taxonomies=1, windows=40, train=8, eval=4, epochs=1)
    assert list(rehearsal.rehearse(models.architecture(models.TOY), small, tmp_path)) == [
        "extraction",
        "training",
        "linear probe",
        "Delta",
    ]
    store = Store(tmp_path / "attention", layers=2)
    assert (store.greedy_suffixes == store.windows[:, 32:]).all(1).tolist() == [True] * 36 + [False] * 4
    assert len(list(tmp_path.glob("checkpoints/*/epoch-1"))) == 2
