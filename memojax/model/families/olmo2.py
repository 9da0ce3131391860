"""OLMo 2, which has its norms after attention and the MLP, and norms all of a layer's queries or keys as one."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama

_NORMS = {"out_norm": ("post_attention_layernorm",), "down_norm": ("post_feedforward_layernorm",)}
LAYOUT = llama.LAYOUT._replace(parts=llama.LAYOUT.parts | _NORMS)


def architecture(config: Any, **settings: Any) -> Architecture:
    return llama.variant(
        config,
        bias=config.attention_bias,
        family="olmo2",
        norm_before=False,
        norm_after=True,
        query_key_norm="layer",
        **settings,
    )
