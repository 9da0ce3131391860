"""Tokenizers as they are saved, with the right values from transformers and tokenizers."""

import io
import json
import shutil

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from memojax import UserError
from memojax.model.source import find_model
from tests import tiny
from tests.conftest import finish, launch


@pytest.mark.parametrize(("template", "bos_ids"), [("$A", ()), ("B $A", (0,)), ("$A B", ()), ("B B $A B", (0, 0))])
def test_the_bos_ids_are_what_transformers_puts_before_a_text(tmp_path, template, bos_ids):
    path = str(tiny.write_model(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=[("B", 0)])
    backend.save(path)
    source = find_model(str(tmp_path))
    assert source.bos_ids == bos_ids
    expected = [*bos_ids, *source.tokenizer.encode(["text"])[0]]
    assert AutoTokenizer.from_pretrained(tmp_path).encode("text")[: len(expected)] == expected


def test_one_text_is_one_row_and_one_row_one_text(lm, model):
    expected = AutoTokenizer.from_pretrained(model).encode("a sentence")
    assert lm.tokenizer.encode("a sentence").tolist() == lm.tokenizer.encode(["a sentence"])[0].tolist() == expected
    assert lm.tokenizer.decode(expected) == lm.tokenizer.decode(np.array(expected)) == "a sentence"
    assert lm.tokenizer.decode([expected]) == ["a sentence"]
    assert lm.tokenizer.decode(lm.tokenizer.encode("")) == ""
    assert lm.tokenizer.decode(lm.tokenizer.encode([])) == []


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_a_byte_level_tokenizer_under_llamas_name_has_the_ids_of_its_file(tmp_path, family):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    text = "two words,\n a café and 1234"
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert find_model(str(tmp_path)).tokenizer.encode(text).tolist() == expected


def test_a_tokenizer_saved_only_as_sentencepieces_file(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    texts = [f"the {n} quick brown foxes jump over {n * n} lazy dogs" for n in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    source, text = find_model(str(tmp_path)), "the quick café jumps over 12 dogs"
    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(text, add_bos=True)
    assert [*source.bos_ids, *source.tokenizer.encode(text)] == expected


def test_a_llama_2_tokenizer_keeps_the_normalizer_that_it_was_saved_with(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "\u2581a"]
    saved = tokenizers.Tokenizer(tokenizers.models.BPE({one: id_ for id_, one in enumerate(pieces)}, [("\u2581", "a")]))
    normalizers = [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
    saved.normalizer = tokenizers.normalizers.Sequence(normalizers)
    saved.add_special_tokens(pieces[:3])
    saved.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert find_model(str(tmp_path)).tokenizer.encode("ab</s>a b").tolist() == [6, 5, 2, 6, 3, 5]


def test_the_tokenizer_may_come_from_another_folder(model, lm, tmp_path):
    bare = str(shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")))
    assert (find_model(bare).tokenizer, find_model(bare).bos_ids) == (None, ())
    tiny.write_tokenizer(tmp_path)
    assert find_model(bare, tokenizer=str(tmp_path)).tokenizer.fingerprint == lm.tokenizer.fingerprint
    with pytest.raises(UserError, match="holds a tokenizer"):
        find_model(bare, tokenizer=bare).need_tokenizer("read text")


def test_a_second_command_needs_no_transformers(model, lm):
    program = (
        "import sys, memojax.verbs; lm = memojax.load_model(sys.argv[1]);"
        "print(lm.tokenizer.encode('a b'), lm.architecture);"
        "assert not {'transformers', 'orbax', 'scipy.stats'} & sys.modules.keys()"
    )
    assert (
        finish(launch(["-c", program, model], plain=True)).strip() == f"{lm.tokenizer.encode('a b')} {lm.architecture}"
    )


def test_the_cache_follows_the_contents_of_the_files(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(model, tmp_path / "model")
    before = find_model(str(folder))
    assert (before.architecture.epsilon, before.tokenizer.has_chat_template) == (1e-5, False)
    entries = list((tmp_path / "cache").rglob("*.json"))
    assert [entry.stat().st_mode & 0o077 for entry in entries] == [0, 0]
    for entry in entries:
        entry.write_text("{damaged")
    assert find_model(str(folder)).architecture == before.architecture
    assert find_model(str(folder)).tokenizer.fingerprint == before.tokenizer.fingerprint
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert find_model(str(folder)).tokenizer.has_chat_template
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-3}))
    assert find_model(str(folder)).architecture.epsilon == 1e-3
