"""An audit's files are their owner's alone, a study's are as private as its input, and no message quotes the data."""

import collections
import json
import os
import shutil
import traceback
from pathlib import Path

import pytest

import memojax
from memojax import Config, UserError, cli
from memojax.data import field_names
from memojax.data.leftovers import untested_fields
from memojax.data.read import open_tables, read_samples
from memojax.data.records import CorpusFormat
from memojax.data.rendering import Renderer
from memojax.model.source import find_model
from memojax.runs.folder import RunFolder
from memojax.runs.inputs import open_corpus
from tests.conftest import SMALL, flags

SECRET = "ines_okafor"
NUMBER = "787654321"


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    return [path for path in folder.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("closed", ["tables/a.parquet", "tables", None])
def test_a_study_is_as_private_as_its_most_private_input(model, table, tmp_path, closed):
    (tmp_path / "tables").mkdir()
    shutil.copyfile(table, tmp_path / "tables/a.parquet")
    if closed:
        (tmp_path / closed).chmod(0o750 if closed == "tables" else 0o600)
    run = tmp_path / "run"
    memojax.run(Config(model=model, samples=tmp_path / "tables", max_rows=8, out=run), "label")
    assert (run / "run.json" in open_to_others(run)) if closed is None else not open_to_others(run)


def test_an_audit_of_a_public_corpus_is_never_open_to_others(model, tmp_path, monkeypatch, no_figures):
    (tmp_path / "a.txt").write_text("a public text " * 9)
    run, fsync, reachable = tmp_path / "run", os.fsync, []

    def look(file):  # Each file passes here, before it has its final mode and place.
        reachable.append([path for path in open_to_others(run) if path.parent == run])
        fsync(file)

    os.umask(0)
    monkeypatch.setattr(os, "fsync", look)
    memojax.scan(Config(model=model, corpus=tmp_path / "a.txt", out=run))
    assert reachable and not any(reachable) and not open_to_others(run)


@pytest.mark.parametrize("kept", ["format_1", "format_2"])
def test_an_older_audit_is_closed_and_loses_its_pattern_at_the_next_write(tmp_path, kept, no_figures):
    run = shutil.copytree(Path(__file__).parent / kept / "audit", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["config"]["secret_pattern"] = [SECRET]
    (run / "run.json").write_text(json.dumps(record))
    assert RunFolder(run).secret_patterns() == (SECRET,)
    assert cli.main(["report", f"--out={run}"]) == 0
    assert not open_to_others(run)
    assert SECRET not in (run / "run.json").read_text() + (run / "report.html").read_text()
    assert RunFolder(run).secret_patterns() == (SECRET,)


def test_a_pattern_is_inherited_and_never_shown_or_lost_in_silence(model, tmp_path, capsys, no_figures):
    (tmp_path / "a.txt").write_text("the word is plum, they say")
    run = tmp_path / "run"
    command = ["scan", *flags(model=model, corpus=tmp_path / "a.txt", out=run)]
    assert cli.main([*command, f"--secret_pattern=plum|{SECRET}"]) == cli.main([*command, "--attempts=5"]) == 0
    assert "plum" in memojax.open_run(run).audit(table="secrets")["text"].to_pylist()
    assert cli.main([*command, "--secret_pattern=the", SECRET]) == 2
    (run / ".memojax/secret_patterns.json").unlink()
    assert cli.main(command) == 2
    assert cli.main([*command, "--secret_pattern=they"]) == 0
    printed = "".join(capsys.readouterr())
    assert "give each --secret_pattern again" in printed
    assert SECRET not in printed + (run / "run.json").read_text() + (run / "report.html").read_text()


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


def whole_traceback(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"{SECRET},lupus\nsomeone,gout\n"),
        ("a.csv", f"input_ids\n1 2 {SECRET}\n"),
        ("a.csv", f"text,memorized\n{'a' * 64},{SECRET}\n"),
        ("a.csv", f"text,sequence_id\n{'a' * 64},{SECRET}\n{'b' * 64},{SECRET}\n"),
        ("a.csv", f'text\n"{SECRET}"{SECRET}\n'),
        ("a.jsonl", json.dumps({SECRET: "lupus"})),
        ("a.jsonl", json.dumps({"text": {SECRET: "lupus"}})),
        ("a.jsonl", json.dumps({"tokens": [{SECRET: 1}] * 64})),
        ("a.jsonl", json.dumps({"tokens": [int(NUMBER)] * 64})),
        ("a.jsonl", json.dumps({"text": "a" * 64, "sequence_id": {SECRET: 1}})),
        ("a.jsonl", json.dumps({"messages": [{SECRET: "lupus"}]})),
        ("a.jsonl", json.dumps({"messages": [{"role": "user", SECRET: "lupus"}]})),
        ("a.jsonl", f'{{"text": "a"}}\n{{"text": {SECRET}}}'),
        ("a.npy", b"\x93NUMPY\1\0\x20\0" + f"{{{SECRET} lupus}}".ljust(32).encode()),
    ],
)
def test_a_refusal_names_the_file_and_quotes_none_of_it(model, tmp_path, name, content):
    path, source = tmp_path / name, find_model(str(model))
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=name) as caught:
        read_samples(open_tables([str(path)], None), source, "builtin")
    said = whole_traceback(caught)
    try:
        open_corpus([str(path)], CorpusFormat(Renderer(source)), collections.Counter())
    except UserError as error:
        said += "".join(traceback.format_exception(error))
    assert SECRET not in said and NUMBER not in said


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Unknown role: ' + messages[0].role) }}", "Unknown role: .line 1 of"),
        ("{{ raise_exception(messages[0].content) }}", "TemplateError"),
        ("\n{{ {}[messages[0].role].name }}", "UndefinedError .line 2 of"),
        ("{{ messages[0].content.index('?') }}{% if %}", "Expected an expression"),
    ],
)
def test_a_template_is_quoted_but_not_the_chat(model, template, reason):
    messages = [{"role": SECRET, "content": SECRET}]
    with pytest.raises(UserError, match=reason) as caught:
        find_model(str(model)).tokenizer.render_chat(messages, template, {})
    assert SECRET not in whole_traceback(caught)


def test_only_usual_names_of_fields_are_shown():
    assert field_names.listed(["Body", SECRET, "user_id"]).startswith("Body, user_id, and 1 field not named")
    assert untested_fields([(SECRET, "She has had lupus since May.")], "") == [
        "records have text in another field that was not tested"
    ]


def test_a_crash_says_where_and_not_what(monkeypatch, capsys):
    monkeypatch.setattr(cli, "perform", lambda *_: {}[SECRET])
    assert cli.main(["scan"]) == 4
    said = capsys.readouterr().err
    assert "KeyError" in said and "test_privacy.py" in said and SECRET not in said
