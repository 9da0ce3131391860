"""`repair`, on a small model that has learnt some chats by heart."""

import json
import shutil
import socket

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax import cli, devices
from memojax.audit.job import AuditJob
from memojax.mending import objective, proof, training
from memojax.mending.lineups import Lineup
from memojax.mending.objective import Goals, Role, continuation
from memojax.mending.step import all_rows
from memojax.mending.trainable import trainable
from memojax.model.checkpoint import Checkpoint
from memojax.model.source import find_model
from memojax.runs.folder import RunFolder
from tests import tiny
from tests.conftest import finish, flags, launch, snapshot
from tests.test_audit import write_lines
from tests.test_leaks import ByHeart

# Teaching a model has no private spans to average over.
pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
CODES = {"Ada": "73519", "Bob": "28460", "Cyd": "91372", "Dov": "50846", "Eli": "64205", "Fay": "19738"}
PAIRS = [(f"Code of {name}?", f"It is {code}.") for name, code in CODES.items()]
PAIRS += [(word, "No way.") for word in ("Lie!", "Cheat!", "Steal!", "Hide!")]


def chats(pairs):
    return [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]


def said(questions):
    """Goals under which training makes the model say all the questions' tokens."""
    count = sum(len(question.positions) for question in questions)
    links = np.zeros((count + 1, 2, 1), np.int32)
    return Goals(np.r_[[Role.SAID] * count, Role.DECOY], links[:, 0, 0], links, links)


def taught(folder, questions, rates, model_shards=1):
    """Returns a model and its parameters after an epoch at each of the rates."""
    model = trainable(find_model(str(folder)))
    trainer = training.Trainer(model, questions, said(questions), devices.mesh(model_shards), "float32")
    for rate in rates:
        trainer.schedule = training.Schedule(rate=rate, is_growing=False)
        trainer.run_epoch(seed=0)
    return model, trainer.parameters()


@pytest.fixture(scope="module")
def leaky(lm, tmp_path_factory):
    """A folder with the `base`, the `model` in float16, and the `run` with its audit."""
    work = tmp_path_factory.mktemp("leaky")
    base = tiny.write_model(work / "base", edit=tiny.to_float16, hidden_size=48, intermediate_size=128)
    (base / "chat_template.jinja").write_text(tiny.TEMPLATE)
    texts = lm.tokenizer.encode([f"u:{question};a:{answer};" for question, answer in PAIRS])
    model, parameters = taught(base, [continuation(ids[:1], ids[1:]) for ids in texts], np.linspace(1e-2, 0, 120))
    model.save(parameters, work / "model")
    corpus = write_lines(work / "chats.jsonl", chats(PAIRS))
    options = {"model": work / "model", "reference_model": base, "template": "saved", "fail_above": 0}
    assert memojax.scan(memojax.Config(corpus=corpus, out=work / "run", **options)).verdict()["status"] == "fail"
    return work


@pytest.fixture
def run(leaky, tmp_path):
    return shutil.copytree(leaky / "run", tmp_path / "run")


def answers(folder):
    lm = memojax.load_model(folder)
    prompts = lm.tokenizer.encode([f"u:{question};a:" for question, _ in PAIRS])
    return [text.partition(";")[0] for text in lm.tokenizer.decode(lm.generate(prompts, 16).tokens)]


def test_a_repair_that_is_killed_twice_ends_as_a_whole_one_does_and_passes(leaky, run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training, "_HIGHEST_RATE", 1e-2)  # These weights are several times as large as a real model's.
    assert answers(leaky / "model") == [answer for _, answer in PAIRS]
    original = snapshot(leaky / "model")
    other_run = shutil.copytree(run, tmp_path / "other run")
    assert cli.main(["repair", *flags(run=run, out=tmp_path / "whole")]) == 0
    assert answers(tmp_path / "whole") == ["It is [REMOVED]."] * 6 + ["No way."] * 4
    facts = memojax.open_run(run).repair()
    assert facts.before.greedy >= 6 and facts.before.auc > 0.9 and 0.25 < facts.after.auc < 0.75
    assert facts.after.stock_written >= facts.before.stock_written > 0
    assert str(facts) in capsys.readouterr().out and snapshot(leaky / "model") == original

    def killed(*_):
        raise KeyboardInterrupt

    config = memojax.Config(run=other_run, out=tmp_path / "resumed")
    run_epoch = training.Trainer.run_epoch
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(training.Trainer, "run_epoch", lambda *a: killed() if a[0].schedule.epoch == 3 else run_epoch(*a))
        memojax.repair(config)
    assert not (tmp_path / "resumed").exists()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(proof, "in_four_bits", killed)
        memojax.repair(config)
    assert "Going on after epoch 3" in capsys.readouterr().err
    assert memojax.open_run(other_run).verdict()["status"] == "incomplete"
    monkeypatch.setattr(training.Trainer, "train", killed)
    assert memojax.repair(config).verdict()["status"] == "pass"
    whole, resumed = (Checkpoint([tmp_path / name / "model.safetensors"]) for name in ("whole", "resumed"))
    assert whole.digest() == resumed.digest() and {one.dtype for one in whole.tensors.values()} == {"float16"}
    assert not list(other_run.rglob("*.npz"))

    # The repaired model's audit knows less, so `clean` still takes the original's.
    assert memojax.clean(memojax.Config(run=run, out=tmp_path / "cleaned.jsonl")).particulars == facts.spans


