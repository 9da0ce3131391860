import dataclasses
import json
import pickle
import re
import shutil
import zipfile

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import memojax
from memojax import UserError
from memojax.backends.jax.sizing import size_study
from memojax.backends.jax.tuning import GPU
from memojax.model.source import find_model
from tests import tiny

TOKENS = tiny.random_windows(1)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return memojax.load_model(tiny.write_model(tmp_path_factory.mktemp("plain")))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_old_and_new_spellings_of_the_rotary_settings_agree(tmp_path, plain):
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 500}
    new = find_model(str(tiny.write_model(tmp_path, rotary_pct=None, rotary_emb_base=None, rope_parameters=rope)))
    assert new.architecture == plain.architecture
    assert (new.architecture.rotary_size, new.architecture.rotary_base) == (4, 500)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"rope_type": "proportional", "factor": 2.0}}, "proportional"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0, "alpha": 1000}}, "alpha=1000"),
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "mish"}, "mish"),
        ({"max_position_embeddings": 32}, "context of 32"),
        ({"quantization_config": {}}, "quantized"),
    ],
)
def test_what_the_decoder_does_not_implement_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        memojax.load_model(tiny.write_model(tmp_path, **changes))


def test_a_model_that_the_decoder_cannot_run_is_still_described(tmp_path, plain):
    def quantize(tensors):
        tensors["embed_out.weight"] = tensors["embed_out.weight"].astype(ml_dtypes.float8_e4m3fn)

    source = find_model(str(tiny.write_model(tmp_path, edit=quantize, quantization_config={"quant_method": "fp8"})))
    assert (plain.source.refusal, source.refusal) == (None, "the weights are quantized (quantization_config)")
    assert (source.vocab_size, source.context_length, source.num_layers) == (tiny.VOCAB, 2048, 2)
    assert source.end_ids == plain.source.end_ids
    assert dict(source.description.items() - plain.source.description.items()).keys() == {"settings_sha256"}
    assert source.digest != plain.source.digest
    with pytest.raises(UserError, match=r"quantized.*`heads` and `ablate` need.*`scan` can audit"):
        _ = source.architecture
    before = source.fingerprint
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"quantization_config": {"quant_method": "awq"}}))
    assert find_model(str(tmp_path)).fingerprint != before


@pytest.mark.parametrize("config", ["{damaged", "[]", "{}", '{"model_type": "unheard_of"}', '{"model_type": "vit"}'])
def test_a_config_that_no_backend_can_read_is_an_error_and_no_refusal(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=r"cannot read config\.json"):
        _ = find_model(str(tmp_path)).refusal


