"""Qwen3, which is Llama with a norm on each head's queries and keys, and a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama
from memojax.model.families.common import with_windows
from memojax.model.families.scalings import with_rotary


def architecture(config: Any) -> Architecture:
    own = replace(llama.derived(config, "llama", config.hidden_act, config.attention_bias), query_key_norm="head")
    return with_windows(with_rotary(own, config.rope_parameters), config.sliding_window, config.layer_types)
