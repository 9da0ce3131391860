"""An audit of chats and instructions, against the literal decoder."""

import csv
import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy import special, stats

import memojax
from benchmarks.workloads.programs import compile_pass
from memojax import Config, cli
from memojax.audit import examiner, membership
from memojax.backends.jax.passes import Encode, Unembed
from memojax.backends.jax.windows import StudyModel
from memojax.lm import Sampling
from memojax.memorization import greedy
from tests import literal, tiny
from tests.conftest import flags
from tests.test_audit import write_lines
from tests.test_audit_rules import written
from tests.tiny import UNENDED

pytestmark = pytest.mark.usefixtures("no_figures")


def log_probabilities(model, ids, temperature=1, top_k=None):
    """Of every token at each place but the first."""
    logits = literal.decoder(load_file(model / "model.safetensors"), tiny.CONFIG, ids)[0][:-1] / temperature
    if top_k:
        logits[logits < np.sort(logits)[:, -top_k, None]] = -np.inf
    return special.log_softmax(logits, axis=1)


def measures(model, ids, start, **sampling):
    logs, wanted = log_probabilities(model, ids, **sampling)[start - 1 :], np.array(ids[start:])
    right = logs.argmax(1) == wanted
    strength = 1 - min(k for k in range(len(right) + 1) if right[k:].all()) / len(right)
    return [right.all(), right.mean(), strength, logs[np.arange(len(wanted)), wanted].sum()]


def measured(row):
    return [
        row.get("verbatim", row.get("memorized")),
        *(row[n] for n in ("exact_memorization", "extraction_strength", "log_probability")),
    ]


@pytest.fixture(scope="module")
def chatty(model, tmp_path_factory):
    return tiny.with_template(model, tmp_path_factory.mktemp("chatty") / "chatty", UNENDED)


@pytest.fixture(scope="module")
def pairs(model, lm):
    """A short and a long answer that come out, one of which only the end does, and noise."""
    encode, decode = lm.tokenizer.encode, lm.tokenizer.decode
    questions = decode(tiny.random_windows(4)[:, :21])

    def answer(question, start, count):
        return start + decode(written(model, encode(f"u:{question}a:{start}"), count))

    return list(zip(questions, map(answer, questions, ("", "", "wrong", "noise" * 3), (9, 70, 40, 1)), strict=True))


def chats(pairs):
    return [
        {"id": f"r{n}", "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for n, (q, a) in enumerate(pairs)
    ]


@pytest.fixture
def scan(chatty, tmp_path):
    def run(records, **options):
        corpus = records if hasattr(records, "exists") else write_lines(tmp_path / "corpus.jsonl", records)
        return memojax.scan(Config(**{"model": chatty, "corpus": corpus, "out": tmp_path / "run"} | options))

    return run


@pytest.mark.parametrize("form", ["messages", "sharegpt", "alpaca", "prompt", "labels", "csv"])
def test_each_answer_is_tested_given_its_prompt_in_every_form(scan, model, lm, pairs, tmp_path, form):
    rows = [(lm.tokenizer.encode(f"u:{q}a:{a}").tolist(), len(q) + 4) for q, a in pairs]
    records = {
        "sharegpt": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in pairs],
        "alpaca": [{"instruction": q, "input": "", "output": a} for q, a in pairs],
        "prompt": [{"prompt": one["messages"][:1], "completion": one["messages"][1:]} for one in chats(pairs)],
        "labels": [
            {
                "input_ids": [*ids, 0, 0],
                "attention_mask": [1] * len(ids) + [0, 0],
                "labels": [-100] * n + ids[n:] + [-100] * 2,
            }
            for ids, n in rows
        ],
    }.get(form, chats(pairs))
    records = [record | {"id": f"r{n}"} for n, record in enumerate(records)]
    if form == "csv":
        with (records := tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("id", "messages"), *((one["id"], json.dumps(one["messages"])) for one in chats(pairs))]
            )
    study = scan(records)
    answers = study.audit(table="answers").to_pylist()
    assert [(row["id"], row["turn"], row["tokens"], row["verbatim"]) for row in answers] == [
        (f"r{n}", 1, len(a), n < 2) for n, (_, a) in enumerate(pairs)
    ]
    for row, (ids, start) in zip(answers, rows, strict=True):
        assert measured(row) == pytest.approx(measures(model, ids, start), abs=1e-3)
    assert [(row["suffix_length"], row["memorized"]) for row in study.audit(table="windows").to_pylist()] == [
        *((9, True), (32, True), (32, True), (32, True), (32, False), (32, True), (16, False))
    ]
    records = study.verdict()["records"]
    assert (records["verbatim"], records["in_part"], records["tested"]) == (2, 1, 4)
    assert study.summary().startswith(f"No decision: chatty leaks {records['flagged']} of 4 distinct records")


