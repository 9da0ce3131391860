"""Reads transformers' `rope_parameters`, which name a way to stretch rotary positions over a longer context."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memojax.errors import UserError
from memojax.model.architecture import Architecture, unimplemented

Rope = dict[str, Any]

_ORIGINAL = "original_max_position_embeddings"
_KNOWN = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    _ORIGINAL,
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    # transformers ignores the rest.
    "finetuned",
    "attn_factor",
    "max_position_embeddings",
}


def _linear(architecture: Architecture, rope: Rope) -> Architecture:
    return replace(architecture, rotary_divisors=(rope["factor"],) * (architecture.rotary_size // 2))


def _llama3(architecture: Architecture, rope: Rope) -> Architecture:
    keys = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)
    return replace(architecture, rotary_scaling=tuple(rope[key] for key in keys))


def _dynamic(architecture: Architecture, rope: Rope) -> Architecture:
    """Here the config states the context from before the scaling."""
    factor = rope["factor"]
    return replace(
        architecture,
        dynamic_factor=factor,
        original_context=architecture.context,
        context=int(architecture.context * max(factor, 1)),
    )


def _yarn(architecture: Architecture, rope: Rope) -> Architecture:
    """Pairs that turn often within the original context are left, slow ones are slowed, and a ramp joins the two."""
    factor = rope.get("factor") or architecture.context / rope[_ORIGINAL]
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    first, last = (
        architecture.rotary_size / 2 * np.log(rope[_ORIGINAL] / (2 * np.pi * turns)) / np.log(architecture.rotary_base)
    )
    if rope.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, architecture.rotary_size - 1)
    slowed = np.clip((np.arange(architecture.rotary_size // 2) - first) / (last - first or 1e-3), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    over, under = 1, 0
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        over, under = rope["mscale"], rope["mscale_all_dim"]
    return replace(
        architecture,
        rotary_divisors=tuple((1 / (1 - slowed + slowed / factor)).tolist()),
        rotary_gain=rope.get("attention_factor") or (1 + over * growth) / (1 + under * growth),
        context=max(architecture.context, int(factor * rope[_ORIGINAL])),
    )


def _longrope(architecture: Architecture, rope: Rope) -> Architecture:
    """Each pair is slowed by a factor of its own, from one list for short texts and from another for long ones."""
    original = rope[_ORIGINAL]
    short, long = tuple(rope["short_factor"]), tuple(rope["long_factor"])
    if {len(short), len(long)} != {architecture.rotary_size // 2}:
        raise UserError(f"short_factor and long_factor must each have {architecture.rotary_size // 2} numbers")
    factor = max(rope.get("factor") or architecture.context / original, 1)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
    return replace(architecture, rotary_divisors=short, long_divisors=long, original_context=original, rotary_gain=gain)


_SCALINGS = {"linear": _linear, "llama3": _llama3, "dynamic": _dynamic, "yarn": _yarn, "longrope": _longrope}


def with_rotary(architecture: Architecture, config: Any, may_be_partial: bool) -> Architecture:
    """Adds rotary positions. Only a family whose rotation `may_be_partial` can leave a part of each head unturned."""
    rope = config.rope_parameters
    if "sliding_attention" in rope:  # The layers with a window have settings of their own.
        local = rope["sliding_attention"]
        _require_known(local, ["default"], may_be_partial)
        local_layers = tuple(layer for layer, kind in enumerate(config.layer_types) if kind == "sliding_attention")
        architecture = replace(architecture, local_layers=local_layers, local_rotary_base=local["rope_theta"])
        rope = rope["full_attention"]
    _require_known(rope, ["default", *_SCALINGS], may_be_partial)
    rotary_size = int(architecture.head_size * (rope.get("partial_rotary_factor") or 1))
    unscaled = replace(architecture, rotary_size=rotary_size, rotary_base=rope["rope_theta"])
    scale = _SCALINGS.get(rope["rope_type"])
    return scale(unscaled, rope) if scale else unscaled


def _require_known(rope: Rope, rope_types: list[str], may_be_partial: bool) -> None:
    """Refuses the first of the rotary settings that our decoder does not implement."""
    for key, value in rope.items():
        is_other_type = key == "rope_type" and value not in rope_types
        is_partial = key == "partial_rotary_factor" and value != 1 and not may_be_partial
        if value is not None and (key not in _KNOWN or is_other_type or is_partial):
            raise unimplemented(f"rope_parameters.{key}", value)
