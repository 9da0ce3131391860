"""Mistral, which is Llama with an optional sliding window."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    # transformers reads a config that lists `layer_types` as a Ministral's, and only that has windows by layer.
    layer_types = config.layer_types if config.model_type == "ministral" else None
    return llama.variant(config, window=config.sliding_window, layer_types=layer_types)
