"""GPT-NeoX, the family of Pythia."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families.common import Layout, common_architecture
from memojax.model.families.scalings import with_rotary

LAYOUT = Layout(
    prefix="gpt_neox.",
    block="layers",
    outer={"embedding": "embed_in", "final_norm": "final_layer_norm"},
    parts={
        "attention_norm": ("input_layernorm",),
        "qkv": ("attention.query_key_value",),
        "out": ("attention.dense",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    head="embed_out",
    grouped=True,
)


def architecture(config: Any) -> Architecture:
    common = common_architecture(
        config,
        config.hidden_act,
        family="gpt_neox",
        intermediate_size=config.intermediate_size,
        epsilon=config.layer_norm_eps,
        parallel_residual=config.use_parallel_residual,
        attention_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    return with_rotary(common, config, may_be_partial=True)
