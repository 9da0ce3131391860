"""Llama, which has RMS norms, a gated MLP, and groups of heads that share their keys and values."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families.common import Layout, plain, with_rotary

LAYOUT = Layout(
    prefix="model.",
    block="layers",
    outer={"embedding": "embed_tokens", "final_norm": "norm"},
    parts={
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "gate": ("mlp.gate_proj",),
        "up": ("mlp.up_proj",),
        "down": ("mlp.down_proj",),
    },
)


def without_biases(config: Any) -> Architecture:
    """Reads what Llama shares with the families that derive from it."""
    common = plain(config, "llama", config.intermediate_size, config.hidden_act, config.rms_norm_eps)
    own = replace(
        common,
        groups=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or common.head_size,
        rms_norm=True,
        gated=True,
        attention_bias=False,
        out_bias=False,
        mlp_bias=False,
    )
    return with_rotary(own, config)


def architecture(config: Any) -> Architecture:
    bias = config.attention_bias
    return replace(without_biases(config), attention_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
