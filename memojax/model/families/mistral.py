"""Mistral, which is Llama with an optional sliding window."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama
from memojax.model.families.common import with_windows
from memojax.model.families.scalings import with_rotary


def architecture(config: Any) -> Architecture:
    own = with_rotary(llama.derived(config, "llama", config.hidden_act), config.rope_parameters)
    # transformers reads a config that lists `layer_types` as a Ministral's, and only that has windows by layer.
    return with_windows(own, config.sliding_window, config.layer_types if config.model_type == "ministral" else None)
