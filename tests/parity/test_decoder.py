import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import memojax
from benchmarks.peers import baselines
from benchmarks.workloads import sources
from tests import tiny

TOKENS = tiny.random_windows(3)
TOKENS[0, :3] = 0


def theirs(model, tokens):
    with torch.no_grad():
        output = model(baselines.tensor(tokens).long(), output_attentions=True)
    return output.logits.cpu().numpy(), torch.stack(output.attentions, 1).cpu().numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rotary_pct": None, "rotary_emb_base": None},
        {
            "rotary_pct": None,
            "rotary_emb_base": None,
            "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75, "rope_theta": 70},
        },
        {
            "use_parallel_residual": False,
            "hidden_act": "gelu_fast",
            "layer_norm_eps": 0.01,
            "attention_bias": False,
            "rotary_pct": 1.0,
        },
        {
            "tie_word_embeddings": True,
            "edit": lambda tensors: tensors.update({"gpt_neox.embed_in.weight": tensors.pop("embed_out.weight")}),
        },
    ],
    ids=["old spelling", "defaults", "new spelling", "every switch", "tied"],
)
def test_a_small_random_model(tmp_path, changes):
    lm, model = (
        memojax.load_model(tiny.write_model(tmp_path, **changes), "float32"),
        baselines.causal_model(tmp_path, "eager"),
    )
    logits, attention = theirs(model, TOKENS)
    np.testing.assert_allclose(lm.logits(TOKENS), logits, atol=1e-5, rtol=0)
    np.testing.assert_allclose(lm.attention(TOKENS), attention, atol=1e-5, rtol=0)
    assert (lm.greedy(TOKENS[:, :32]) == baselines.generate(model, TOKENS, 3)).all()


def test_a_folder_that_transformers_saved(model, lm, tmp_path):
    baselines.causal_model(model).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert (memojax.load_model(tmp_path).logits(TOKENS) == lm.logits(TOKENS)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files_equal_safetensors(tmp_path, dtype, shards):
    single = tiny.write_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(single).items()}
    save_file(tensors, single)
    expected = memojax.load_model(tmp_path)
    digest = expected.source.digest
    single.unlink()
    # A view with an offset and strides, and an old mask.
    tensors["embed_out.weight"] = torch.cat([tensors["embed_out.weight"]] * 2).T.contiguous().T[tiny.VOCAB :]
    tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(4, 4, dtype=torch.bool)
    files = {name: f"pytorch_model{f'-{i % shards}' if shards > 1 else ''}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        state = torch.nn.Linear(1, 1).state_dict()  # An ordered dictionary with metadata, as real ones are.
        state.clear()
        state.update({name: tensors[name] for name in tensors if files[name] == file})
        torch.save(state, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    lm = memojax.load_model(tmp_path)
    assert (lm.logits(TOKENS) == expected.logits(TOKENS)).all()
    assert lm.source.digest == digest


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m-deduped", "EleutherAI/pythia-160m-deduped"])
def test_pythia_is_as_close_to_float64_as_pytorch_float32_is(name):
    lm, model = memojax.load_model(name, "float32"), baselines.causal_model(name, "eager")
    tokens = sources.natural_windows(lm.tokenizer, 8)
    single, suffixes = theirs(model, tokens), baselines.generate(model, tokens, 8)
    exact = theirs(model.double(), tokens)
    for ours, noisy, truth in zip((lm.logits(tokens), lm.attention(tokens)), single, exact, strict=True):
        print(name, *(f"{np.abs(x - truth).max():.2g} {np.abs(x - truth).mean():.2g}" for x in (ours, noisy)))
        assert np.abs(ours - truth).mean() <= 2 * np.abs(noisy - truth).mean()
        assert np.abs(ours - truth).max() <= 3 * np.abs(noisy - truth).max()
    assert (lm.greedy(tokens[:, :32]) == suffixes).all(1).sum() >= 7
