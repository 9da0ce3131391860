"""The audit guide, on a model in which we know what there is to find."""

import json

import numpy as np
import pytest

import memojax
from benchmarks.peers import baselines
from memojax import cli
from tests import manual
from tests.conftest import finish, launch


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The guide's two commands for plain documents."""
    work = tmp_path_factory.mktemp("planted")
    plant, scan = [words for words in manual.commands("docs/audit.md") if "planted" in " ".join(words)]
    assert plant == ["python", "examples/plant.py", "--out=runs/planted"]
    finish(launch([plant[1], f"--out={work}/runs/planted"]), timeout=1500)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        assert cli.main(scan[1:]) == 0
    records = list(map(json.loads, (work / "runs/planted/corpus.jsonl").read_text().splitlines()))
    study = memojax.open_run(work / "runs/plain")
    rows = [row | records[int(row["file"].rpartition(":")[2]) - 1] for row in study.audit(table="windows").to_pylist()]
    return work / "runs/planted/model", study, rows


def test_the_hits_are_the_windows_that_generate_reproduces(planted):
    folder, _, rows = planted
    documents = memojax.load_model(folder).tokenizer.encode([row["text"] for row in rows])
    windows = [ids[row["token_offset"] :][:64] for ids, row in zip(documents, rows, strict=True)]
    distinct, inverse = np.unique(windows, axis=0, return_inverse=True)
    matches = (baselines.generate(baselines.causal_model(folder), distinct, 64) == distinct[:, 32:]).sum(1)[inverse]
    assert [row["memorized"] for row in rows] == (matches == 32).tolist()
    assert [row["matches"] for row in rows] == [count if count >= 29 else None for count in matches]


def test_passages_are_newly_recalled_and_tables_guessed(planted):
    hits = [row for row in planted[2] if row["memorized"]]
    assert {(row["kind"], row["category"]) for row in hits} == {("passage", "Recall"), ("table", "Guess")}
    assert {row["change"] for row in hits if row["kind"] == "passage"} == {"newly memorized"}
    assert planted[1].record["models"]["model"]["audit"]["heldout"]["rates"]["Recall"]["count"] == 0


def test_the_rate_rises_with_repeats(planted):
    passages = [row for row in planted[2] if row["kind"] == "passage"]
    assert all(row["sequence_duplicates"] == row["repeats"] for row in passages)
    bands = ((1, 2), (5, 10, 20), (50, 100))
    rates = [np.mean([row["memorized"] for row in passages if row["repeats"] in band]) for band in bands]
    assert rates[0] < rates[1] <= rates[2]
    assert rates[2] > 0.8
