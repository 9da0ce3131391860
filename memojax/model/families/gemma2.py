"""Gemma 2, which has norms both before and after attention and the MLP, and caps its scores and its logits."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama

_NORMS = {
    "out_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "down_norm": ("post_feedforward_layernorm",),
}
LAYOUT = llama.LAYOUT._replace(parts=llama.LAYOUT.parts | _NORMS, gain_offset=1)


def architecture(config: Any, **settings: Any) -> Architecture:
    return llama.variant(
        config,
        config.hidden_activation,
        bias=config.attention_bias,
        window=config.sliding_window,
        layer_types=config.layer_types,
        family="gemma2",
        norm_after=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
        score_cap=config.attn_logit_softcapping or 0,
        logit_cap=config.final_logit_softcapping or 0,
        **settings,
    )
