"""Each option is used or refused."""

import re

import pytest

import memojax
from memojax import cli
from memojax.config import VERBS
from memojax.options import declared
from tests.conftest import snapshot


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("scan --corpus=a.txt --max_rows=5", "scan does not use --max_rows, which is for run"),
        ("scan --corpus=a.txt --config=sizes.toml", "scan does not use --train_per_class"),
        ("scan --out=new", "scan needs --corpus"),
        ("search --corpus=a.txt --sample=5", "search does not use --sample, which is for scan"),
        ("heads --corpus=a.txt", "heads does not use --corpus"),
        ("heads --icl_draws=2", "--icl_draws does nothing here: it needs --documents"),
        ("run --devices=8x80GB", "run does not use --devices"),
        ("run --corpus=a.txt --max_rows=5", "--max_rows does nothing here: it needs --samples"),
        ("run --samples=a.txt --scan_limit=5", "--scan_limit does nothing here"),
        ("run --samples=a.txt --chat_template", "--chat_template does nothing here: it needs --corpus"),
        ("run --duplicate_thresholds=2,3", "it needs --taxonomies=paper"),
        ("ablate --run=RUN --out=new", "ablate does not use --out"),
        ("ablate --run=RUN --top_heads=2", "it needs --heads=induction"),
        ("classify --run=RUN --text=a --max_rows=2", "it needs --samples"),
        ("crp --model=a", "crp does not use --model"),
        ("report --out=typo", "typo is not a run folder"),
        ("report", "is not a run folder"),
        ("report --out=RUN --model=other/model", "has no results for other/model"),
        ("report --out=RUN --taxonomies=rouge", "`memojax run` adds a taxonomy"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(study, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("a" * 99)
    (tmp_path / "sizes.toml").write_text("train_per_class = 10")
    before = snapshot(study.path)
    assert cli.main([word.replace("RUN", str(study.path)) for word in words.split()]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert (sorted(path.name for path in tmp_path.rglob("*") if path.is_file()), snapshot(study.path)) == (
        ["a.txt", "sizes.toml"],
        before,
    )


def test_an_option_for_a_later_stage_waits_for_it(model, table, tmp_path):
    memojax.run(memojax.Config(model=model, samples=table, out=tmp_path, train_per_class=10, losses=False), "label")
    assert len(memojax.run(memojax.Config(out=tmp_path), "extract").selection()) == 3 * (10 + 5)


def test_report_on_an_audit_starts_no_study(model, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 99)
    memojax.scan(memojax.Config(model=model, corpus=tmp_path / "a.txt", out=tmp_path / "run"))
    before = snapshot(tmp_path / "run")
    assert cli.main(["report", f"--out={tmp_path / 'run'}", f"--model={model}"]) == 0
    assert cli.main(["report", f"--out={tmp_path / 'run'}", "--epochs=3"]) == 2
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_help_has_its_own_options_and_an_example_that_it_takes(verb, capsys):
    assert cli.main([verb, "--help"]) == 0
    text = capsys.readouterr().out
    assert set(re.findall(r"^  --(\w+)", text, re.MULTILINE)) == {*declared(VERBS[verb].options), "config"}
    (example,) = re.findall(r"^  memojax (.*)", text, re.MULTILINE)
    assert set(re.findall(r"--(\w+)", example)) <= {*declared(VERBS[verb].options), "config"}


def test_the_version(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"memojax {memojax.__version__}\n"
