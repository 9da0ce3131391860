"""Real windows, Pythia-70m and the published tables. Skipped without MEMOJAX_REFERENCE_DATA."""

import csv
import gzip
import itertools
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import memojax
from benchmarks.peers import baselines
from memojax import Config
from memojax.data import code
from memojax.data.table import token_rows
from memojax.model.source import find_model
from memojax.study import inputs
from memojax.study.probe import grid, metrics
from memojax.study.probe.tuning import cnn_tuning
from memojax.study.store import Store
from memojax.study.taxonomy.families import paper
from tests.conftest import study_options


@pytest.fixture(scope="module")
def expected(reference):
    return pq.read_table(reference / "windows_expected.parquet")


@pytest.fixture(scope="module")
def labelled(reference, tmp_path_factory):
    return memojax.run(Config(samples=reference / "windows.parquet", out=tmp_path_factory.mktemp("real")), "label")


@pytest.fixture(scope="module")
def trained(labelled):
    return memojax.run(Config(out=labelled.path, train_per_class=280, eval_per_class=130, epochs=3), "train")


def test_labels_and_features(labelled, expected):
    samples = labelled.samples()
    assert samples["sequence_id"].to_pylist() == expected["sequence_id"].to_pylist()
    for name, least in {"memorized": 0.997, "is_incrementing": 0.995, "is_repeating": 0.995, "category": 0.995}.items():
        assert (np.array(samples[name]) == np.array(expected[name])).mean() >= least
    for name in ("rouge_l", "rouge_3"):
        np.testing.assert_allclose(samples[name], expected[name], atol=1e-6)


def test_greedy_suffixes_of_non_memo_windows(trained, expected):
    ids = [row["sequence_id"] for row in trained.selection().to_pylist() if row["class"] == "Non-Memo"]
    theirs = dict(zip(expected["sequence_id"].to_pylist(), token_rows(expected["greedy_suffix"], 32), strict=True))
    assert (trained.greedy_suffixes(None, ids) == [theirs[id_] for id_ in ids]).all(1).mean() >= 0.98


def test_minimum_f1(trained):
    assert trained.ranking["min_f1"][0].as_py() >= 0.58


def test_shuffled_labels_score_at_chance(trained):
    store = Store(trained.path / trained.models[0] / "attention", layers=6)
    rows = store.rows(trained.selection()["sequence_id"].to_pylist())  # the training side, then the other
    rng, results = np.random.default_rng(0), []
    train_labels, eval_labels = (rng.permutation(np.arange(3 * size) % 3) for size in (280, 130))
    settings = grid.Settings(6, 3, 0, "both", cnn_tuning().kernels(), per_device=1, data_bytes=1 << 30)
    task = grid.Task("shuffled", 3, rows[:840], train_labels, rows[840:])
    grid.train_grid([task], store.read, settings, None, lambda _, result: results.append(result))
    scores = metrics.scores(metrics.tally(results[-1].log_probabilities, eval_labels))
    print(scores)
    assert scores["min_f1"] < 0.38
    assert scores["mean_recall"] == pytest.approx(1 / 3, abs=0.05)


def test_the_grid_shares_its_windows(labelled, tmp_path):
    sizes = {"train_per_class": 96, "eval_per_class": 48, "duplicate_thresholds": (2, 5, 10)}
    samples = labelled.path / labelled.models[0] / "samples.parquet"
    (plan,) = memojax.plan(Config(samples=samples, taxonomies="paper", out=tmp_path, **sizes)).models
    assert plan.exact
    assert plan.windows_unshared >= 6 * plan.windows


def test_the_54_names(reference):
    with (reference / "paper" / "taxonomies.csv").open() as file:
        assert sorted(row["tax_name"] for row in csv.DictReader(file)) == sorted(t.name for t in paper((5, 50, 1000)))


def test_the_builtin_code_detector(reference):
    rows = list(map(json.loads, (reference / "code_labels.jsonl").read_text().splitlines()))
    assert (code.builtin([row["text"] for row in rows]) == [row["is_code"] for row in rows]).mean() >= 0.88


def test_duplicate_counts_over_the_corpus_are_the_tables(reference):
    table, path = pq.read_table(reference / "windows.parquet"), str(reference / "corpus.jsonl.gz")
    source = find_model("EleutherAI/pythia-70m-deduped")
    counted = inputs.read_table(study_options(samples=reference / "windows.parquet", corpus=path), source).samples
    assert counted.columns["sequence_duplicates"].tolist() == table["sequence_duplicates"].to_pylist()


def test_a_samples_interval_holds_the_exhaustive_rate(reference, tmp_path, no_figures, monkeypatch):
    # Each seed would rank the text's secrets among new decoys, which takes long and has no part in the rate.
    monkeypatch.setattr("memojax.audit.exposure._lineup", lambda *arguments: None)
    with gzip.open(reference / "corpus.jsonl.gz") as file:
        (tmp_path / "first.jsonl").write_bytes(b"".join(itertools.islice(file, 2000)))

    def rate(out, **options):
        study = memojax.scan(Config(corpus=tmp_path / "first.jsonl", out=out, **options))
        return study.record["models"][study.models[0]]["audit"]["rates"]["memorized"]

    whole, samples = rate(tmp_path / "whole"), []
    for seed in range(20):
        # With the exhaustive audit's journal, no window is decoded twice.
        shutil.copytree(tmp_path / "whole" / ".memojax", tmp_path / str(seed) / ".memojax")
        samples.append(rate(tmp_path / str(seed), sample=500, seed=seed))
    covered = sum(one["low"] <= whole["share"] <= one["high"] for one in samples)
    print(whole, covered)
    assert covered >= 17
    assert len({one["share"] for one in samples}) > 3


def test_an_audit_with_gpt_neo_finds_what_generate_does(reference, tmp_path, no_figures):
    name = "EleutherAI/gpt-neo-125m"
    with gzip.open(reference / "corpus.jsonl.gz") as file:
        (tmp_path / "some.jsonl").write_bytes(b"".join(lines := list(itertools.islice(file, 0, None, 40))))
    study = memojax.scan(Config(model=name, corpus=tmp_path / "some.jsonl", sample=128, out=tmp_path / "run"))
    rows = [
        row for row in study.audit(table="windows").to_pylist() if row["prefix_length"] + row["suffix_length"] == 64
    ]
    texts = [json.loads(lines[int(row["file"].rpartition(":")[2]) - 1])["text"] for row in rows]
    documents = find_model(name).tokenizer.encode(texts)
    windows = np.array([ids[row["token_offset"] :][:64] for ids, row in zip(documents, rows, strict=True)])
    expected = (baselines.generate(baselines.causal_model(name), windows, 64) == windows[:, 32:]).all(1)
    print(len(rows), expected.sum())
    assert [row["memorized"] for row in rows] == expected.tolist() and expected.any()
