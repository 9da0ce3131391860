import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import memojax
from memojax import Config, UserError
from memojax.backends.jax.model import JaxModel
from memojax.lm import Sampling
from memojax.memorization import greedy
from memojax.runs import journal
from tests import tiny


def continued(lm, prefix, suffixes):
    """A text of which every window at a stride of 32 is memorized."""
    tokens = np.asarray(prefix)
    for _ in range(suffixes):
        tokens = np.r_[tokens, lm.greedy([tokens[-32:]])[0]]
    return tokens


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def documents(lm):
    """A passage of three windows behind 64 other tokens; one window, twice; a near miss; too short; and noise."""
    noise = tiny.random_windows(30, seed=5)
    once, near = continued(lm, noise[1, :32], 1), continued(lm, noise[2, :32], 1)
    near[-2:] = near[-2:] % 94 + 1
    long = np.r_[noise[3], continued(lm, noise[0, :32], 3), noise[4, :10]]
    return [long, once, once, near, noise[5, :63], *noise[6:]]


@pytest.fixture(scope="module")
def corpus(lm, documents, tmp_path_factory):
    records = [{"text": text} for text in lm.tokenizer.decode(documents)]
    return write_lines(tmp_path_factory.mktemp("audit") / "corpus.jsonl", records)


@pytest.fixture(scope="module")
def audited(model, corpus):
    return memojax.scan(Config(model=model, corpus=corpus, out=corpus.parent / "run"))


@pytest.fixture
def scan(model, tmp_path, no_figures):
    return lambda **options: memojax.scan(Config(**{"model": model, "out": tmp_path / "run"} | options))


def facts(study):
    return study.record["models"][study.models[0]]["audit"]


@settings(max_examples=10)
@given(st.lists(st.sets(st.integers(32, 63), max_size=5), min_size=6, max_size=6))
def test_matches_counts_what_whole_decoding_gets_right(lm, mistakes):
    windows = tiny.random_windows(6)
    windows[:, 32:] = lm.greedy(windows[:, :32])
    for window, places in zip(windows, mistakes, strict=True):
        window[list(places)] += 1
    comparison = lm.compare_greedily(*np.hsplit(windows, 2), np.full(6, 3), Sampling())
    assert greedy.matches(comparison, np.full(6, 32)).tolist() == [
        32 - len(one) if len(one) <= 3 else -1 for one in mistakes
    ]


def test_every_window_is_tested_and_hits_are_merged_longest_first(audited, lm, documents, corpus):
    found = facts(audited)
    assert (found["windows"], found["tested"], found["rates"]["memorized"]["count"]) == (34, 34, 5)
    assert found["rates"]["Guess"]["count"] + found["rates"]["Recall"]["count"] == 5
    assert [(band["duplicates"], band["rates"]["memorized"]["count"]) for band in found["by_duplicates"]][:2] == [
        ("1", 3),
        ("2", 2),
    ]
    passages = audited.audit().to_pylist()
    assert [(p["file"], p["offset"], p["length"]) for p in passages] == [
        (f"{corpus}:{line}", offset, length) for line, offset, length in ((1, 64, 128), (2, 0, 64), (3, 0, 64))
    ]
    assert passages[0]["text"] == lm.tokenizer.decode([documents[0][64:192]])[0]
    assert [(row["file"], row["matches"]) for row in audited.audit(table="near_misses").to_pylist()] == [
        (f"{corpus}:4", 30)
    ]
    assert audited.audit(table="documents").to_pylist()[0]["share"] == 3 / 6
    assert len(audited.samples()) == 33


def test_the_summary_says_what_was_not_tested(audited, documents):
    tokens = sum(map(len, documents))
    assert (facts(audited)["tokens"], facts(audited)["tokens_tested"]) == (tokens, 33 * 32 + 10)
    assert "1 of its 29 documents (63 tokens) are shorter than a window" in " ".join(audited.summary().split())


