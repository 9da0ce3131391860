"""Finding, identifying and reusing LoRA adapters. tests/parity compares each kind with peft."""

import json
import re
import shutil
import weakref

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import memojax
from memojax import UserError
from memojax.backends.jax import tuning
from memojax.model.checkpoint import Checkpoint
from memojax.model.source import find_model
from tests import tiny

TOKENS = tiny.random_windows(1)
MODULE = "gpt_neox.layers.1.attention.query_key_value"


def factors(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(96, 2)).astype(np.float32) / 8, rng.normal(size=(2, 32)).astype(np.float32) / 8


def write_adapter(folder, base, seed=0, module=MODULE, **changes):
    folder.mkdir(parents=True)
    settings = {"peft_type": "LORA", "base_model_name_or_path": base and str(base), "r": 2, "lora_alpha": 4} | changes
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {f"base_model.model.{module}.lora_{x}.weight": one for x, one in zip("BA", factors(seed), strict=True)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def merged_logits(folder, seed):
    def merge(tensors):
        tiny.only_letters(tensors)
        tensors[f"{MODULE}.weight"] += 2 * np.matmul(*factors(seed))

    return memojax.load_model(tiny.write_model(folder, edit=merge)).logits(TOKENS)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_series_reads_its_base_once_and_compiles_once(model, tmp_path, monkeypatch, compiled, stacked):
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(stacked=stacked))
    expected = [merged_logits(tmp_path / f"merged-{seed}", seed) for seed in (0, 1)]
    lm = memojax.load_model(model)
    expected.append(lm.logits(TOKENS))
    read, names = Checkpoint.read, []
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: names.append(name) or read(self, name))
    compiled()
    series = [*(write_adapter(tmp_path / f"step-{seed}", model, seed) for seed in (0, 1)), model]
    for name, logits in zip(series, expected, strict=True):
        lm.unload()
        lm = memojax.load_model(name, reuse=lm)
        np.testing.assert_allclose(lm.logits(TOKENS), logits, atol=1e-5)
    assert all("lora_" in name for name in names)
    assert "inspect" not in compiled()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_in_mixed_precision_an_adapter_adds_only_its_factors_to_its_bases_arrays(tmp_path, dtype):
    def narrow(tensors):
        tensors |= {name: tensor.astype(dtype) for name, tensor in tensors.items()}

    base = memojax.load_model(tiny.write_model(tmp_path / "base", edit=narrow), "mixed")
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "base")
    lm = memojax.load_model(adapter, "mixed", reuse=base)
    shared = set(map(id, jax.tree.leaves(base.decoder)))
    own = [weight.shape for weight in jax.tree.leaves(lm.decoder) if id(weight) not in shared]
    assert own == [(1, 2, 32), (1, 96, 2)] * 2
    base.unload(keep_base=False)
    pair = TOKENS[:, :1], TOKENS[:, 1:]
    expected = memojax.load_model(adapter, "float32").score(*pair, losses=True).losses
    np.testing.assert_allclose(lm.score(*pair, losses=True, exact=True).losses, expected, atol=2e-5)
    np.testing.assert_allclose(lm.score(*pair, losses=True).losses, expected, atol=0.1)


def test_an_unloaded_model_lets_go_of_its_arrays(model, tmp_path):
    lm = memojax.load_model(write_adapter(tmp_path / "adapter", model))
    merged = weakref.ref(lm.decoder.blocks[1].qkv.kernel.get_value())
    shared = weakref.ref(lm.decoder.embedding.get_value())
    lm.unload()
    assert merged() is None and shared() is not None
    memojax.load_model(tiny.write_model(tmp_path / "other", seed=1), reuse=lm)
    assert shared() is None


def test_another_model_of_one_shape_shares_programs_but_no_weights(model, tmp_path, compiled):
    first, other = memojax.load_model(model), tiny.write_model(tmp_path / "other", seed=1)
    first.logits(TOKENS)
    expected = memojax.load_model(other).logits(TOKENS)
    compiled()
    assert (memojax.load_model(other, reuse=first).logits(TOKENS) == expected).all()
    assert "inspect" not in compiled()
    changed = tiny.write_model(tmp_path / "changed", rotary_emb_base=7)
    expected = memojax.load_model(changed).logits(TOKENS)
    assert (memojax.load_model(changed, reuse=first).logits(TOKENS) == expected).all()
    assert (expected != first.logits(TOKENS)).any()


