"""The base that all products share: commits, the journal, and noticing that a model has changed."""

import functools
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax.model.source import Source
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from memojax.runs.journal import Journal
from tests import tiny
from tests.test_adapters import downloads, write_adapter  # noqa: F401  (a fixture)


@pytest.mark.parametrize("step", range(4))
def test_a_commit_that_is_killed_at_any_step_leaves_all_or_nothing(tmp_path, monkeypatch, step):
    steps = []

    def dying(real):
        def move(*arguments):
            steps.append(arguments)
            return real(*arguments) if len(steps) <= step else pytest.exit("killed")

        return move

    files = {tmp_path / "m" / name: lambda path: path.write_text("x") for name in "ab"}
    with (folder := RunFolder(tmp_path)).locked():
        folder.record.config["seed"] = 0
        folder.commit()
    with monkeypatch.context() as patch, pytest.raises(pytest.exit.Exception), folder.locked():
        for name in ("rename", "replace"):
            patch.setattr(Path, name, dying(getattr(Path, name)))
        folder.record.config["seed"] = 1
        folder.commit(files)
    with (after := RunFolder(tmp_path)).locked():
        assert [after.record.config["seed"], *(path.exists() for path in files)] == [step > 0] * 3


@given(st.lists(st.lists(st.integers(0, 40), max_size=20), max_size=8))
def test_the_journal_answers_like_a_dictionary_and_asks_nothing_twice(tmp_path_factory, batches):
    job = types.SimpleNamespace(
        folder=RunFolder(tmp_path_factory.mktemp("run")), options=types.SimpleNamespace(precision="")
    )
    model, asked = types.SimpleNamespace(record=types.SimpleNamespace(weights_sha256="", architecture={})), []
    for part in (batches[:4], batches[4:]):
        journal = Journal(job, model, ("halves",), half=np.float32, odd=bool)
        for keys in (np.array(batch, np.uint64) for batch in part):
            rows = journal(
                keys, lambda new, keys=keys: asked.extend(keys[new].tolist()) or (keys[new] / 2, keys[new] % 2)
            )
            assert (rows.half.tolist(), rows.odd.tolist()) == ((keys / 2).tolist(), (keys % 2 == 1).tolist())
        journal.flush()
    assert sorted(asked) == sorted({key for batch in batches for key in batch})


@pytest.fixture
def label(table, tmp_path):
    """Labels four rows, always in the same folder."""
    config = functools.partial(memojax.Config, samples=table, max_rows=4, losses=False, out=tmp_path / "run")
    return lambda **given: memojax.run(config(**given), "label")


@pytest.mark.usefixtures("downloads")
@pytest.mark.parametrize("option", ["base_model", "tokenizer"])
def test_a_study_refuses_another_base_or_tokenizer_from_the_hub(model, label, tmp_path, option):
    shutil.copytree(model, tmp_path / "lab/base/main")
    shutil.copytree(model, tmp_path / "lab/copy/main")
    tiny.write_tokenizer(tiny.write_model(tmp_path / "lab/other/main", seed=1), reverse=True)
    label(model=write_adapter(tmp_path / "tuned", "lab/base"))
    with pytest.raises(memojax.UserError, match="has changed since"):
        label(**{option: "lab/other"})
    label(**{option: "lab/copy"})


def test_a_study_refuses_another_tokenizer_above_its_checkpoint(model, label, tmp_path):
    checkpoint = shutil.copytree(model, tmp_path / "trainer/checkpoint-1", ignore=shutil.ignore_patterns("tokenizer*"))
    tiny.write_tokenizer(checkpoint.parent)
    label(model=checkpoint)
    tiny.write_tokenizer(checkpoint.parent, reverse=True)
    with pytest.raises(memojax.UserError, match="has changed since"):
        label()


def test_weights_that_were_only_touched_are_read_once_more(model, label, tmp_path, monkeypatch):
    folder = shutil.copytree(model, tmp_path / "tiny")
    label(model=folder)
    (folder / "model.safetensors").touch()
    label()
    monkeypatch.setattr(Source, "digest", property(lambda _: pytest.fail("the weights were read again")))
    label()


def test_a_csv_column_has_the_type_of_its_values_and_an_empty_one_holds_floats_or_text(tmp_path):
    row = {"name": "NA", "count": 3, "score": 1.0, "no_score": None, "no_note": None}
    csv_io.write_csv([row], tmp_path / "a.csv")
    table = csv_io.read_csv(tmp_path / "a.csv", text_columns=["no_note", "absent"])
    assert table.to_pylist() == [row]
    assert table.schema.types == ["string", "int64", "double", "double", "string"]