def test_offsets_count_characters_and_not_bytes(scan, lm, documents, tmp_path):
    passage = lm.tokenizer.decode([documents[1]])[0]
    (tmp_path / "a.txt").write_text("é€" * 32 + passage, encoding="utf-8")
    (row,) = scan(corpus=tmp_path / "a.txt").audit().to_pylist()
    assert (row["token_offset"], row["offset"], row["text"]) == (160, 64, passage)


def test_finding_nothing_is_a_success(model, tmp_path):
    np.save(tmp_path / "a.npy", tiny.random_windows(5))
    study = memojax.scan(Config(model=model, corpus=tmp_path / "a.npy", out=tmp_path / "run"))
    assert (len(study.audit()), len(study.audit(table="near_misses"))) == (0, 0)
    assert "has memorized 0, or 0%" in (study.path / "report.html").read_text()


def test_a_sample_is_part_of_the_whole_and_has_an_interval(scan, audited, corpus):
    study = scan(corpus=corpus, sample=20)
    rows, rate = study.audit(table="windows").to_pylist(), facts(study)["rates"]["memorized"]
    assert len({row["sequence_id"] for row in rows}) == 20
    whole = {row["sequence_id"]: row for row in audited.audit(table="windows").to_pylist()}
    assert all(row == pytest.approx(whole[row["sequence_id"]], abs=1e-4) for row in rows)
    assert rate["low"] < rate["share"] < rate["high"]
    assert facts(audited)["rates"]["memorized"]["low"] is None


@pytest.mark.parametrize("form", ["field", "ids", "parquet", "json", "csv", "chat"])
def test_the_model_sees_the_same_tokens_in_every_form(scan, audited, model, lm, documents, tmp_path, form):
    texts, path = lm.tokenizer.decode(documents), tmp_path / "a.jsonl"
    if form == "field":
        options = {"corpus": write_lines(path, [{"text": "no", "body": text} for text in texts]), "text_field": "body"}
    elif form == "ids":
        options = {"corpus": write_lines(path, [{"input_ids": ids.tolist()} for ids in documents])}
    elif form == "json":
        options = {"corpus": write_lines(tmp_path / "a.json", [{"text": text} for text in texts])}
    elif form == "csv":
        (tmp_path / "folder").mkdir()
        pyarrow.csv.write_csv(pa.table({"body": texts}), tmp_path / "folder" / "a.csv")
        with pytest.raises(UserError, match="--text_field names another"):
            scan(corpus=tmp_path / "folder")
        options = {"corpus": tmp_path / "folder", "text_field": "body"}
    elif form == "parquet":
        pq.write_table(pa.table({"Text": texts}), tmp_path / "a.parquet")
        options = {"corpus": tmp_path / "a.parquet"}
    else:
        chatty = shutil.copytree(model, tmp_path / "chatty")
        (chatty / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}")
        write_lines(path, [{"messages": [{"role": text[:5], "content": text[5:]}]} for text in texts])
        with pytest.raises(UserError, match="has no chat template"):
            scan(corpus=path)
        options = {"corpus": path, "model": chatty, "chat_template": True}
    ours, expected = (one.audit(table="windows").drop_columns("file") for one in (scan(**options), audited))
    assert ours.to_pylist() == expected.to_pylist()


def test_other_lengths(scan, lm, tmp_path):
    tokens = tiny.random_windows(2)[:, :20]
    for position in range(12, 20):
        tokens[0, position] = lm.logits(tokens)[0, position - 1, 1:].argmax() + 1
    np.save(tmp_path / "a.npy", tokens)
    study = scan(corpus=tmp_path / "a.npy", prefix_length=12, suffix_length=8)
    assert study.audit(table="windows")["memorized"].to_pylist() == [True, False]