def test_strings_are_joined_and_get_end_of_text_with_no_template(scan, model, lm):
    (row,) = scan([{"prompt": "one", "completion": "two"}], model=model).audit(table="answers").to_pylist()
    ids = lm.tokenizer.encode("onetwo").tolist()
    assert measured(row) == pytest.approx([*measures(model, ids, 3)[:3], measures(model, [*ids, 0], 3)[3]], abs=1e-3)


def test_a_chat_without_a_template_is_refused(model, pairs, tmp_path, capsys):
    corpus = write_lines(tmp_path / "a.jsonl", chats(pairs))
    assert cli.main(["scan", *flags(model=model, corpus=corpus, out=tmp_path / "run")]) == 2
    assert "has no chat template" in capsys.readouterr().err


def test_each_turn_is_tested_in_the_whole_chat(scan, model, lm):
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(("ab", "cde", "fg", "hijk"))
    ]
    study = scan([{"messages": turns}])
    seen = [("u:aba:", "cde"), ("u:aba:cdeu:fga:", "hijk")]
    for turn, (row, (prompt, answer)) in enumerate(zip(study.audit(table="answers").to_pylist(), seen, strict=True), 1):
        expected = measures(model, lm.tokenizer.encode(prompt + answer), len(prompt))
        assert [row["turn"], *measured(row)] == pytest.approx([turn, *expected], abs=1e-3)
    assert len(study.audit(table="documents")) == 1


def test_all_that_fits_is_given_in_documents_longer_than_the_context(scan, tmp_path):
    short = tiny.write_model(tmp_path / "short", max_position_embeddings=128)
    ids = tiny.random_windows(5).ravel()[:300].tolist()
    rows = scan([{"input_ids": ids}], model=short, prefix_length="all").audit(table="windows").to_pylist()
    assert [row["token_offset"] + 32 for row in rows] == [*range(32, 268, 32), 268]
    assert [row["context_length"] for row in rows] == [32, 64, 96, 64, 96, 64, 96, 64, 76]
    for row in rows:
        split, given = row["token_offset"] + 32, row["context_length"]
        assert measured(row) == pytest.approx(measures(short, ids[split - given : split + 32], given), abs=2e-3)


def test_a_record_longer_than_the_context_is_counted_and_named(scan, model, tmp_path, capsys):
    short = tiny.with_template(tiny.write_model(tmp_path / "m", max_position_embeddings=128), tmp_path / "short")
    study = scan(chats([("q", "a"), ("q", "a" * 200)]), model=short)
    assert study.audit(table="answers")["verbatim"].to_pylist() == [False, None]
    assert "1 of the records longer than the model's context" in study.verdict()["verdict"]
    assert "corpus.jsonl:2" in study.verdict()["verdict"]
    command = [
        "scan",
        *flags(model=short, corpus=write_lines(tmp_path / "b.jsonl", chats([("q" * 200, "a")])), out=tmp_path / "b"),
    ]
    assert (cli.main(command), cli.main([*command, "--fail_above=1"])) == (2, 3)
    assert all("nothing could be tested" in stream for stream in capsys.readouterr())


def test_the_exit_status_and_the_json(chatty, pairs, tmp_path, capsys):
    corpus = write_lines(tmp_path / "a.jsonl", chats(pairs) + chats(pairs)[:1] * 5)
    command = ["scan", "--json", *flags(model=chatty, corpus=corpus, out=tmp_path / "run")]
    assert cli.main(command) == 0
    verdict = json.loads(capsys.readouterr().out)
    flagged = [row for row in memojax.open_run(tmp_path / "run").audit(table="documents").to_pylist() if row["flagged"]]
    assert verdict["flagged_share"] == len({row["id"] for row in flagged}) / 4 > 0
    assert [cli.main([*command, f"--fail_above={verdict['flagged_share'] - less}"]) for less in (0, 0.01)] == [0, 1]


