"""The audit shows the model what training did, and never answers from a stale result."""

import json
import os
import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import memojax
from memojax import Config, UserError
from memojax.audit.spans import CorpusLayout, Cutting
from memojax.data.corpus import Corpus
from memojax.data.documents import Document
from memojax.memorization.guess import is_guessable
from tests import literal, tiny
from tests.test_audit import write_lines
from tests.test_format import KEPT

BOS = 200


pytestmark = pytest.mark.usefixtures("no_figures")


def written(model, given, count):
    """What the literal decoder writes after `given`, with no token barred."""
    tensors, tokens = load_file(model / "model.safetensors"), list(map(int, given))
    for _ in range(count):
        tokens.append(int(literal.decoder(tensors, tiny.CONFIG, tokens)[0][-1].argmax()))
    return tokens[len(given) :]


def audit_ids(model, folder, documents, **options):
    corpus = write_lines(folder / "ids.jsonl", [{"input_ids": list(map(int, ids))} for ids in documents])
    return memojax.scan(Config(model=model, corpus=corpus, out=folder / "run", **options))


def hits(study):
    rows = study.audit(table="windows").to_pylist()
    return [(int(row["file"].rpartition(":")[2]), row["token_offset"]) for row in rows if row["memorized"]]


def with_bos(model, folder):
    path = str(shutil.copytree(model, folder) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="B $A", special_tokens=[("B", BOS)])
    backend.save(path)
    return folder


@given(
    st.lists(st.lists(st.integers(1, 3), max_size=14), min_size=1, max_size=4),
    st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 5), st.sampled_from([(), (1,)]), st.booleans()),
)
def test_the_windows_are_those_of_the_literal_rule(documents, cutting):
    prefix, suffix, stride, bos_ids, templated = cutting
    documents, expected = [[2, 3], *documents], []
    for ids in documents:
        own = bool(bos_ids) and ids[:1] == [1]
        body, length = ids[own:], prefix + suffix
        starts = sorted({*range(0, len(body) - length, stride), len(body) - length})
        cuts = [(body[i : i + prefix], body[i + prefix : i + length]) for i in starts]
        for context, wanted in cuts if len(body) >= length else [(body[: len(body) // 2], body[len(body) // 2 :])]:
            adds_bos = bos_ids and (own or not templated) and context[:1] != [1]
            expected += [([1, *context] if adds_bos else context, wanted)] if context else []
    with Corpus((Document("", np.array(ids, np.int32)) for ids in documents), None) as corpus:
        windows = CorpusLayout(corpus, Cutting(*cutting)).windows(None, 0)
        assert [(a.tolist(), b.tolist()) for a, b in zip(*windows.pairs(), strict=True)] == expected
        assert windows.copies_in(corpus).tolist() == [
            sum(ids[i : i + len(wanted)] == wanted for ids in documents for i in range(len(ids)))
            for _, wanted in expected
        ]


def test_a_suffix_may_hold_end_of_text(tmp_path):
    def end_often(tensors):
        tensors["embed_out.weight"][0] *= 4

    model = tiny.write_model(tmp_path / "model", edit=end_often)
    documents = [[*prefix, *written(model, prefix, 32)] for prefix in tiny.random_windows(4)[:, :32]]
    assert any(0 in ids for ids in documents)
    assert hits(audit_ids(model, tmp_path, documents)) == [(1, 0), (2, 0), (3, 0), (4, 0)]


def test_the_tokenizers_bos_is_shown_once(model, tmp_path):
    prefix = tiny.random_windows(1)[0, :32].tolist()
    adds_bos, bare = ([*prefix, *written(model, [*bos_ids, *prefix], 32)] for bos_ids in ([BOS], []))
    assert adds_bos != bare
    assert hits(audit_ids(with_bos(model, tmp_path / "model"), tmp_path, [adds_bos, bare, [BOS, *adds_bos]])) == [
        (1, 0),
        (3, 1),
    ]


def test_the_end_of_a_document_and_short_documents_are_tested(model, tmp_path):
    noise = tiny.random_windows(3).tolist()
    documents = [noise[0][:43] + written(model, noise[0][11:43], 32), noise[1][:10] + written(model, noise[1][:10], 11)]
    study = audit_ids(model, tmp_path, [*documents, noise[2][:21], [5]])
    assert hits(study) == [(1, 11), (2, 0)]
    assert [row["length"] for row in study.audit().to_pylist()] == [64, 21]
    assert sorted(study.audit(table="documents")["tested"].to_pylist()) == [0, 1, 1, 2]


def test_a_suffix_copied_from_a_long_prefix_is_guess_and_scattered_words_are_not():
    rng = np.random.default_rng(0)
    contexts = [rng.integers(0, 900, length) for length in (128, 5000, 5000)]
    suffixes = [contexts[0][5:37], contexts[1][1000:1032], contexts[2][::150][:32]]
    assert is_guessable(contexts, suffixes, None).tolist() == [True, True, False]


def test_ids_need_no_tokenizer_and_text_takes_one_from_elsewhere(model, lm, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    windows = tiny.mixed_windows(lm, 3)[0]
    study = audit_ids(bare, tmp_path, windows)
    assert (hits(study), study.audit()["text"].null_count) == ([(2, 0), (3, 0)], 2)
    corpus = write_lines(tmp_path / "text.jsonl", [{"text": text} for text in lm.tokenizer.decode(windows)])
    with pytest.raises(UserError, match="--tokenizer"):
        memojax.scan(Config(model=bare, corpus=corpus, out=tmp_path / "b"))
    assert hits(memojax.scan(Config(model=bare, tokenizer=model, corpus=corpus, out=tmp_path / "b"))) == hits(study)


def rewrite_unnoticed(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_an_edit_that_keeps_size_and_time_is_noticed(model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    (corpus := tmp_path / "a.txt").write_text("a" * 80)
    memojax.scan(config := Config(model=own, corpus=corpus, out=tmp_path / "run"))
    rewrite_unnoticed(corpus, b"b" * 80)
    with pytest.raises(UserError, match="corpus: the input is not the one"):
        memojax.scan(config)
    rewrite_unnoticed(corpus, b"a" * 80)
    other = tiny.write_model(tmp_path / "other", seed=1)
    rewrite_unnoticed(own / "model.safetensors", (other / "model.safetensors").read_bytes())
    with pytest.raises(UserError, match="has changed"):
        memojax.scan(config)


def test_an_audit_by_older_rules_says_so_and_is_made_again_beside_the_old_one(tmp_path):
    run, old = shutil.copytree(KEPT / "audit", tmp_path / "run"), memojax.open_run(KEPT / "audit")
    assert "made by the rules of memojax 0.2" in " ".join(old.summary().split())
    corpus = write_lines(
        tmp_path / "corpus.jsonl", [{"text": text + "tail"} for text in old.audit()["text"].to_pylist()]
    )
    new = memojax.scan(Config(model=KEPT / "tiny", corpus=corpus, out=run))
    assert "memojax 0.2" not in " ".join(new.summary().split())
    assert len(new.audit(table="windows")) == 24
    kept = run / "tiny" / "audit-rules-1"
    assert (kept / "windows.parquet").read_bytes() == (KEPT / "audit/tiny/audit/windows.parquet").read_bytes()
    assert json.loads((kept / "rates.json").read_text())["rates"] == old.record["models"]["tiny"]["audit"]["rates"]
