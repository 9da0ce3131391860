"""GPT-Neo, which has learned positions, a sliding window in some layers, and scores that are not scaled."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import gpt2
from memojax.model.families.common import common_architecture, with_windows

_ATTENTION = {
    "qkv": ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
    "out": ("attn.attention.out_proj",),
}
LAYOUT = gpt2.LAYOUT._replace(parts=gpt2.LAYOUT.parts | _ATTENTION, inputs_first=False)
_LAYER_TYPES = {"local": "sliding_attention", "global": "full_attention"}


def architecture(config: Any) -> Architecture:
    common = common_architecture(
        config,
        config.activation_function,
        family="gpt_neo",
        intermediate_size=config.intermediate_size or 4 * config.hidden_size,
        epsilon=config.layer_norm_epsilon,
        learned_positions=True,
        attention_bias=False,
        attention_scale=1,
    )
    return with_windows(common, config.window_size, [_LAYER_TYPES.get(one, one) for one in config.attention_layers])
