"""Starting on a GPU or a cluster: nothing falls back in silence, and nothing blocks a job for good."""

import errno
import fcntl
import os
import socket
from pathlib import Path

import jax
import pytest

import memojax
from memojax import Config, UserError, cli
from memojax.backends.jax.windows import StudyModel
from memojax.runs.folder import RunFolder
from tests.conftest import SMALL, flags, has_gpu, launch


@pytest.mark.parametrize(
    ("initialize", "cause"),
    [("raise RuntimeError('The driver is too old.')", "The driver is too old"), ("pass", "no NVIDIA GPU is visible")],
)
def test_a_gpu_build_that_cannot_start_stops_the_command(model, table, tmp_path, initialize, cause):
    if has_gpu():
        pytest.skip("this machine's GPU does start")
    (info := tmp_path / "stand_in-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = stand_in\n")
    (tmp_path / "stand_in.py").write_text(f"def initialize():\n    {initialize}\n")
    command = ["-m", "memojax", "label", *flags(model=model, samples=table, out=tmp_path / "run")]
    process = launch(command, plain=True, PYTHONPATH=str(tmp_path), JAX_PLATFORMS="")
    (line,) = process.communicate(timeout=100)[0].splitlines()
    assert (process.returncode, cause in line, "JAX_PLATFORMS=cpu" in line) == (2, True, True)
    assert not (tmp_path / "run").exists()


def test_a_command_starts_by_naming_its_device_and_precision(model, table, tmp_path, capsys):
    assert cli.main(["label", "--nolosses", *flags(model=model, samples=table, out=tmp_path, precision="mixed")]) == 0
    assert capsys.readouterr().err.startswith("memojax is running on the CPU, in mixed precision.\n")


def test_precision_is_frozen_only_once_the_model_has_given_results(model, table, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StudyModel, "__init__", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            memojax.run(Config(model=model, samples=table, out=tmp_path, precision="mixed", **SMALL), "extract")
    memojax.run(Config(out=tmp_path, precision="float32", **SMALL), "extract")
    with pytest.raises(UserError, match="precision is float32"):
        memojax.run(Config(out=tmp_path, precision="mixed"), "extract")


def test_running_out_of_device_memory_is_a_message(model, table, tmp_path, monkeypatch):
    monkeypatch.setattr(StudyModel, "__init__", lambda *_, **__: jax.numpy.zeros(1 << 46).block_until_ready())
    with pytest.raises(UserError, match=r"ran out of memory.*--batch_size"):
        memojax.run(Config(model=model, samples=table, out=tmp_path), "label")


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_without_flock_a_live_job_keeps_others_out_and_a_dead_ones_marker_is_named(tmp_path, monkeypatch, code):
    def missing(*_):
        raise OSError(code, os.strerror(code))

    def refusal():
        with pytest.raises(UserError, match="another memojax job") as caught, RunFolder(tmp_path).locked():
            pass
        return Path(str(caught.value).rpartition("delete ")[2])

    monkeypatch.setattr(fcntl, "flock", missing)
    with (folder := RunFolder(tmp_path)).locked():
        folder.record.config["seed"] = 0
        folder.commit()
        marker = refusal()
        content = marker.read_text()
    assert not marker.exists()
    marker.write_text(content.replace(socket.gethostname(), "elsewhere"))  # A job was killed on another host.
    refusal().unlink()
    with RunFolder(tmp_path).locked():
        pass


def test_a_job_that_fails_before_it_records_anything_leaves_no_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), RunFolder(tmp_path / "run").locked():
        raise ZeroDivisionError
    assert not (tmp_path / "run").exists()
