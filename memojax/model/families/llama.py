"""Llama, which has RMS norms, a gated MLP, and groups of heads that share their keys and values."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families.common import Layout, common_architecture, with_windows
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


def variant(
    config: Any,
    activation: str = "",
    bias: bool = False,
    window: int | None = None,
    layer_types: list[str] | None = None,
    partial_rotary: bool = False,
    **settings: Any,
) -> Architecture:
    """Reads the config of a family that derives from Llama, and differs in these `settings` of `Architecture`.

    `bias` says whether all of attention's matrices have one. `window` and `layer_types` go to `with_windows`.
    """
    defaults = {"family": "llama", "attention_bias": bias, "out_bias": bias, "mlp_bias": False}
    common = common_architecture(
        config,
        activation or config.hidden_act,
        intermediate_size=config.intermediate_size,
        epsilon=settings.pop("epsilon", config.rms_norm_eps),
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None),
        rms_norm=True,
        gated=True,
        **defaults | settings,
    )
    return with_windows(with_rotary(common, config, partial_rotary), window, layer_types)


def architecture(config: Any) -> Architecture:
    return variant(config, bias=config.attention_bias, mlp_bias=config.mlp_bias)