def test_the_digest_follows_the_base_the_tensors_and_the_scale_but_not_the_place(model, tmp_path):
    one = find_model(write_adapter(tmp_path / "one", model))
    assert (one.base.digest, one.base.base, one.base.adapter_digest) == (find_model(str(model)).digest, None, None)
    assert find_model(write_adapter(tmp_path / "moved", "/gone"), base_model=str(model)).digest == one.digest
    rebased = find_model(one.name, base_model=str(tiny.write_model(tmp_path / "other", seed=1)))
    assert rebased.adapter_digest == one.adapter_digest
    others = write_adapter(tmp_path / "two", model, seed=1), write_adapter(tmp_path / "scaled", model, lora_alpha=5)
    assert len({source.digest for source in (one, one.base, rebased, *map(find_model, others))}) == 5


def test_the_tokenizer_is_the_adapters_or_else_the_bases(model, lm, tmp_path):
    name = write_adapter(tmp_path / "adapter", model)
    assert find_model(name).tokenizer.fingerprint == lm.tokenizer.fingerprint
    tiny.write_tokenizer(tmp_path / "adapter", reverse=True)
    assert find_model(name).tokenizer.fingerprint != lm.tokenizer.fingerprint


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves the folders OWNER/NAME/REVISION under `tmp_path` as the Hub, and lists the files that it gave."""
    given = []

    def download(repository, filename, revision):
        if not (path := tmp_path / repository / (revision or "main") / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        given.append(filename)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return given


def test_an_adapter_on_the_hub_takes_its_base_at_the_stated_or_the_pinned_revision(model, tmp_path, downloads):
    for revision in ("main", "stated", "pinned"):
        shutil.copytree(model, tmp_path / "lab/base" / revision)
    write_adapter(tmp_path / "lab/tuned/main", "lab/base", revision="stated")
    assert find_model("lab/tuned").base.commit == "stated"
    assert find_model("lab/tuned", base_commit="pinned").base.commit == "pinned"
    assert find_model("lab/tuned", base_model="lab/base").base.commit == "main"
    assert all(name.endswith(".json") for name in downloads)
    assert [file.name for file in find_model("lab/tuned").weight_files] == [
        "model.safetensors",
        "adapter_model.safetensors",
    ]


@pytest.mark.parametrize(
    ("base", "adapter", "message"),
    [
        ({"model_type": "qwen3_moe"}, None, "mixture of experts.*use a dense model"),
        ({"model_type": "mixtral", "num_local_experts": 8}, None, "mixture of experts"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "quantized.*use the model that it was made from"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, None, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, None, "attn_logit_softcapping"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, None, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, None, "partial_rotary_factor"),
        ({"quantization_config": {"load_in_4bit": True}}, {}, "--base_model.*quantized"),
        ({}, {"base_model_name_or_path": "/gone"}, "--base_model.*no such folder"),
        ({}, {"base_model_name_or_path": None}, "does not name its base"),
        ({}, {"peft_type": "IA3"}, "IA3.*merge_and_unload"),
        ({}, {"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING.*cannot be merged"),
        ({}, {"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({}, {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_downloaded(tmp_path, downloads, base, adapter, message):
    tiny.write_model(tmp_path / "lab/base/main", **base)
    write_adapter(tmp_path / "lab/tuned/main", "lab/base", **adapter or {})
    name = "lab/base" if adapter is None else "lab/tuned"
    with pytest.raises(UserError, match=message):
        _ = find_model(name).architecture
    assert all(file.endswith(".json") for file in downloads)
    with pytest.raises(UserError, match=message.removeprefix("--base_model.*")):
        memojax.load_model(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"module": MODULE.replace("1", "7")}, "does not explain: base_model.model.gpt_neox.layers.7"),
        ({"module": "gpt_neox.layers.1.attention.dense"}, "attention.dense does not fit its base model"),
        ({"use_dora": True}, "lacks one of the tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        memojax.load_model(write_adapter(tmp_path / "adapter", model, **changes))


@pytest.mark.parametrize(
    ("base", "adapter", "reason"),
    [
        ({"model_type": "mixtral"}, {}, "in the adapter's base.*the architecture 'mixtral' is not implemented$"),
        ({}, {"peft_type": "IA3"}, "the adapter is of type IA3"),
    ],
)
def test_an_adapter_that_the_decoder_cannot_run_is_still_described(tmp_path, base, adapter, reason):
    source = find_model(write_adapter(tmp_path / "adapter", tiny.write_model(tmp_path / "base", **base), **adapter))
    assert re.match(reason, source.refusal)
    assert (source.vocab_size, source.num_layers, len(source.weight_files)) == (tiny.VOCAB, 2, 2)
    assert len({source.digest, source.base.digest, source.fingerprint, source.base.fingerprint}) == 4
    assert source.has_merged(source.base) is False


def test_a_base_for_a_full_model_is_refused(model):
    with pytest.raises(UserError, match="base_model is for the name of an adapter"):
        memojax.load_model(model, base_model=model)


def test_an_audit_of_adapters_takes_their_base_as_its_reference_and_reads_it_once(
    model, tmp_path, monkeypatch, no_figures
):
    base = shutil.copytree(model, tmp_path / "base")
    adapters = [write_adapter(tmp_path / "trainer" / f"checkpoint-{seed}", base, seed) for seed in (1, 2)]
    np.save(tmp_path / "a.npy", [tiny.mixed_windows(memojax.load_model(one), 2)[0][1] for one in (base, adapters[1])])
    read, names, digest = Checkpoint.read, [], find_model(str(base)).digest
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: names.append(name) or read(self, name))
    options = {"model": tmp_path / "trainer", "corpus": tmp_path / "a.npy", "out": tmp_path / "run"}
    study = memojax.scan(memojax.Config(**options))
    assert study.audit(table="windows")["change"].to_pylist() == ["no longer memorized", "newly memorized"]
    assert names.count(f"{MODULE}.weight") == 1
    recorded = study.record["models"]["checkpoint-2"]["adapter"]
    assert (recorded["base_sha256"], recorded["sha256"]) == (digest, find_model(adapters[1]).adapter_digest)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--base_model"):
        memojax.scan(memojax.Config(**options))
    assert memojax.scan(memojax.Config(base_model=moved, **options)).audit() == study.audit()


@pytest.mark.parametrize("settings", [{}, {"inference_mode": True}], ids=["torchtune", "peft"])
@pytest.mark.parametrize("base", [None, "/gone", "own folder"])
@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_beside_full_weights_is_added_once(model, tmp_path, merged, base, settings):
    expected = merged_logits(tmp_path / "merged", seed=0)
    folder = write_adapter(tmp_path / "m", tmp_path / "m" if base == "own folder" else base, **settings)
    shutil.copytree(tmp_path / "merged" if merged else model, folder, dirs_exist_ok=True)
    np.testing.assert_allclose(memojax.load_model(folder).logits(TOKENS), expected, atol=1e-5)


def test_an_adapter_in_the_folder_of_its_base_is_audited_apart_from_that(model, tmp_path, no_figures):
    folder = shutil.copytree(model, write_adapter(tmp_path / "m", tmp_path / "m"), dirs_exist_ok=True)
    np.save(tmp_path / "a.npy", tiny.mixed_windows(memojax.load_model(folder), 2)[0][1:])
    study = memojax.scan(memojax.Config(model=folder, corpus=tmp_path / "a.npy", out=tmp_path / "run"))
    assert study.audit(table="windows")["change"].to_pylist() == ["newly memorized"]


def test_unsloths_notes_are_ignored_and_empty_tensors_are_explained(model, tmp_path):
    folder = write_adapter(tmp_path / "a", model, unsloth_version="2026.1")
    assert find_model(folder).architecture.vocab == tiny.VOCAB
    empty = {f"base_model.model.{MODULE}.lora_{x}.weight": np.zeros(0, np.float32) for x in "AB"}
    save_file(empty, tmp_path / "a" / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"is empty.*ZeRO-3"):
        memojax.load_model(folder)
