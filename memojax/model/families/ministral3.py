"""Ministral 3, which is Mistral with queries that grow once a text is longer than its original context."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    rope = config.rope_parameters
    growth = rope.pop("llama_4_scaling_beta", 0)  # If it stayed, it would be refused as an unknown rotary setting.
    original_context = rope.get("original_max_position_embeddings", 1)
    return llama.variant(config, window=config.sliding_window, query_growth=(growth, original_context))
