import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax import Config, UserError
from memojax.data import corpus as corpus_module
from memojax.data import listing
from memojax.data.corpus import Corpus
from memojax.data.examples import Document
from memojax.data.table import token_rows
from tests import tiny


def make_corpus(texts, lm):
    return Corpus((Document(str(index), text) for index, text in enumerate(texts)), lm.tokenizer)


@given(st.lists(st.tuples(st.text("ab ", min_size=1, max_size=3), st.integers(0, 70)), min_size=1, max_size=4))
def test_duplicates_equal_a_literal_count_across_pieces_and_segments(lm, repeats):
    texts = [unit * times + "a" * 20 for unit, times in repeats]
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("_SEGMENT", 50), ("_PIECE", 10), ("_BATCH", 40)):
            patch.setattr(corpus_module, name, size)
        with make_corpus(texts, lm) as corpus:
            windows = corpus.windows(corpus.positions(5, 64), 64)
            counts = corpus.duplicates(windows[:, 32:])
    expected = [text[start : start + 64] for text in texts for start in range(0, len(text) - 63, 5)]
    assert lm.tokenizer.decode(windows) == expected
    assert counts.tolist() == [sum(t.startswith(w[32:], i) for t in texts for i in range(len(t))) for w in expected]


def test_the_default_corpus_has_the_standard_library_and_licences():
    files = listing.own_installation()
    assert any(path.name == "argparse.py" for path in files)
    assert any(path.name.startswith("LICENSE") for path in files)
    assert sum(path.stat().st_size for path in files) < 60e6


@pytest.fixture(scope="module")
def planted(lm, tmp_path_factory):
    """A corpus of 1,500 one-window documents, the first memorized one of which stands three times."""
    windows, memorized = tiny.mixed_windows(lm, 1500)
    texts = lm.tokenizer.decode(np.vstack([windows, windows[[1, 1]]]))
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path, texts, {text for text, hit in zip(texts, memorized, strict=False) if hit}


def test_scan_stops_when_it_has_enough_and_a_study_goes_on_from_it(model, planted, tmp_path):
    path, texts, memorized = planted
    options = {"taxonomies": "Non-Memo, Others", "train_per_class": 10, "eval_per_class": 5}
    study = memojax.search(Config(model=model, corpus=path, out=tmp_path, **options))
    rows = study.samples().to_pylist()
    assert 30 <= len(rows) <= study.record["models"]["tiny"]["input"]["counts"]["windows tried"] < 500
    for row in rows:
        assert row["memorized"] == (row["text"] in memorized)
        assert row["sequence_duplicates"] == sum(text.count(row["text"][32:]) > 0 for text in texts)
        assert texts[int(row["source"].rpartition(":")[2]) - 1] == row["text"]
    assert "not rates of memorization" in study.summary()
    assert len(memojax.run(Config(out=tmp_path, **options), "extract").selection()) == 30


def test_finding_nothing_is_a_result_for_scan_and_an_error_for_a_study(model, lm, tmp_path):
    (tmp_path / "a.txt").write_text("".join(lm.tokenizer.decode(tiny.random_windows(20))))
    config = Config(model=model, corpus=tmp_path / "a.txt", out=tmp_path / "run")
    assert set(memojax.search(config).samples()["category"].to_pylist()) == {"Non-Memo"}
    with pytest.raises(UserError, match="class Guess is too small: it has 0 windows"):
        memojax.run(config)


def test_with_samples_the_corpus_gives_the_duplicates(model, lm, planted, tmp_path):
    windows = np.vstack([*lm.tokenizer.encode(planted[1][:2]), np.full(64, 5)])
    np.save(tmp_path / "a.npy", windows)
    samples = memojax.run(
        Config(model=model, samples=tmp_path / "a.npy", corpus=planted[0], out=tmp_path / "r"), "label"
    ).samples()
    assert (token_rows(samples["tokens"]) == windows).all()
    assert samples["sequence_duplicates"].to_pylist() == [1, 3, 1]