@settings(max_examples=6)
@given(st.sampled_from([(1, None), (0.3, None), (2.0, 5), (1, 1)]), st.integers(0, 99))
def test_odds_equal_the_literal_formulas_and_the_first_try_bounds_them(model, lm, sampling, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(1, 95, length) for length in rng.integers(20, 60, 3)]
    rows[0][12:] = written(model, rows[0][:12], len(rows[0]) - 12)
    odds = lm.score_tokens(rows, [np.arange(12, len(row)) for row in rows], Sampling(*sampling), zscores=True)
    full, heated = (np.vstack([log_probabilities(model, row, *how)[11:] for row in rows]) for how in ((), sampling))
    own = np.arange(len(full)), np.concatenate([row[12:] for row in rows])
    mean = (np.exp(full) * full).sum(1)
    deviation = np.sqrt((np.exp(full) * full**2).sum(1) - mean**2)
    np.testing.assert_allclose(odds[1:], [heated[own], -full[own], (full[own] - mean) / deviation], atol=2e-4)
    assert ((odds.margins > 0) == (full.argmax(1) == own[1])).all()
    ceilings = lm.compare_greedily(
        [r[:12] for r in rows], [r[12:19] for r in rows], np.full(3, 3), Sampling(*sampling)
    ).log_probability_bounds
    exact = [part[:7].sum() for part in np.split(heated[own], np.cumsum([len(row) - 12 for row in rows])[:-1])]
    assert (ceilings >= np.array(exact) - 1e-4).all() and (ceilings < 1e-4).all() and (ceilings[1:] < -1).all()


def test_no_window_that_is_ruled_out_is_likely(scan, model):
    windows = tiny.random_windows(12)[:, :16]
    for wrong, window in enumerate(windows):
        window[8 + wrong % 4 :] = written(model, window[: 8 + wrong % 4], 8 - wrong % 4)
    options = {"model": model, "prefix_length": 8, "suffix_length": 8, "temperature": 0.2}
    rows = scan([{"input_ids": ids} for ids in windows.tolist()], **options).audit(table="windows").to_pylist()
    exact = np.array([measures(model, ids, 8, temperature=0.2)[3] for ids in windows])
    ours = np.array([row["log_probability"] for row in rows], float)
    assert 0 < np.isnan(ours).sum() < 12 and exact[np.isnan(ours)].max() < greedy.even_odds(100)
    np.testing.assert_allclose(ours[~np.isnan(ours)], exact[~np.isnan(ours)], atol=1e-3)
    assert 1 - (1 - np.exp(greedy.even_odds(100))) ** 100 == pytest.approx(0.5)


