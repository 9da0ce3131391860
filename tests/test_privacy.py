"""What holds a user's text or ids is no more readable than the least readable input."""

import os
import shutil

import pytest

import memojax
from memojax import Config
from tests.conftest import SMALL


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    return [path for path in folder.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("closed", ["corpus/a.txt", "corpus", "heldout.txt", None])
def test_an_audit_is_as_private_as_its_most_private_input(model, tmp_path, closed):
    (tmp_path / "corpus").mkdir()
    for name in ("corpus/a.txt", "corpus/b.txt", "heldout.txt"):
        (tmp_path / name).write_text(name * 9)
    if closed:
        (tmp_path / closed).chmod(0o750 if closed == "corpus" else 0o600)
    run = tmp_path / "run"
    memojax.scan(Config(model=model, corpus=tmp_path / "corpus", heldout=tmp_path / "heldout.txt", out=run))
    assert (run / "report.html" in open_to_others(run)) if closed is None else not open_to_others(run)


def test_a_study_stays_private_once_its_table_is_gone(model, table, tmp_path):
    (private := shutil.copy(table, tmp_path / "t.parquet")).chmod(0o600)
    memojax.run(Config(model=model, samples=private, out=tmp_path / "run", **SMALL), "extract")
    private.unlink()
    memojax.run(Config(out=tmp_path / "run", epochs=2), "train")
    memojax.classify(Config(run=tmp_path / "run", text="a" * 64, pictures=1))
    assert [path for path in open_to_others(tmp_path / "run") if path.is_file()] == []


def test_an_open_folder_is_closed_when_its_input_turns_out_private(copy, table, tmp_path):
    (copy / "mine.txt").write_text("not ours")
    (private := shutil.copy(table, tmp_path / "t.parquet")).chmod(0o600)
    memojax.run(Config(out=copy, samples=private))
    assert open_to_others(copy) == [copy / "mine.txt"]
