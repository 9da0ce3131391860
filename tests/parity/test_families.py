"""GPT-2 and the Llama kind, and knock-outs in every family."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import memojax
from benchmarks import baselines, workloads
from tests import tiny
from tests.parity.test_decoder import TOKENS, theirs

SHAPE = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 128}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gpt2": ("gpt2", {}),
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "llama 3": ("llama", LLAMA | {"rope_parameters": ROPE, "head_dim": 12, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 20, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
}
OUTPUTS = ("attention.dense", "attn.c_proj", "self_attn.o_proj")
HEADS = np.array([[False, True, False, False], [True, False, False, True]])


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, tmp_path_factory):
    """Ours and theirs, with no weight left at 0 or 1."""
    kind, settings = FAMILIES[request.param]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | settings))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("family"))
    return memojax.load_model(folder, "float32"), baselines.causal_model(folder, "eager")


def test_a_small_random_model(pair):
    lm, model = pair
    logits, attention = theirs(model, TOKENS)
    np.testing.assert_allclose(lm.logits(TOKENS), logits, atol=2e-5, rtol=0)
    np.testing.assert_allclose(lm.attention(TOKENS), attention, atol=1e-5, rtol=0)
    from_scores = torch.tensor(np.where(attention > 0, lm.scores(TOKENS), -np.inf)).softmax(-1)
    np.testing.assert_allclose(from_scores, attention, atol=1e-5, rtol=0)
    suffixes = baselines.generate(model, TOKENS, 3)
    assert (lm.greedy(TOKENS[:, :32]) == suffixes).all()
    assert lm.memorized(np.vstack([np.hstack([TOKENS[:, :32], suffixes]), TOKENS])).tolist() == [1, 1, 1, 0, 0, 0]


def hooked(model, hook):
    """The losses, with `hook(layer, heads)` editing [batch, position, head, size] before each output projection."""
    modules = [module for name, module in model.named_modules() if name.endswith(OUTPUTS)]
    handles = [
        module.register_forward_pre_hook(lambda _, args, layer=layer: hook(layer, args[0].unflatten(-1, (4, -1))))
        for layer, module in enumerate(modules)
    ]
    logits = torch.tensor(theirs(model, TOKENS)[0])[:, :-1].mT
    for handle in handles:
        handle.remove()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(TOKENS[:, 1:]), reduction="none").numpy()


def test_knocking_out_heads_matches_a_hook(pair):
    lm, model = pair

    def zero(layer, heads):
        heads[:, :, HEADS[layer]] = 0

    expected = hooked(model, zero)
    np.testing.assert_allclose(lm.losses(TOKENS, knock_out=HEADS)[0], expected, atol=2e-5)
    assert np.abs(expected - lm.losses(TOKENS)[0]).max() > 0.1


def test_keeping_the_bias_gives_what_the_head_says_of_an_empty_stream(pair):
    lm, model = pair
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    blanks = {}
    handles = [block.register_forward_pre_hook(lambda _, args: (0 * args[0], *args[1:])) for block in blocks]
    hooked(model, lambda layer, heads: blanks.update({layer: heads.clone()}))
    for handle in handles:
        handle.remove()

    def blank(layer, heads):
        heads[:, :, HEADS[layer]] = blanks[layer][:, :, HEADS[layer]]

    np.testing.assert_allclose(lm.losses(TOKENS, knock_out=HEADS, keep_bias=True)[0], hooked(model, blank), atol=2e-5)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model(name):
    lm, model = memojax.load_model(name, "float32", batch_size=4), baselines.causal_model(name, "eager")
    tokens = workloads.natural_windows(lm.tokenizer, 4)
    logits, attention = theirs(model, tokens)
    print(name, np.abs(lm.logits(tokens) - logits).max(), np.abs(lm.attention(tokens) - attention).max())
    np.testing.assert_allclose(lm.logits(tokens), logits, atol=1e-4 * np.abs(logits).max(), rtol=0)
    np.testing.assert_allclose(lm.attention(tokens), attention, atol=1e-4, rtol=0)
    assert (lm.greedy(tokens[:, :32]) == baselines.generate(model, tokens, 4)).all()
