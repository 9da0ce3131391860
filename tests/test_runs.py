"""The base that all products share: commits and the journal."""

import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memojax.runs.folder import RunFolder
from memojax.runs.journal import Journal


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
