import json
from pathlib import Path

import numpy as np
import pytest

import memojax
from memojax import Config, UserError, cli
from memojax.data.table import token_rows
from tests.conftest import snapshot


def test_the_probabilities_are_those_of_the_studys_last_epoch(study, table):
    before = snapshot(study.path)
    rows = {row["sequence_id"]: row for row in memojax.classify(Config(run=study.path, samples=table, pictures=0))}
    assert [row["memorized"] for row in rows.values()] == [False, True, True] * 80
    last = [row for row in study.predictions().to_pylist() if row["epoch"] == 2]
    for id_ in {row["sequence_id"] for row in last}:
        expected = np.mean([row["probabilities"] for row in last if row["sequence_id"] == id_], axis=0)
        np.testing.assert_allclose(list(rows[id_]["probabilities"].values()), expected, atol=1e-4)
    assert snapshot(study.path) == before


def test_long_text_is_cut_into_windows_with_offsets_and_a_picture(study, lm, copy, capsys):
    text = "é" * 16 + lm.tokenizer.decode(token_rows(study.samples()["tokens"])[2:3])[0] + "tail"
    assert cli.main(["classify", f"--run={copy}", f"--text={text}", "--json", "--pictures=1"]) == 0
    output = capsys.readouterr()
    first, second = map(json.loads, output.out.splitlines())
    assert (first["memorized"], first["category"], first["prefix"]) == (False, "Non-Memo", "é" * 16)
    assert (second["memorized"], second["token_offset"], second["offset"]) == (True, 32, 16)
    assert second["continuation"] == second["suffix"] == text[48:80]
    assert (Path(first["picture"]).read_bytes()[1:4], second["picture"]) == (b"PNG", None)
    assert "4 tokens after a last window" in output.err


@pytest.mark.parametrize(("options", "cause"), [({"text": "short"}, "takes 64 tokens"), ({}, "--text or --samples")])
def test_mistakes(study, options, cause):
    with pytest.raises(UserError, match=cause):
        memojax.classify(Config(run=study.path, **options))


def test_text_field_names_the_column_and_a_list_is_not_text(study, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": ["a" * 64], "body": "b" * 64}))
    options = {"run": study.path, "samples": tmp_path / "a.jsonl", "pictures": 0}
    assert [row["prefix"] for row in memojax.classify(Config(text_field="body", **options))] == ["b" * 32]
    with pytest.raises(UserError, match="`text` must hold text, not list"):
        memojax.classify(Config(**options))
