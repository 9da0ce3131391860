"""Qwen2, which is Llama with biases on queries, keys and values, and a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama
from memojax.model.families.common import with_windows
from memojax.model.families.scalings import with_rotary


def architecture(config: Any) -> Architecture:
    own = replace(llama.derived(config, "llama", config.hidden_act), attention_bias=True)
    return with_windows(with_rotary(own, config.rope_parameters), config.sliding_window, config.layer_types)
