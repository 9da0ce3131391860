"""Run folders of older formats open in every release. Never write those in format_N/ again; add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import memojax
from memojax import Config, cli
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.windows import StudyModel
from memojax.runs.folder import RunFolder
from memojax.runs.record import FORMAT_VERSION, dump
from tests import quick, tiny
from tests.conftest import assert_same_delta

KEPT = Path(__file__).parent / "format_1"
MIN_F1 = 16 / 55


def test_a_study_opens_whole():
    study = memojax.open_run(KEPT / "study")
    assert study.ranking["min_f1"][0].as_py() == study.model_ranking()["min_f1"][0].as_py() == pytest.approx(MIN_F1)
    assert (len(study.samples()), len(study.selection()), len(study.predictions())) == (48, 18, 96)
    ids = study.selection()["sequence_id"]
    assert study.attention(None, ids).sum(dtype=float) == pytest.approx(8975.8637514)
    assert study.greedy_suffixes(None, ids).shape == (18, 32)
    assert study.delta().sum() == pytest.approx(79.322495)
    assert "0.291" in study.summary()


def test_an_audit_and_head_scores_open_whole():
    study = memojax.open_run(KEPT / "audit")
    assert (len(study.audit()), sum(study.audit(table="windows")["memorized"].to_pylist())) == (12, 12)
    assert (len(study.heads()), len(study.icl())) == (8, 5)
    assert "tiny has memorized 12" in study.summary()


def test_work_goes_on_in_a_study(tmp_path):
    run, before = shutil.copytree(KEPT / "study", tmp_path / "run"), memojax.open_run(KEPT / "study")
    shutil.rmtree(run / "tiny" / "localization")
    study = memojax.run(Config(out=run, model=KEPT / "tiny", taxonomies="Non-Memo, Recite[5], Others"))
    rows = {row["taxonomy"]: row for row in study.ranking.to_pylist()}
    assert rows["Non-Memo, Guess, Others"]["min_f1"] == pytest.approx(MIN_F1)
    assert rows["Non-Memo, Recite[5], Others"]["skipped"] is None
    assert_same_delta(study.delta(), before.delta())
    assert len(memojax.classify(Config(run=run, text="a" * 64, pictures=0))) == 1


@pytest.mark.parametrize("name", ["study", "compared", "audit", "referenced", "heads", "killed"])
def test_the_record_is_the_stored_one_and_the_upgrade_loses_nothing(name):
    stored = json.loads((KEPT / name / "run.json").read_text())
    assert memojax.open_run(KEPT / name).record == stored

    def holds(new, old):
        return all(holds(new[key], old[key]) for key in old) if isinstance(old, dict) else new == old

    stored["format_version"] = FORMAT_VERSION
    if (repeat := stored["models"]["tiny"].pop("skipped_in_repeat_1", None)) is not None:
        stored["models"]["tiny"]["skipped_in_repeats"] = {"1": repeat}
    assert holds(dump(RunFolder(KEPT / name).record), stored)


def test_a_study_with_repeats_controls_and_knock_outs_opens_and_goes_on(tmp_path, no_figures):
    def values(study):
        tables = study.ranking, study.controls(), study.predictions(repeat=1), study.selection(repeat=1), study.heads()
        return [*tables, *(study.delta(control=kind).tolist() for kind in ("", "plain", "random"))]

    old = memojax.open_run(KEPT / "compared")
    assert (old.ranking["repeats"][0].as_py(), len(old.controls()), len(old.ablation())) == (2, 4, 12)
    assert "in a way that cannot show a leak" in " ".join(old.summary().split())
    run = shutil.copytree(old.path, tmp_path / "run")
    memojax.run(Config(out=run, model=KEPT / "tiny"))
    new = memojax.ablate(Config(run=run, heads="L0H1"))
    assert (new.record["format_version"], values(new)) == (FORMAT_VERSION, values(old))
    # The intervals of shares had no width at 0 and 1, and are computed anew.
    ends = [f"{share}_{end}" for share in ("still_memorized", "token_accuracy") for end in ("low", "high")]
    rows, old_rows = (one.ablation().drop_columns(ends).to_pylist() for one in (new, old))
    assert [row for row in rows if row["target"] != "L0H1"] == old_rows


def test_heads_with_documents_and_an_audit_with_a_reference_model_are_drawn_again(tmp_path, no_figures):
    for name, expected in {"heads": "On 3 documents", "referenced": "8 newly memorized"}.items():
        run = shutil.copytree(KEPT / name, tmp_path / name)
        assert cli.main(["report", f"--out={run}"]) == 0
        assert expected in (run / "report.html").read_text()


def test_a_study_that_was_killed_ends_as_one_that_was_not(tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "_lower", quick.OPTIMIZED)  # as when the stored attention was made
    monkeypatch.setattr(StudyModel, "memorized", lambda *_: pytest.fail("a window in the journal was labelled again"))
    run, whole = shutil.copytree(KEPT / "killed", tmp_path / "run"), memojax.open_run(KEPT / "compared")
    study = memojax.run(Config(out=run, model=KEPT / "tiny", train_per_class=4, epochs=2), "localize")
    assert study.selection() == whole.selection()
    ours, theirs = (one.predictions()["probabilities"].to_pylist() for one in (study, whole))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert_same_delta(study.delta(), whole.delta())


def test_an_audit_of_format_2_opens_whole_says_its_rules_and_is_made_again(tmp_path, no_figures):
    kept = KEPT.with_name("format_2")
    old = memojax.open_run(kept / "audit")
    assert old.audit(table="answers")["verbatim"].to_pylist() == [True, True, False]
    assert [len(old.audit(table=name)) for name in ("windows", "secrets", "membership")] == [3, 1, 5]
    summary, verdict = " ".join(old.summary().split()), old.verdict()
    assert "made by the rules of memojax 0.3" in summary and "2 of 3 distinct records" in summary
    assert RunFolder(old.path).record.models["chatty"].facts["audit"]["sampled"]["attempts"] == 100
    assert (verdict["rules"], verdict["status"], verdict["records"]["flagged"]) == (2, "incomplete", 2)

    run = shutil.copytree(old.path, tmp_path / "run")
    assert cli.main(["report", f"--out={run}"]) == 0
    assert "rules of memojax 0.3" in (run / "report.html").read_text()
    model = tiny.with_template(KEPT / "tiny", tmp_path / "chatty", tiny.UNENDED)
    inputs = {"corpus": kept / "chats.jsonl", "heldout": kept / "heldout.jsonl"}
    new = memojax.scan(Config(model=model, out=run, fail_above=0, **inputs))
    assert (new.verdict()["rules"], new.verdict()["status"], new.record["format_version"]) == (
        3,
        "fail",
        FORMAT_VERSION,
    )
    for table in (old.path / "chatty" / "audit").iterdir():
        assert (run / "chatty" / "audit-rules-2" / table.name).read_bytes() == table.read_bytes()
