"""Each kind of LoRA adapter against peft, which runs it without merging."""

import functools

import numpy as np
import peft
import pytest
import torch

import memojax
from benchmarks.peers import baselines
from memojax.model.checkpoint import Checkpoint
from tests import tiny
from tests.conftest import finish, launch
from tests.parity import families
from tests.parity.split_adapters import TOKENS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {"target_modules": "all-linear"}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
TIED, UNTIED = "llama", "llama 3"
PATTERNS = {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 6}, "alpha_pattern": {r"0\.self_attn\..*": 3}}
# For each: the family, the adapter's settings, and how many tokens are added.
KINDS = {
    "plain": (TIED, ALL, 0),
    "rslora with patterns": (TIED, ALL | PATTERNS | {"use_rslora": True}, 0),
    "some layers": (TIED, {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}, 0),
    "dora": (UNTIED, ALL | {"use_dora": True, "bias": "all"}, 0),
    "started by nora": (TIED, ALL | {"init_lora_weights": "nora"}, 0),
    "started by mica": (TIED, ALL | {"init_lora_weights": "mica"}, 0),
    "biases": (UNTIED, ALL | {"lora_bias": True, "bias": "lora_only"}, 0),
    "tables": (UNTIED, TABLES, 0),
    "tables with dora": (UNTIED, TABLES | {"use_dora": True}, 0),
    "one of two tied tables": (TIED, {"target_modules": ["embed_tokens"]}, 0),
    "tables that stay tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 0),
    "a saved head, norm and MLP": (TIED, {"modules_to_save": ["lm_head", "model.norm", "1.mlp"]}, 0),
    "a saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}, 0),
    "saved tables that stay tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 0),
    "added tokens": (TIED, ALL, 8),
    "added tokens in saved tables": (UNTIED, {"modules_to_save": ["embed_tokens", "lm_head"]}, 8),
    "added tokens in adapted tables": (UNTIED, TABLES, 8),
    "trainable added tokens": (TIED, {"trainable_token_indices": [275, 3, 279]}, 8),
    "trainable tokens by table": (UNTIED, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7, 5]}}, 0),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True, "use_dora": True}, 0),
    "gpt_neox": ("gpt_neox", ALL, 0),
    "phi3": ("phi3 with longrope", ALL | {"use_dora": True}, 0),
    "gemma3": ("gemma3 with vision and linear", TABLES | {"modules_to_save": ["q_norm"]}, 0),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Gives each family's folder, in bfloat16, and our model of it."""

    @functools.cache
    def base(family):
        folder = families.write(family, tmp_path_factory.mktemp("base"), torch.bfloat16)
        return folder, memojax.load_model(folder, "float32")

    return base


def tuned(base, folder, settings, added=0, spread=0.1, **saving):
    model = baselines.causal_model(base, "eager")
    if added:
        model.resize_token_embeddings(tiny.VOCAB + added)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model


def logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=baselines.tensor(tokens).long()).logits.cpu().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_logits_of_peft(bases, tmp_path, monkeypatch, kind):
    family, settings, added = KINDS[kind]
    folder, base = bases(family)
    tokens, vocab = TOKENS.copy(), tiny.VOCAB + added
    tokens[0, :2] = 3, vocab - 1
    expected = logits(tuned(folder, tmp_path, settings, added, safe_serialization=kind != "dora"), tokens)
    read, names = Checkpoint.read, []
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: names.append(name) or read(self, name))
    lm = memojax.load_model(tmp_path, "float32", reuse=base)
    if kind in ("plain", "rslora with patterns", "some layers", "gpt_neox"):  # These need nothing of the base's files.
        assert all(name.startswith("base_model.") for name in names)
    assert lm.source.architecture.vocab == lm.architecture.vocab == vocab
    np.testing.assert_allclose(lm.logits(tokens), expected, atol=2e-5, rtol=0)
    assert np.abs(lm.logits(TOKENS)[..., : tiny.VOCAB] - base.logits(TOKENS)).max() > 0.1


def test_unmerged_on_a_base_in_16_bits_that_is_split_over_devices(bases, tmp_path):
    kinds = "rslora with patterns", "some layers", "dora", "biases", "a saved head, norm and MLP", "gpt2", "gpt_neox"
    expected = {}
    for kind in (*kinds, "phi3", "added tokens in adapted tables"):
        family, settings, added = KINDS[kind]
        expected[tmp_path / kind] = logits(tuned(bases(family)[0], tmp_path / kind, settings, added), TOKENS)
    finish(launch(["-m", "tests.parity.split_adapters", *expected], device_count=2))
    for folder, theirs in expected.items():
        np.testing.assert_allclose(np.load(folder / "logits.npy"), theirs, atol=2e-5, rtol=0, err_msg=folder.name)


def test_an_update_below_the_last_digit_of_bfloat16_survives_in_mixed_precision(bases, tmp_path):
    folder, base = bases(TIED)
    expected = logits(tuned(folder, tmp_path, ALL, spread=3e-4), TOKENS)
    lm = memojax.load_model(tmp_path, "mixed")
    losses = lm.score(TOKENS[:, :1], TOKENS[:, 1:], losses=True, exact=True).losses[0]
    truth = -torch.tensor(expected[0]).log_softmax(1).numpy()[np.arange(23), TOKENS[0, 1:]]
    np.testing.assert_allclose(losses, truth, atol=2e-5, rtol=0)
    assert np.abs(base.logits(TOKENS) - expected).max() > 1e-3
