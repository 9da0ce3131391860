"""Phi-3, which is Llama with one matrix for queries, keys and values, and one for the MLP's two inputs."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama

_FUSED = {"qkv": ("self_attn.qkv_proj",), "gate": ("mlp.gate_up_proj",), "up": ("mlp.gate_up_proj",)}
LAYOUT = llama.LAYOUT._replace(parts=llama.LAYOUT.parts | _FUSED, fused_mlp=True)


def architecture(config: Any) -> Architecture:
    return llama.variant(config, window=config.sliding_window, partial_rotary=True, family="phi3")
