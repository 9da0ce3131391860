"""SmolLM3, which is Llama without rotary positions in some layers."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    return llama.variant(
        config,
        bias=config.attention_bias,
        window=config.sliding_window,
        layer_types=config.layer_types,
        mlp_bias=config.mlp_bias,
        local_layers=tuple(layer for layer, has_rotary in enumerate(config.no_rope_layers) if not has_rotary),
    )
