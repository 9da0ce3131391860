"""Llama, which has RMS norms, a gated MLP, and groups of heads that share their keys and values."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families.common import Layout, plain
from memojax.model.families.scalings import with_rotary

LAYOUT = Layout(
    prefix="model.",
    block="layers",
    outer={"embedding": "embed_tokens", "final_norm": "norm"},
    parts={
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "gate": ("mlp.gate_proj",),
        "up": ("mlp.up_proj",),
        "down": ("mlp.down_proj",),
    },
)


def derived(config: Any, family: str, activation: str, attention_bias: bool = False) -> Architecture:
    """Reads what Llama shares with the families that derive from it, except for the rotary positions."""
    common = plain(config, family, config.intermediate_size, activation, config.rms_norm_eps)
    return replace(
        common,
        groups=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or common.head_size,
        rms_norm=True,
        gated=True,
        attention_bias=attention_bias,
        out_bias=attention_bias,
        mlp_bias=False,
    )


def architecture(config: Any) -> Architecture:
    own = replace(derived(config, "llama", config.hidden_act, config.attention_bias), mlp_bias=config.mlp_bias)
    return with_rotary(own, config.rope_parameters)
