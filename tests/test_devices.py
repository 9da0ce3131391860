"""Several devices, several processes and kills, each in processes of its own."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import memojax
from memojax import Config, devices
from memojax.study.probe import steps
from memojax.study.probe.checkpoints import load_checkpoint
from tests import tiny
from tests.conftest import SMALL, assert_same_delta, finish, flags, launch

ROOT = Path(__file__).parent.parent
# Three do not divide among two devices, or among four.
TAXONOMIES = ["Non-Memo, Guess, Others", "Non-Memo, Recite[5], Others", "Non-Memo, Recollect[4], Others"]


@pytest.fixture(scope="module")
def options(model, table):
    return {"model": model, "samples": table, "taxonomies": TAXONOMIES, **SMALL}


@pytest.fixture(scope="module")
def one_device(options, tmp_path_factory):
    return memojax.run(Config(out=tmp_path_factory.mktemp("one"), **options), "localize")


def weights(study):
    like = steps.initial_state("both", 2, 3, 0)
    paths = sorted(study.path.glob("tiny/checkpoints/*/epoch-2"))
    return np.concatenate(
        [leaf.ravel() for path in paths for leaf in jax.tree.leaves(load_checkpoint(path, like).state.cnns)]
    )


def assert_same_study(folder, expected):
    study = memojax.open_run(folder)
    assert study.selection() == expected.selection()
    ids = study.selection()["sequence_id"]
    np.testing.assert_allclose(study.attention(None, ids), expected.attention(None, ids), rtol=1e-3, atol=1e-7)
    np.testing.assert_allclose(weights(study), weights(expected), atol=1e-5)
    ours, theirs = ({row["taxonomy"]: row["min_f1"] for row in one.ranking.to_pylist()} for one in (study, expected))
    assert ours == pytest.approx(theirs, abs=0.02)
    assert_same_delta(study.delta(), expected.delta())


def kill_when(process, condition):
    deadline = time.monotonic() + 300
    try:
        while not condition():
            assert process.poll() is None, process.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.002)
    finally:
        process.kill()
    process.communicate()


def test_four_devices_agree_with_one_and_their_checkpoints_restore_on_one_and_two(
    options, one_device, tmp_path, no_figures
):
    command = ["-m", "memojax", "train", *flags(**options)]
    stop_after_an_epoch = ["-m", "tests.stop_early", *command[2:], f"--out={tmp_path / 'four'}"]
    finish(launch(stop_after_an_epoch, device_count=4))
    assert [path.name for path in tmp_path.glob("four/tiny/checkpoints/*/*")] == ["epoch-1"] * 3
    for name in ("one", "two"):
        shutil.copytree(tmp_path / "four", tmp_path / name)
    finish(*(launch([*command, f"--out={tmp_path / name}"], count) for name, count in (("four", 4), ("two", 2))))
    for name in ("one", "two", "four"):
        memojax.run(Config(out=tmp_path / name), "localize")
        assert_same_study(tmp_path / name, one_device)


def test_two_processes_agree_with_one(options, one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        "launch/study.py",
        *flags(out=tmp_path, coordinator=coordinator, processes=2, data_megabytes=1, **options),
    ]
    finish(*(launch([*command, f"--process_index={index}"]) for index in (0, 1)))
    assert json.loads((tmp_path / "run.json").read_text())["devices"]["processes"] == 2
    assert_same_study(tmp_path, one_device)


def test_sigterm_stops_several_processes(options, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        "launch/study.py",
        *flags(out=tmp_path, coordinator=coordinator, processes=2, **options | {"epochs": 20}),
    ]
    processes = [launch([*command, f"--process_index={index}"]) for index in (0, 1)]
    try:
        next(line for line in processes[0].stdout if "Extracting" in line)
        for process in reversed(processes):
            process.terminate()
            time.sleep(0.5)  # The first process now waits for the second, which has stopped.
        assert all("Finished work is kept" in process.communicate(timeout=60)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [130, 130]


def test_a_model_split_over_devices_gives_the_same_attention(options, one_device, tmp_path):
    finish(launch(["-m", "memojax", "extract", *flags(out=tmp_path, model_shards=2, **options)], device_count=4))
    study, ids = memojax.open_run(tmp_path), one_device.selection()["sequence_id"]
    assert study.selection() == one_device.selection()
    assert (study.greedy_suffixes(None, ids) == one_device.greedy_suffixes(None, ids)).all()
    np.testing.assert_allclose(study.attention(None, ids), one_device.attention(None, ids), rtol=1e-3, atol=1e-7)


def test_a_model_split_over_devices_loses_the_same_heads(model, lm, tmp_path):
    program = (
        "import memojax, numpy as np; from tests import tiny;"
        f"lm = memojax.load_model({str(model)!r}, model_shards=2);"
        f"np.save({str(tmp_path / 'a')!r}, lm.losses(tiny.random_windows(3), None, np.eye(4)[1:3] > 0, True)[0])"
    )
    finish(launch(["-c", program], device_count=4))
    expected = lm.losses(tiny.random_windows(3), None, np.eye(4)[1:3] > 0, True)[0]
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected, atol=1e-5)


def test_killed_in_extraction_and_in_training_it_ends_as_if_left_alone(options, one_device, tmp_path, no_figures):
    command = ["-m", "memojax", "run", *flags(out=tmp_path, **options)]
    kill_when(launch(command), (tmp_path / "tiny/attention/part-000000").exists)
    assert not (tmp_path / "tiny/selection.parquet").exists()
    first_part = (tmp_path / "tiny/attention/part-000000").stat().st_mtime_ns
    kill_when(launch(command), lambda: any(tmp_path.glob("tiny/checkpoints/*/epoch-1")))
    assert not (tmp_path / "ranking.csv").exists()
    assert memojax.run(Config(out=tmp_path, **options)).predictions() == one_device.predictions()
    assert (tmp_path / "ranking.csv").read_text() == (one_device.path / "ranking.csv").read_text()
    assert (tmp_path / "tiny/attention/part-000000").stat().st_mtime_ns == first_part


@pytest.mark.parametrize(
    ("tasks", "local_id", "visible", "expected"),
    [
        ("1(x2)", 0, "0,1,2,3,4,5,6,7", list(range(8))),  # a process a node
        ("8(x2)", 5, "0,1,2,3,4,5,6,7", [5]),  # a process a GPU, all visible
        ("8(x2)", 5, "5", [0]),  # a process a GPU, bound by Slurm
        ("4,2", 1, "0,1,2,3,4,5,6,7", [4, 5, 6, 7]),
        ("2(x2)", 1, "4,5,6,7", [0, 1, 2, 3]),
    ],
)
def test_under_slurm_each_process_gets_its_gpus(monkeypatch, tasks, local_id, visible, expected):
    environment = {
        "STEP_NUM_TASKS": 2,
        "STEP_TASKS_PER_NODE": tasks,
        "NODEID": 1,
        "LOCALID": local_id,
        "GPUS_ON_NODE": 8,
    }
    for name, value in environment.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **_: calls.append(arguments))
    devices.start(None, None, None)
    assert calls == [(None, None, None, expected)]


@pytest.mark.parametrize("script", ["one_node.sbatch", "several_nodes.sbatch"])
def test_the_slurm_files_hand_their_flags_to_memojax(tmp_path, script):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$HF_HUB_OFFLINE"\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    command = [shutil.which("bash"), ROOT / "launch" / script, "--config=configs/paper.toml", "--out=a b"]
    words = subprocess.run(
        command, env={"PATH": str(tmp_path), "SLURM_CPUS_PER_TASK": "32"}, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert "--cpus-per-task=32" in words
    assert [words[0], *words[-4:]] == ["1", "memojax", "run", "--config=configs/paper.toml", "--out=a b"]