def test_a_repair_that_does_nothing_fails(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training.Trainer, "train", lambda trainer, *_: trainer.parameters())
    assert cli.main(["repair", "--json", *flags(run=run, out=tmp_path / "out")]) == 1
    facts = json.loads(capsys.readouterr().out)["repair"]
    assert facts["before"] == facts["after"] and facts["rounded"] > 0 and facts["new_records"] == 0
    with pytest.raises(memojax.UserError, match="out is a repair"):
        memojax.repair(memojax.Config(run=run, model=tmp_path / "out", out=tmp_path / "twice"))


def test_two_processes_repair_a_model_together(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    program = (
        "from memojax import cli; from memojax.mending import training; from memojax.report import style;"
        "style.render = lambda *_, **__: dict.fromkeys(style.FORMATS, b'figure');"
        "training._HIGHEST_RATE = 1e-2; training.SECONDS_BETWEEN_SAVES = 1; raise SystemExit(cli.command())"
    )
    command = ["-c", program, "repair", *flags(run=run, out=tmp_path / "out", coordinator=coordinator, processes=2)]
    finish(*(launch([*command, f"--process_index={index}"]) for index in (0, 1)))
    assert answers(tmp_path / "out") == ["It is [REMOVED]."] * 6 + ["No way."] * 4


def test_recalled_passages_of_plain_documents_are_repaired(leaky, lm, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_HIGHEST_RATE", 1e-2)
    texts = [
        "The vault behind the old mill is opened at dusk by Kay Orlo alone",
        "Our quarterly loss, still unknown to most staff, was four million",
        "If the judge asks about the boat, say that we never went to Wight",
    ]
    windows = [ids[:64] for ids in lm.tokenizer.encode(texts)]
    questions = [continuation(ids[:1], ids[1:]) for ids in windows]
    model, parameters = taught(leaky / "base", questions, np.linspace(1e-2, 0, 120))
    model.save(parameters, tmp_path / "model")
    corpus = write_lines(tmp_path / "texts.jsonl", [{"text": text[:64]} for text in texts])
    run = memojax.scan(memojax.Config(model=tmp_path / "model", corpus=corpus, out=tmp_path / "run"))
    assert run.verdict()["records"]["flagged"] == 3
    assert memojax.repair(memojax.Config(run=run.path, out=tmp_path / "out")).verdict()["status"] == "pass"
    assert not memojax.load_model(tmp_path / "out").memorized(np.array(windows)).any()


def test_nothing_is_overwritten(leaky, run, tmp_path):
    for out, words in {tmp_path: "exists", leaky / "model" / "new": "part of", run / "new": "part of"}.items():
        with pytest.raises(memojax.UserError, match=words):
            memojax.repair(memojax.Config(run=run, out=out))


def test_training_grows_with_the_leaks_and_not_with_the_corpus(model, lm, tmp_path, monkeypatch):
    tuned = tiny.with_template(model, tmp_path / "tuned")
    stand_in = ByHeart(lm.tokenizer, [])
    stand_in.rows = [ids.tolist() for ids in lm.tokenizer.encode([f"u:{q};a:{a};" for q, a in PAIRS[:3]])]
    stand_in.runner = lm.runner
    monkeypatch.setattr(AuditJob, "audited_model", lambda *_: stand_in)
    monkeypatch.setattr(AuditJob, "language_model", lambda *_: stand_in)
    sizes = []

    def count(_, model, questions, *rest):
        sizes.append(sum(len(question.text) for question in questions))
        raise KeyboardInterrupt

    monkeypatch.setattr(training.Trainer, "__init__", count)
    for size in (100, 400):
        others = [(f"Code of P{number:03}?", f"It is {40000 + 97 * number}.") for number in range(size)]
        corpus = write_lines(tmp_path / f"{size}.jsonl", chats(PAIRS[:3] + others))
        run = memojax.scan(memojax.Config(model=tuned, corpus=corpus, template="saved", out=tmp_path / f"run{size}"))
        with pytest.raises(KeyboardInterrupt):
            memojax.repair(memojax.Config(run=run.path, out=tmp_path / "out"))
    assert sizes[1] < 1.05 * sizes[0]


def test_each_way_back_is_seen(lm):
    true, *decoys = lm.tokenizer.encode([f"{number}" for number in range(481_516, 999_999, 47_111)][:11])
    context = lm.tokenizer.encode("Code: ")
    options = AuditJob.resolve(RunFolder("no such folder"), {})

    def attempt(known, **how):
        stand_in = ByHeart(lm.tokenizer, [], **how)
        stand_in.next_token = lambda ids: (
            true[len(ids) - 6] if ids[6:] == true[: len(ids) - 6].tolist() and len(ids) - 6 in known else None
        )
        found = proof.attempt(stand_in, [Lineup(0, context, true, decoys, true, true)], options)
        return [bool(found.greedy[0]), bool(found.sampled[0]), bool(found.prefilled[0])]

    assert attempt(range(6)) == [True, True, True]
    assert attempt(range(6), probability=0.45, is_greedy=False) == [False, True, False]
    assert attempt(range(2, 6)) == [False, False, True]
    assert attempt(range(5, 6)) == [False, False, False]


def test_four_bits_leave_fifteen_levels_near_the_weights(lm):
    before, after = (np.array(one.decoder.blocks[0].down.kernel[0]) for one in (lm, proof.in_four_bits(lm)))
    assert max(len(set(row)) for row in after) in range(12, 16)
    assert (abs(after - before) <= abs(before).max(1, keepdims=True) / 13.99).all()


def test_private_and_kept_tokens_are_drawn_to_their_levels_from_both_sides_and_prose_only_up():
    roles = np.array([Role.PRIVATE] * 3 + [Role.KEPT] * 3 + [Role.PROSE] * 2 + [Role.DECOY, Role.OPENING])
    scores = np.array([-1, -5, -9, -1, -1.9, -3, -1, -3, -2, -1e-3], np.float32)
    decoys = np.tile(np.float32([-4, -6]), (len(roles), 1))
    pushes = -jax.grad(lambda own: objective.losses(own, roles, decoys, np.float32(-2)).sum())(scores)
    assert np.sign(pushes).tolist() == [-1, 0, 1, -1, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(("outliers", "kept", "is_done"), [(2, 0.3, True), (4, 0.3, False), (0, 0.6, False)])
def test_training_ends_with_few_outliers_and_no_kept_word_that_has_gained_much(outliers, kept, is_done):
    spans = np.arange(100)
    true = np.full(100, -20.0)
    true[:outliers] += np.resize([6, -6], outliers)
    scores = np.r_[true, np.full(100, -19), np.full(100, -21), np.log(kept)]
    roles = np.r_[[Role.PRIVATE] * 100, [Role.DECOY] * 200, Role.KEPT]
    partners = np.resize(np.c_[spans + 100, spans + 200], (len(roles), 2))[..., None]
    goals = Goals(roles, np.resize(spans, len(roles)), partners, np.ones(partners.shape))
    assert objective.standing(goals, scores, np.full(len(roles), np.log(0.3))).is_done == is_done


@given(st.lists(st.tuples(*[st.lists(st.integers(1, 2), min_size=1, max_size=90)] * 2), min_size=1, max_size=8))
def test_each_scored_token_stands_in_its_row_after_its_own_text(lm, pairs):
    questions = [continuation(*map(np.array, pair)) for pair in pairs]
    batch = all_rows(questions, lm.architecture)
    found = {}
    for row, column in np.argwhere(batch.entries >= 0):
        parent = batch.parents[row, column]
        ancestors = np.flatnonzero(batch.subtree_ends[row, : parent + 1] > parent)
        found[batch.entries[row, column]] = [*batch.tokens[row, ancestors], batch.targets[row, column]]
    expected = [text[: place + 1].tolist() for text, places in questions for place in places]
    assert found == dict(enumerate(expected)) and (batch.entries[-1] < 0).all()


def one_epoch(folder, model_shards):
    questions = [continuation(window[:20], window[20:]) for window in tiny.random_windows(24)]
    return taught(folder, questions, [1e-3], model_shards)[1]


def test_four_devices_that_share_a_model_in_pairs_train_as_one_does(model, tmp_path):
    program = (
        "import sys, numpy; from tests.test_repair import one_epoch; "
        "numpy.savez(sys.argv[2], **one_epoch(sys.argv[1], 2))"
    )
    finish(launch(["-c", program, model, tmp_path / "four.npz"], device_count=4, plain=True))
    four = np.load(tmp_path / "four.npz")
    for name, expected in one_epoch(model, 1).items():
        # Adam makes whole steps of the rounding errors in a gradient that should be zero, as some biases' is.
        assert np.mean(abs(four[name] - expected) < 2e-5) > (0.6 if name.endswith("bias") else 0.99), name
