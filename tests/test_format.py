"""Run folders of format version 1 open in every release. Never write those in format_1/ again; add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import memojax
from memojax import Config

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
    np.testing.assert_allclose(study.delta(), before.delta(), atol=1e-3 * before.delta().max())
    assert len(memojax.classify(Config(run=run, text="a" * 64, pictures=0))) == 1
