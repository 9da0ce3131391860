import collections
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memojax
from memojax import Config
from memojax.runs.folder import RunFolder
from memojax.shapes import PAPER
from memojax.study import controls, findings, training
from memojax.study.contents import read_contents
from memojax.study.probe import baselines
from memojax.study.probe.triangle import unpack
from memojax.study.replicate import Side
from tests import tiny
from tests.conftest import SMALL, snapshot
from tests.test_study import min_f1

CHEAP = ["attention", "probe", "tokens", "tokens and attention"]


def with_source(table, path, sources):
    pq.write_table(pq.read_table(table).append_column("source", pa.array(sources)), path)
    return path


def test_repeats_are_the_studies_of_the_next_seeds_pooled(study, copy, model, table, tmp_path):
    repeated = memojax.run(Config(out=copy, repeats=2), "train")
    second = memojax.run(Config(model=model, samples=table, out=tmp_path / "b", seed=1, **SMALL), "train")
    assert repeated.selection(repeat=1) == second.selection() != study.selection()
    assert repeated.predictions(repeat=1)["predicted"] == second.predictions()["predicted"]
    (row,), each = repeated.ranking.to_pylist(), [one.predictions().to_pylist() for one in (study, second)]
    assert (row["repeats"], row["min_f1"]) == (2, pytest.approx(min_f1(each[0] + each[1])))
    assert row["min_f1_seed_sd"] == pytest.approx(np.std(list(map(min_f1, each)), ddof=1))
    by_max = [one for one in each[0] + each[1] if one["variant"].startswith("max")]
    assert row["min_f1_max_pooling"] == pytest.approx(min_f1(by_max))
    pooled = {one["control"]: one for one in repeated.controls().to_pylist()}
    for name in CHEAP:
        each = [one.predictions(control=name).to_pylist() for one in (study, second)]
        assert (pooled[name]["repeats"], pooled[name]["min_f1"]) == (2, pytest.approx(min_f1(each[0] + each[1])))
    assert row["probe_min_f1"] == pooled["probe"]["min_f1"]


def test_the_controls(study, model, table, tmp_path):
    samples = with_source(table, tmp_path / "t.parquet", ["a", "b", "c"] * 80)
    config = Config(model=model, samples=samples, out=tmp_path / "run", controls=True, **SMALL)
    controlled = memojax.run(config, "localize")
    scores = {row["control"]: row["min_f1"] for row in controlled.controls().to_pylist()}
    slow = ["loss", "repetition pattern", "shuffled labels", "probe with shuffled labels"]
    assert list(scores) == [*CHEAP, "source", *slow]
    assert (scores["attention"], scores["source"]) == (study.ranking["min_f1"][0].as_py(), 1)
    assert max(scores["shuffled labels"], scores["probe with shuffled labels"]) < 0.4
    assert {name: min_f1(controlled.predictions(control=name).to_pylist()) for name in scores} == pytest.approx(scores)
    assert "control fails" not in " ".join(controlled.summary().split())
    assert len({controlled.delta(control=kind).tobytes() for kind in ("", "plain", "random")}) == 3
    before = snapshot(controlled.path)
    memojax.run(Config(out=controlled.path), "localize")
    assert snapshot(controlled.path) == before


def test_every_study_has_the_cheap_controls_and_its_first_finding_names_one_that_does_as_well(study):
    scores = {row["control"]: row for row in study.controls().to_pylist()}
    assert list(scores) == CHEAP
    assert scores[CHEAP[3]]["gain"] == pytest.approx(scores[CHEAP[3]]["min_f1"] - scores["tokens"]["min_f1"])
    contents = read_contents(RunFolder(study.path))
    attention, probe, tokens, together = contents.models[0].controls
    probe |= {name: 0.3 for name in probe if name.startswith("min_f1")}
    attention |= {"min_f1": 0.6, "min_f1_low": 0.5, "min_f1_last_epoch": 0.8, "min_f1_last_epoch_low": 0.7}
    for score, is_named in ((0.71, True), (0.69, False)):
        tokens |= {"min_f1": score, "min_f1_last_epoch": score}
        first = next(findings.findings(contents))
        assert (f"{score:.3f} from the tokens alone, against 0.800 from attention" in first) == is_named
    tokens["min_f1"] = 0.85
    assert "by the CNNs in the last epoch" in next(findings.findings(contents))
    for low, said in ((0.01, "attention holds something"), (0, "no sign that attention holds more")):
        together["gain_low"] = low
        assert said in list(findings.findings(contents))[1]
    probe |= {"min_f1": 0.95, "min_f1_low": 0.9}
    assert "as well without attention" not in next(findings.findings(contents))  # The probe does better.
    for row in (attention, probe, tokens):
        row |= {name: 0.3 for name in row if name.startswith("min_f1")}
    assert "as well without attention" not in next(findings.findings(contents))  # Neither beats chance.


