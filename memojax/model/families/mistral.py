"""Mistral, which is Llama with an optional sliding window in every layer."""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    reach = (config.sliding_window,) * config.num_hidden_layers if config.sliding_window else ()
    return replace(llama.without_biases(config), reach=reach)
