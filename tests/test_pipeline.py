import shutil
import threading

import memojax
from memojax import Config
from memojax.backends.jax import tuning
from memojax.study import extraction, inputs
from tests.conftest import SMALL


def test_the_next_table_is_read_during_extraction_and_the_results_are_the_same(
    model, table, study, tmp_path, monkeypatch
):
    second = str(shutil.copytree(model, tmp_path / "second"))
    meeting = threading.Barrier(2, timeout=60)
    read_table, extract = inputs.read_table, extraction.extract

    def read_beside(options, source):
        if source.name == second:
            meeting.wait()
        return read_table(options, source)

    def extract_beside(*arguments):
        monkeypatch.setattr(extraction, "extract", extract)
        meeting.wait()
        return extract(*arguments)

    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(feeders=tuning.GPU.feeders))
    monkeypatch.setattr(inputs, "read_table", read_beside)
    monkeypatch.setattr(extraction, "extract", extract_beside)
    run = memojax.run(Config(model=[model, second], samples=table, out=tmp_path / "run", **SMALL), "extract")
    assert len(run.models) == 2
    ids = study.selection()["sequence_id"]
    for name in run.models:
        assert run.selection(model=name) == study.selection()
        assert (run.attention(name, ids) == study.attention(ids)).all()
