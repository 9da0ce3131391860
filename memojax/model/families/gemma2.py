"""Gemma 2, which has norms both before and after attention and the MLP, and caps its scores and its logits."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama
from memojax.model.families.common import with_windows
from memojax.model.families.scalings import with_rotary

_NORMS = {
    "out_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "down_norm": ("post_feedforward_layernorm",),
}
LAYOUT = llama.LAYOUT._replace(parts=llama.LAYOUT.parts | _NORMS, gain_offset=1)


def derived(config: Any, rope: dict[str, Any]) -> Architecture:
    """Reads what Gemma 2 shares with Gemma 3."""
    own = replace(
        llama.derived(config, "gemma2", config.hidden_activation, config.attention_bias),
        norm_after=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0,
    )
    return with_windows(with_rotary(own, rope), config.sliding_window, config.layer_types)


def architecture(config: Any) -> Architecture:
    return replace(derived(config, config.rope_parameters), score_cap=config.attn_logit_softcapping or 0)
