"""GPT-Neo, which has learned positions, a sliding window in some layers, and scores that are not scaled."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families.common import Layout, plain, with_windows

LAYOUT = Layout(
    prefix="transformer.",
    block="h",
    outer={"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"},
    parts={
        "attention_norm": ("ln_1",),
        "qkv": ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        "out": ("attn.attention.out_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
    },
)
_KINDS = {"local": "sliding_attention", "global": "full_attention"}


def architecture(config: Any) -> Architecture:
    hidden = config.intermediate_size or 4 * config.hidden_size
    own = plain(config, "gpt_neo", hidden, config.activation_function, config.layer_norm_epsilon)
    own = replace(own, learned_positions=True, attention_bias=False, attention_scale=1)
    return with_windows(own, config.window_size, [_KINDS.get(kind, kind) for kind in config.attention_layers])
