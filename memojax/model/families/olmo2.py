"""OLMo 2, which has its norms after attention and the MLP, and norms all of a layer's queries or keys as one."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama
from memojax.model.families.scalings import with_rotary

_NORMS = {"out_norm": ("post_attention_layernorm",), "down_norm": ("post_feedforward_layernorm",)}
LAYOUT = llama.LAYOUT._replace(parts=llama.LAYOUT.parts | _NORMS)


def architecture(config: Any) -> Architecture:
    own = llama.derived(config, "olmo2", config.hidden_act, config.attention_bias)
    return with_rotary(replace(own, norm_before=False, norm_after=True, query_key_norm="layer"), config.rope_parameters)