def test_a_reference_model_and_held_out_text(scan, lm, documents, tmp_path):
    def unlearn(tensors):
        tiny.only_letters(tensors)
        tensors["gpt_neox.embed_in.weight"][200] *= -1

    before = tiny.write_model(tmp_path / "before", edit=unlearn)
    changed = np.r_[tiny.random_windows(1, seed=9)[0, :31], 200]
    rows = [documents[1], continued(lm, changed, 1), continued(memojax.load_model(before), changed, 1), documents[-1]]
    np.save(tmp_path / "a.npy", rows)
    np.save(tmp_path / "b.npy", [documents[1], *documents[6:9]])
    study = scan(corpus=tmp_path / "a.npy", reference_model=before, heldout=tmp_path / "b.npy")
    assert study.audit(table="windows")["change"].to_pylist() == [
        f"{word} memorized" for word in ("already", "newly", "no longer", "never")
    ]
    assert (facts(study)["heldout"]["rates"]["memorized"]["share"], facts(study)["heldout"]["also_in_corpus"]) == (
        0.25,
        1,
    )


def test_it_goes_on_after_a_kill(scan, audited, corpus, monkeypatch):
    asked, real = [], JaxModel.compare_greedily

    def stops_once(self, windows, *rest):
        asked.append(len(windows))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return real(self, windows, *rest)

    monkeypatch.setattr(JaxModel, "compare_greedily", stops_once)
    monkeypatch.setattr(journal, "BLOCK", 5)
    with pytest.raises(KeyboardInterrupt):
        scan(corpus=corpus)
    assert scan(corpus=corpus).audit() == audited.audit()
    assert sum(asked[3:]) == 14


def test_what_would_mislead_is_refused(scan, model, corpus, tmp_path):
    tiny.write_tokenizer(other := tiny.write_model(tmp_path / "other"), reverse=True)
    for options, cause in (
        ({"base_model": model}, "it needs a --model that is an adapter"),
        ({"reference_model": other}, "another tokenizer"),
        ({"text_field": "body"}, "no `body` field"),
        ({"prefix_length": 5000}, "a window of 5032 tokens does not fit"),
        ({"scan_limit": 5}, "scan does not use --scan_limit"),
    ):
        with pytest.raises(UserError, match=cause):
            scan(corpus=corpus, **options)
    scan(corpus=corpus)
    with pytest.raises(UserError, match="not the one"):
        scan(corpus=write_lines(tmp_path / "b.jsonl", [{"text": "a" * 99}]))


@pytest.mark.parametrize("options", [{}, {"stride": 8}, {"prefix_length": "all"}], ids=str)
def test_each_tokens_odds_are_those_of_its_first_window(scan, lm, documents, tmp_path, options):
    whole = np.r_[documents[1][:32], lm.generate([documents[1][:32]], 72).tokens[0]]
    whole[100] = whole[100] % 94 + 1
    accented = continued(lm, lm.tokenizer.encode("\u20ac\u00e9" * 6 + "ab"), 1)
    rows = [*documents[:4], whole, accented]
    study = scan(corpus=write_lines(tmp_path / "a.jsonl", [{"text": t} for t in lm.tokenizer.decode(rows)]), **options)
    windows = [row for row in study.audit(table="windows").to_pylist() if row["matches"] is not None]
    for table in ("passages", "near_misses"):
        quoted = study.audit(table=table).to_pylist()
        assert quoted
        for row in quoted:
            ids, start, odds = rows[int(row["file"].rpartition(":")[2]) - 1], row["token_offset"], {}
            for window in windows:
                split = window["token_offset"] + 32
                inside = window["file"] == row["file"] and start + 32 <= split <= start + row["length"] - 32
                if inside and window["memorized"] == (table == "passages"):
                    seen = ids[split - window["context_length"] : split + 32]
                    shares = special.softmax(lm.logits([seen])[0, -33:-1], axis=1)
                    for place, (id_, own) in enumerate(zip(seen[-32:], shares, strict=True), split):
                        odds.setdefault(place, (own[id_], own.argmax() == id_))
            assert row["token_probabilities"] == pytest.approx([one for one, _ in odds.values()], rel=5e-3)
            assert row["token_greedy"] == [one for _, one in odds.values()]
            assert row["token_ends"] == [len(lm.tokenizer.decode(ids[start : place + 1])) for place in odds]
