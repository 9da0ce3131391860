"""Qwen3, which is Llama with a norm on each head's queries and keys, and a sliding window in some layers."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    return llama.variant(
        config,
        bias=config.attention_bias,
        window=config.sliding_window,
        layer_types=config.layer_types,
        query_key_norm="head",
    )