def test_lm_head_and_old_buffers_load(tmp_path, plain):
    def modernise(tensors):
        tensors["lm_head.weight"] = tensors.pop("embed_out.weight")
        for buffer in ("bias", "masked_bias", "rotary_emb.inv_freq"):
            tensors[f"gpt_neox.layers.0.attention.{buffer}"] = np.ones(3, np.float32)

    lm = memojax.load_model(tiny.write_model(tmp_path, edit=modernise))
    assert (lm.logits(TOKENS) == plain.logits(TOKENS)).all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t: t.pop("gpt_neox.layers.1.attention.dense.bias"),
            "lacks the tensor gpt_neox.layers.1.attention.dense.bias",
        ),
        (lambda t: t.pop("embed_out.weight"), "lacks the tensor embed_out.weight"),
        (lambda t: t.update({"gpt_neox.extra": np.ones(1)}), "does not explain: gpt_neox.extra"),
        (lambda t: t.update({"embed_out.weight": np.ones((3, 32))}), "shape of embed_out.weight"),
    ],
)
def test_a_missing_spare_or_misshapen_tensor_is_named(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        memojax.load_model(tiny.write_model(tmp_path, edit=edit))


def renamed(rename, **added):
    def edit(tensors):
        new = {rename(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(new | added)

    return edit


VALUE_HEAD = {"v_head.summary.weight": np.ones((1, 32), np.float32), "v_head.summary.bias": np.ones(1, np.float32)}
WRAPPED = {
    "compiled": renamed("_orig_mod.{}".format),
    "nested": renamed("module._orig_mod.module.{}".format),
    "compiled by block": renamed(lambda name: re.sub(r"(layers\.\d\.)", r"\1_orig_mod.", name)),
    "sharded and checkpointed": renamed(
        lambda name: re.sub(r"(^|layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name)
    ),
    "an attribute of a trainer": renamed("policy.model.{}".format),
    "value head": renamed(str, **VALUE_HEAD),
    "value head and its wrapper": renamed("pretrained_model.{}".format, **VALUE_HEAD),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_wrapped_checkpoint_gives_the_same_logits(tmp_path, plain, kind):
    lm = memojax.load_model(tiny.write_model(tmp_path, edit=WRAPPED[kind]))
    assert (lm.logits(TOKENS) == plain.logits(TOKENS)).all()


@pytest.mark.parametrize(("prefix", "message"), [("module.", "one weight twice"), ("ema.", "does not explain: ema")])
def test_a_checkpoint_with_two_models_is_refused(tmp_path, prefix, message):
    def twice(tensors):
        tensors.update({prefix + name: 2 * tensor for name, tensor in tensors.items()})

    with pytest.raises(UserError, match=message):
        memojax.load_model(tiny.write_model(tmp_path, edit=twice))


@pytest.mark.parametrize("dropped", [None, "gpt_neox.embed_in.weight", "embed_out.weight"])
def test_tied_weights_load_from_either_half_and_are_held_once(tmp_path, dropped):
    def equal(tensors):
        tensors["gpt_neox.embed_in.weight"] = tensors["embed_out.weight"].copy()

    expected = memojax.load_model(tiny.write_model(tmp_path / "untied", edit=equal))
    folder = tiny.write_model(tmp_path, edit=lambda t: (equal(t), t.pop(dropped, None)), tie_word_embeddings=True)
    lm = memojax.load_model(folder)
    assert (lm.logits(TOKENS) == expected.logits(TOKENS)).all()
    assert [leaf.shape for leaf in jax.tree.leaves(lm.decoder)].count((tiny.VOCAB, 32)) == 1


def test_halves_that_differ_are_both_used_whatever_the_config_says(tmp_path, plain):
    lm = memojax.load_model(tiny.write_model(tmp_path, tie_word_embeddings=True))
    assert (lm.logits(TOKENS) == plain.logits(TOKENS)).all()


def test_a_float32_checkpoint_stays_wide_whatever_the_config_says(tmp_path):
    lm = memojax.load_model(tiny.write_model(tmp_path, dtype="float16"), "mixed")
    assert {leaf.dtype for leaf in jax.tree.leaves(lm.decoder)} == {np.dtype("float32")}


def test_bfloat16_weights_stay_bfloat16_in_mixed_precision(tmp_path, plain):
    folder = tiny.write_model(
        tmp_path, edit=lambda t: t.update({k: v.astype(ml_dtypes.bfloat16) for k, v in t.items()})
    )
    assert memojax.load_model(folder, precision="mixed").decoder.blocks[0].up.kernel.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(memojax.load_model(folder).logits(TOKENS), plain.logits(TOKENS), atol=0.2)


def test_sharded_equals_single_and_a_missing_shard_is_named(tmp_path, plain):
    lm = memojax.load_model(shard(tiny.write_model(tmp_path)))
    assert (lm.logits(TOKENS) == plain.logits(TOKENS)).all()
    assert lm.source.digest == plain.source.digest
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"model-1\.safetensors is missing"):
        memojax.load_model(tmp_path)


def test_a_truncated_download_is_named(tmp_path):
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"cannot load the weights in .*model\.safetensors"):
        memojax.load_model(tmp_path)


def test_a_bin_file_cannot_run_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tiny.write_model(tmp_path) / "model.safetensors").unlink()
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": MakesAFile()}))
    with pytest.raises(UserError, match=r"io\.open, and only plain tensors"):
        memojax.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch, model):
    """A Hub with one repository, whose revisions `main` and `step1` hold the same weights."""
    commits = {None: "aaa", "main": "aaa", "step1": "bbb", "aaa": "aaa", "bbb": "bbb"}
    for commit in ("aaa", "bbb"):
        shutil.copytree(model, tmp_path / commit)

    class NoRevision(huggingface_hub.errors.RevisionNotFoundError):
        def __init__(self):
            pass

    def download(repository, filename, revision):
        if revision not in commits:
            raise NoRevision
        if repository != "lab/tiny" or not (tmp_path / commits[revision] / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(tmp_path / commits[revision] / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_a_missing_revision_never_becomes_main(hub):
    assert find_model("lab/tiny@step1").commit == "bbb"
    with pytest.raises(UserError, match="no revision 'step2'"):
        find_model("lab/tiny@step2")
    with pytest.raises(UserError, match="unknown model lab/other"):
        find_model("lab/other")


def test_revisions_with_equal_weights_are_recorded_and_reported(hub, table, tmp_path, lm):
    study = memojax.run(
        memojax.Config(model=["lab/tiny", "lab/tiny@step1"], samples=table, out=tmp_path / "run"), "label"
    )
    recorded = {name: (entry["commit"], entry["weights_sha256"]) for name, entry in study.record["models"].items()}
    assert recorded == {"tiny": ("aaa", lm.source.digest), "tiny@step1": ("bbb", lm.source.digest)}
    assert "tiny and tiny@step1 have equal weights" in study.summary()


def test_a_model_is_split_only_as_far_as_memory_needs(plain):
    large = dataclasses.replace(
        plain.architecture, hidden_size=4096, head_size=1024, intermediate_size=16384, layers=32, weight_type="float16"
    )
    assert [size_study(large, "mixed", GPU, 4, int(gb * 1e9), 256).model_shards for gb in (40, 12, 6)] == [1, 2, 4]
    with pytest.raises(UserError, match="too little memory"):
        size_study(large, "mixed", GPU, 4, int(2e9), 256)
    with pytest.raises(UserError, match="model_shards=3 must divide"):
        size_study(large, "mixed", GPU, 4, int(40e9), 256, model_shards=3)


def test_gemma_3_is_read_from_the_older_spelling_that_its_checkpoints_have(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48, "num_attention_heads": 16}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106], "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    a = find_model(str(tmp_path)).architecture
    assert (a.end_of_text, a.beginning_of_text, a.weight_type, a.tied) == ((1, 106), 2, "bfloat16", True)
    assert (a.sliding_window[4:7], a.local_layers[4:6]) == ((1024, 131072, 1024), (4, 6))
    assert (a.rotary_base, a.local_rotary_base, set(a.rotary_divisors)) == (1e6, 1e4, {8})


def test_a_mistral_may_have_its_window_in_some_layers_only(tmp_path):
    config = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 9, "max_position_embeddings": 99}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": ["full_attention", "sliding_attention"]}))
    assert find_model(str(tmp_path)).architecture.sliding_window == (99, 9)


def test_a_tokenizer_that_has_only_a_sentencepiece_file(tmp_path):
    import sentencepiece

    lines = [f"the quick brown fox {number} jumps over the lazy dog" for number in range(50)]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    tokenizer, text = find_model(str(tmp_path)).tokenizer, "the lazy fox jumps 42 times"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert (tokenizer.encode(text).tolist(), tokenizer.bos_ids) == (expected, (1,))
