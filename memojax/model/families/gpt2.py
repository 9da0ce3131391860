"""GPT-2, which has learned positions and stores its matrices the other way round."""

from typing import Any

from memojax.model.architecture import Architecture, unimplemented
from memojax.model.families.common import Layout, common_architecture

LAYOUT = Layout(
    prefix="transformer.",
    block="h",
    outer={"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"},
    parts={
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
    },
    inputs_first=True,
)


def architecture(config: Any) -> Architecture:
    if config.scale_attn_by_inverse_layer_idx:
        raise unimplemented("scale_attn_by_inverse_layer_idx", True)
    return common_architecture(
        config,
        config.activation_function,
        family="gpt2",
        intermediate_size=config.n_inner or 4 * config.n_embd,
        epsilon=config.layer_norm_epsilon,
        learned_positions=True,
        attention_scale=0 if config.scale_attn_weights else 1,
    )
