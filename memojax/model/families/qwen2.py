"""Qwen2, which is Llama with biases on queries, keys and values, and a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    windows = {"sliding_attention": config.sliding_window, "full_attention": config.max_position_embeddings}
    reach = tuple(windows[kind] for kind in config.layer_types) if config.sliding_window else ()
    return replace(llama.without_biases(config), attention_bias=True, reach=reach)