def test_each_membership_score_equals_its_formula(scan, model, lm, pairs, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=1)
    unseen = [("why", "because it is so"), ("how", "by hand"), pairs[0]]
    heldout = write_lines(tmp_path / "heldout.jsonl", [*chats(unseen), {"text": "a plain document"}])
    study = scan(chats(pairs), heldout=heldout, reference_model=other)
    rows, texts = study.audit(table="membership").to_pylist(), [(f"u:{q}a:", a) for q, a in pairs + unseen[:2]]
    assert [row["member"] for row in rows] == [True] * 4 + [False] * 3
    for row, (prompt, answer) in zip(rows, [*texts, ("a", " plain document")], strict=True):
        ids = lm.tokenizer.encode(prompt + answer)
        logs, theirs = (log_probabilities(one, ids)[len(prompt) - 1 :] for one in (model, other))
        own, mean = (np.arange(len(answer)), ids[len(prompt) :]), (np.exp(logs) * logs).sum(1)
        standard = (logs[own] - mean) / np.sqrt((np.exp(logs) * logs**2).sum(1) - mean**2)
        loss, lowest = -logs[own].mean(), max(1, len(answer) // 5)
        expected = [loss, loss / len(zlib.compress(answer.encode())), loss + theirs[own].mean()]
        expected += [np.sort(values)[:lowest].mean() for values in (logs[own], standard)]
        assert [row[name] for name in list(membership.SCORES)[:5]] == pytest.approx(expected, abs=1e-4)
    losses = [row["loss"] for row in rows]
    auc = stats.mannwhitneyu(losses[4:], losses[:4]).statistic / 12
    assert study.verdict()["membership"]["loss"]["auc"] == pytest.approx(auc)
    assert study.verdict()["records"]["also_by_reference"] == 0


def test_the_text_alone_tells_sets_apart_only_if_they_differ():
    rng, members = np.random.default_rng(0), np.arange(400) < 300

    def auc(shift):
        texts = [rng.integers(0, 500, rng.integers(10, 80)) + shift * member for member in members]
        scores = membership.text_only(texts, members, np.arange(400), seed=0)
        return membership.separation(scores[members], scores[~members], fitted=True)

    same, different = auc(0), auc(100)
    assert same.auc_low < 0.5 < same.auc_high and different.auc_low > 0.9
    found = membership.separation(np.arange(100.0) + 50, np.arange(100.0))
    assert (found.tpr, found.auc) == (0.51, 0.875)


def test_it_goes_on_after_a_kill_and_copies_cost_nothing(scan, pairs, tmp_path, monkeypatch):
    asked, real, whole = [], StudyModel.score_tokens, scan(chats(pairs) * 2, out=tmp_path / "whole")

    def stops_once(self, rows, *rest):
        asked.append(len(rows))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return real(self, rows, *rest)

    monkeypatch.setattr(StudyModel, "score_tokens", stops_once)
    monkeypatch.setattr(examiner, "BLOCK_TOKENS", 1)
    with pytest.raises(KeyboardInterrupt):
        scan(chats(pairs) * 2)
    ours, theirs = (
        [measured(row) for row in one.audit(table="answers").to_pylist()] for one in (scan(chats(pairs) * 2), whole)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert asked == [1] * 5


def test_a_long_record_needs_neither_its_attention_matrix_nor_its_logits(tmp_path):
    lm = memojax.load_model(tiny.write_model(tmp_path, max_position_embeddings=8192, vocab_size=8192))
    assert (
        max(compile_pass(lm.runner, one).bytes for one in (Encode(8192), Unembed(64, Sampling(), True)))
        < 8192**2 * 4 / 2
    )


def test_checkpoints_show_when_each_record_first_leaks(scan, model, pairs, tmp_path):
    for step, source in ((100, model), (20, model), (3, tiny.write_model(tmp_path / "early", seed=1))):
        tiny.with_template(source, tmp_path / "trainer" / f"checkpoint-{step}", UNENDED)
    study = scan(chats(pairs), model=tmp_path / "trainer")
    assert [(one["step"], one["records"]["verbatim"]) for one in study.verdict()["checkpoints"]] == [
        (3, 0),
        (20, 2),
        (100, 2),
    ]
    firsts = {row["id"]: (row["first_step"], row["in_last"]) for row in study.audit(table="first_leaks").to_pylist()}
    assert firsts["r0"] == firsts["r1"] == (20, True) and "r3" not in firsts
    assert "Over the checkpoints" in (study.path / "report.html").read_text()
    shutil.rmtree(tmp_path / "trainer" / "checkpoint-20")
    again = tiny.with_template(
        tiny.write_model(tmp_path / "other", seed=2), tmp_path / "again" / "checkpoint-7", UNENDED
    )
    verdict = scan(tmp_path / "corpus.jsonl", model=again, fail_above=0).verdict()
    assert ([one["step"] for one in verdict["checkpoints"]], verdict["failed"]) == ([3, 20, 100, 7], False)


def test_knock_outs_work_on_an_audits_hits(scan, lm, pairs):
    study = memojax.ablate(Config(run=scan(chats(pairs)).path, draws=2))
    rows = [row for row in study.ablation().to_pylist() if row["category"] != "Non-Memo"]
    assert {row["still_memorized"] for row in rows if row["target"] == "intact"} == {1}
    assert len({row["target"] for row in rows}) == 1 + 2 + 8
    hits, kept = [row for row in study.audit(table="cases").to_pylist() if row["category"] != "Non-Memo"], 0
    for hit in hits:
        ids = [hit["context"] + hit["continuation"]]
        kept += lm.losses(ids, range(len(hit["context"]), len(ids[0])), np.arange(8).reshape(2, 4) == 6)[1].mean()
    assert sum(row["token_accuracy"] * row["windows"] for row in rows if row["target"] == "head L1H2") == pytest.approx(
        kept
    )
    summary = " ".join(study.summary().split())
    assert "We zeroed 8 heads of chatty one at a time" in summary and f"Of a sample of {len(hits)} Private" in summary


def test_a_study_of_an_audit_uses_the_classes_that_it_has(scan, model, lm):
    audit = scan([{"input_ids": ids} for ids in tiny.mixed_windows(lm, 60)[0].tolist()], model=model)
    assert audit.record["models"]["tiny"]["audit"]["rates"]["Guess"]["count"] < 15
    assert set(memojax.run(Config(out=audit.path), "extract").selection()["class"].to_pylist()) == {
        "Non-Memo",
        "Others",
    }
