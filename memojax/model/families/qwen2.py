"""Qwen2, which is Llama with biases on queries, keys and values, and a sliding window in some layers."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    return llama.variant(config, window=config.sliding_window, layer_types=config.layer_types, attention_bias=True)