def test_the_tokens_give_away_a_vocabulary_and_a_copy_but_not_labels_that_chance_dealt():
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    windows = rng.integers(100, 5000, (600, 64))
    windows[labels == 1, 32:] = windows[labels == 1, :32]
    windows[labels == 2, ::4] = rng.integers(0, 40, (200, 16))

    def accuracy(truth):
        found = baselines.from_features(baselines.token_features(windows, 32), truth[:400])
        return (found[0, 0].argmax(1) == truth[400:]).mean()

    assert accuracy(labels) > 0.95
    assert accuracy(rng.permutation(labels)) < 0.43


def test_the_loss_tells_a_middle_class_from_both_ends():
    labels = np.arange(300) % 3
    losses = np.random.default_rng(0).exponential(np.array([1, 0.01, 100])[labels, None], (300, 63))
    found = baselines.from_features(baselines.loss_features(losses, 32), labels[:200])
    assert (found[0, 0].argmax(1) == labels[200:]).all()


def test_a_planted_leak_fails_the_shuffled_control(model, table, tmp_path, monkeypatch):
    def trains_on_the_evaluation_side(taxonomy, done, selections, store, real=training.task):
        task, labels = real(taxonomy, done, selections, store), selections.side(taxonomy, "eval").labels
        return task._replace(train_rows=np.tile(task.eval_rows, 10), train_labels=np.tile(labels, 10))

    monkeypatch.setattr(training, "task", trains_on_the_evaluation_side)
    config = Config(model=model, samples=table, out=tmp_path, controls=True, **SMALL | {"epochs": 4})
    leaky = memojax.run(config, "train")
    assert [row["leak"] for row in leaky.controls().to_pylist() if row["control"] == "shuffled labels"] == [1]
    assert "The shuffled-label control fails" in " ".join(leaky.summary().split())


def test_text_that_stands_on_both_sides_gets_one_shuffled_label():
    windows = tiny.random_windows(60)
    windows[30:40, :40] = windows[:10, 24:]
    store = types.SimpleNamespace(windows=windows, rows=np.array, shape=PAPER)
    sides = [Side(list(range(start, start + 30)), np.arange(30) % 3) for start in (0, 30)]
    labels = np.array(list(controls._random_labels(store, sides, seed=0).values()))
    assert (labels[30:40] == labels[:10]).all()
    assert np.bincount(labels[:30]).tolist() == [10, 10, 10]
    assert (labels[:30] != sides[0].labels).any()


def test_the_repetition_pattern_is_all_that_its_classifier_sees():
    windows = np.random.default_rng(0).integers(0, 9, (2, 64))
    cells = baselines.repetition_cells(windows)
    assert (unpack(cells)[1, 0, 0] == np.tril(windows[1, :, None] == windows[1])).all()
    assert (cells == baselines.repetition_cells(100 - windows)).all()


def test_match_on_gives_each_class_as_many_of_each_source(model, table, tmp_path):
    sources = np.where(np.random.default_rng(0).random(240) < np.tile([0.3, 0.5, 0.7], 80), "web", "code")
    samples = with_source(table, tmp_path / "t.parquet", sources)
    study = memojax.run(Config(model=model, samples=samples, out=tmp_path / "r", match_on="source", **SMALL), "extract")
    mixes = collections.defaultdict(list)
    for row in study.selection().to_pylist():
        mixes[row["side"], row["class"]].append(sources[row["sequence_id"] - 1000])
    for side, size in (("train", 24), ("eval", 12)):
        (mix,) = {tuple(sorted(mixes[side, name])) for name in ("Non-Memo", "Guess", "Others")}
        assert (len(mix), set(mix)) == (size, {"web", "code"})
