"""Small random models of every family and rotary scaling, with settings that are not the defaults."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.peers.baselines import DEVICE
from tests import tiny

SHAPE = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "max_position_embeddings": 128}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
GEMMA = LLAMA | {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 9, "rms_norm_eps": 0.01}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
SOME_WINDOWS = {"sliding_window": 9, "layer_types": GEMMA["layer_types"]}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
ORIGINAL = 40  # The tests' 64 tokens pass this context, and so does decoding from 32.
LONG = {"short_factor": [1.0, 1.3, 1.7], "long_factor": [1.5, 3.0, 6.0]}


def rope(kind, **settings):
    original = {"original_max_position_embeddings": ORIGINAL} if kind in ("llama3", "yarn", "longrope") else {}
    return {"rope_type": kind, "rope_theta": 100.0} | original | settings


def by_layer(full):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": rope("default", rope_theta=20.0)}}


FAMILIES = {
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gpt2": ("gpt2", {}),
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "llama 3": (
        "llama",
        LLAMA
        | {"rope_parameters": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)}
        | {"head_dim": 12, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 20, "num_key_value_heads": 1}),
    "ministral": ("ministral", LLAMA | {"sliding_window": 20, "head_dim": 8, "layer_types": GEMMA["layer_types"]}),
    "qwen2": ("qwen2", LLAMA | WINDOW),
    "qwen3 with yarn": (
        "qwen3",
        LLAMA
        | WINDOW
        | {"head_dim": 12, "attention_bias": True, "rope_parameters": rope("yarn", factor=3.2, attn_factor=0.8)},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3 with yarn": (
        "gemma3_text",
        GEMMA
        | by_layer(rope("yarn", factor=3.2, beta_fast=4, beta_slow=0.5, mscale=2.0, mscale_all_dim=0.5))
        | {"final_logit_softcapping": 4.0, "attention_bias": True},
    ),
    "gemma3 with vision and linear": ("gemma3", GEMMA | by_layer(rope("linear", factor=8.0))),
    "olmo2": ("olmo2", LLAMA | {"attention_bias": True, "rms_norm_eps": 0.01}),
    "phi3 with longrope": (
        "phi3",
        LLAMA
        | {"rope_parameters": rope("longrope", partial_rotary_factor=0.75, **LONG)}
        | {"original_max_position_embeddings": ORIGINAL, "sliding_window": 50},
    ),
    "llama with dynamic": (
        "llama",
        LLAMA | {"rope_parameters": rope("dynamic", factor=3.0), "max_position_embeddings": ORIGINAL},
    ),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 9}),
    "granite": ("granite", LLAMA | GRANITE | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "olmo3 with yarn": ("olmo3", LLAMA | SOME_WINDOWS | by_layer(rope("yarn", factor=3.2, attention_factor=1.2))),
    "ministral3 with vision": (
        "mistral3",
        LLAMA
        | {"model_type": "ministral3", "head_dim": 12}
        | {"rope_parameters": rope("yarn", factor=3.2, llama_4_scaling_beta=0.5, max_position_embeddings=128)},
    ),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 9, "intermediate_size": 48}),
}


def write(family, folder, dtype=torch.float32):
    """Saves a model that has no weight left at 0 or 1."""
    kind, settings = FAMILIES[family]
    settings = SHAPE | settings
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4, "eos_token_id": 0}
    if kind == "mistral3":
        settings = {"text_config": settings, "vision_config": VISION | {"model_type": "pixtral"}}
    if kind == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if kind == "mistral3" else AutoModelForCausalLM
    model = auto_class.from_config(AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder):
    """Returns transformers' model, with the attention that can be looked at."""
    is_wrapper = AutoConfig.from_pretrained(folder).model_type == "mistral3"
    auto_class = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").to(DEVICE).eval()


def forget(model):
    """transformers keeps the dynamic rates of its longest text until it reads a short one."""
    with torch.no_grad():
        model(torch.ones((1, 1), dtype=torch.long, device=model.device))
    return model


def generate(model, context, steps, **options):
    """Returns the greedy tokens of one row without end-of-text, and the logits that each was chosen from."""
    ids = torch.tensor(np.asarray(context), device=model.device).long()[None]
    options |= {"max_new_tokens": steps, "min_new_tokens": steps, "output_logits": True, "pad_token_id": 0}
    output = forget(model).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, return_dict_in_generate=True, **options
    )
    return output.sequences[0, len(context) :].cpu().numpy(), torch.cat(output.logits).cpu().numpy()
