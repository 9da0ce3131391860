"""A pass in 16 bits changes no verdict, and no score of what is flagged."""

import dataclasses

import numpy as np
import pytest

import memojax
from benchmarks.workloads.programs import random_model
from memojax.audit.job import AuditJob
from memojax.backends.jax import scoring, tuning
from memojax.lm import NO_TOKEN, Comparison, LanguageModel, Sampling, TokenScores
from memojax.model.tree_attention import attend_fused
from tests import tiny
from tests.test_leaks import ILLS, STOCK, TEMPLATE, facts, messages, write_lines

TOLERANCE = 0.5


class Wavering(LanguageModel):
    """Knows each record to a degree of its own. Its rough scores are off by up to the tolerance."""

    def __init__(self, seed, skill, rough_tokens):
        self.seed, self.skill, self.rough_tokens = seed, skill, rough_tokens

    def scores(self, texts, positions, error):
        margins = []
        for text, places in zip(texts, positions, strict=True):
            for place in places:
                known = np.random.default_rng([self.seed, *text[: min(place, 50)]]).choice(self.skill)
                rng = np.random.default_rng([self.seed, *text[: place + 1]])
                margins.append(known + 0.2 * rng.normal() + error * rng.choice([-1, 1]))
        losses = np.logaddexp(0, 0.7 - np.array(margins))
        return TokenScores(np.array(margins), -losses, losses, 0 * losses)

    def score_tokens(self, texts, positions, sampling, zscores=False):
        self.rough_tokens.append(-sum(map(len, positions)))
        return self.scores(texts, positions, 0)

    def score_roughly(self, texts, positions, sampling, zscores=False):
        self.rough_tokens.append(sum(map(len, positions)))
        return self.scores(texts, positions, 0.98 * TOLERANCE), TOLERANCE

    def generate_greedily(self, contexts, steps, stop_ids=()):
        return np.full((len(contexts), steps.max()), NO_TOKEN)

    def compare_greedily(self, contexts, continuations, max_errors, sampling):
        return Comparison(max_errors + 1, np.zeros(len(contexts)))


@pytest.mark.parametrize(("seed", "has_reference"), [(0, False), (2, True), (3, True)])
def test_rough_scores_give_the_exact_verdict(model, tmp_path, monkeypatch, no_figures, seed, has_reference):
    counts = []
    models = {"tuned": Wavering(seed, [-4, -4, -4, 0.5, 0.7, 6], counts), "base": Wavering(9, [-5, -5, -3], [])}
    monkeypatch.setattr(AuditJob, "audited_model", lambda _, model, backend: models[model.id.rpartition("/")[2]])
    chats = [messages(*pair) for pair in STOCK]
    chats += facts("Open the chart of {name}.", "{name} has {ill}.")
    chats += facts("Please tell me all about {name}.", "I think {name} once had {ill}.", ILLS[::-1])
    options = {"model": tiny.with_template(model, tmp_path / "tuned", TEMPLATE), "template": "saved", "fail_above": 0}
    options["corpus"] = write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    if has_reference:
        options["reference_model"] = tiny.with_template(
            tiny.write_model(tmp_path / "b", seed=1), tmp_path / "base", TEMPLATE
        )

    exact = memojax.scan(memojax.Config(out=tmp_path / "exact", precision="float32", **options))
    assert max(counts) < 0
    counts.clear()
    rough = memojax.scan(
        memojax.Config(out=tmp_path / "rough", precision=None if has_reference else "mixed", **options)
    )
    assert str(rough.verdict()).replace(str(rough.path), "") == str(exact.verdict()).replace(str(exact.path), "")
    assert 0 < -sum(counts[1:]) < 0.8 * counts[0]
    ours, theirs = (run.audit(table="documents") for run in (rough, exact))
    assert ours["reason"] == theirs["reason"] and 0 < sum(ours["flagged"].to_pylist()) < len(chats)
    flagged = {row["file"] for row in ours.to_pylist() if row["flagged"]}
    pairs = list(zip(*(run.audit(table="answers").to_pylist() for run in (rough, exact)), strict=True))
    assert all(one == other for one, other in pairs if one["file"] in flagged)
    assert any(one != other for one, other in pairs)


@pytest.fixture
def rounding(model, monkeypatch):
    """A model that rounds for a job of any size, on any processor."""
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(rough_flops=0, fast_bfloat16=True))
    return memojax.load_model(model)


def test_the_rough_pass_stays_within_the_tolerance_that_it_measures(rounding):
    texts = list(tiny.random_windows(200))
    question = texts, [np.arange(1, 64)] * 200, Sampling(0.7), True
    rough, tolerance = rounding.score_roughly(*question)
    errors = np.abs(np.subtract(rough, rounding.score_tokens(*question)))
    assert 0 < errors[0].max() < tolerance and errors[2].max() < tolerance and errors[1].max() < tolerance / 0.7


def test_a_gpus_rough_pass_stays_within_its_tolerance(tmp_path, monkeypatch):
    """XLA's form of the fused attention stands in for cuDNN's."""
    calls = []

    def fused(*given):
        calls.append(1)
        return attend_fused(*given, implementation="xla")

    monkeypatch.setattr(tuning, "CPU", tuning.GPU._replace(rough_flops=0, fused_attention=fused, scoring_tokens=512))
    architecture = memojax.load_model(tiny.write_model(tmp_path)).architecture
    lm = random_model(
        dataclasses.replace(architecture, weight_type="bfloat16", rotary_size=architecture.head_size), "mixed"
    )
    question = list(tiny.random_windows(60)), [np.arange(1, 64)] * 60, Sampling()
    rough, tolerance = lm.score_roughly(*question)
    assert calls and 0 < np.abs(rough.margins - lm.score_tokens(*question).margins).max() < tolerance


@pytest.mark.parametrize("cause", ["memorized", "top-k", "too far off"])
def test_the_exact_pass_takes_over_where_the_rough_one_would_not_pay(rounding, monkeypatch, cause):
    texts = tiny.random_windows(20)
    if cause == "memorized":
        texts[:, 32:] = rounding.generate(texts[:, :32], 32).tokens
    if cause == "too far off":
        monkeypatch.setattr(scoring, "_MOST_TOLERANCE", 1e-6)
    question = list(texts), [np.arange(32, 64)] * 20, Sampling(top_k=5 if cause == "top-k" else None)
    scores, tolerance = rounding.score_roughly(*question)
    assert tolerance == 0 and np.array_equal(scores, rounding.score_tokens(*question))
