"""Reads transformers' `rope_parameters`, which name a way to stretch rotary positions over a longer context."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memojax.errors import UserError
from memojax.model.architecture import Architecture
from memojax.model.refusals import unimplemented

Rope = dict[str, Any]

_ORIGINAL = "original_max_position_embeddings"
_KNOWN = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL, "low_freq_factor"),
    *("high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor"),
    *("finetuned", "attn_factor"),  # transformers ignores these.
}


def _linear(a: Architecture, rope: Rope) -> Architecture:
    return replace(a, rotary_divisors=(rope["factor"],) * (a.rotary_size // 2))


def _llama3(a: Architecture, rope: Rope) -> Architecture:
    keys = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)
    return replace(a, rotary_scaling=tuple(rope[key] for key in keys))


def _dynamic(a: Architecture, rope: Rope) -> Architecture:
    """Here the config states the context from before the scaling."""
    factor = rope["factor"]
    return replace(a, dynamic_factor=factor, original_context=a.context, context=int(a.context * max(factor, 1)))


def _yarn(a: Architecture, rope: Rope) -> Architecture:
    """Pairs that turn often within the original context are left, slow ones are slowed, and a ramp joins the two."""
    factor = rope.get("factor") or a.context / rope[_ORIGINAL]
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    first, last = a.rotary_size / 2 * np.log(rope[_ORIGINAL] / (2 * np.pi * turns)) / np.log(a.rotary_base)
    if rope.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, a.rotary_size - 1)
    slowed = np.clip((np.arange(a.rotary_size // 2) - first) / (last - first or 1e-3), 0, 1)
    growth, weights = 0.1 * math.log(max(factor, 1)), (rope.get("mscale", 0), rope.get("mscale_all_dim", 0))
    over, under = weights if weights[0] and weights[1] else (1, 0)
    return replace(
        a,
        rotary_divisors=tuple((1 / (1 - slowed + slowed / factor)).tolist()),
        rotary_gain=rope.get("attention_factor") or (1 + over * growth) / (1 + under * growth),
        context=max(a.context, int(factor * rope[_ORIGINAL])),
    )


def _longrope(a: Architecture, rope: Rope) -> Architecture:
    original, short, long = rope[_ORIGINAL], tuple(rope["short_factor"]), tuple(rope["long_factor"])
    if {len(short), len(long)} != {a.rotary_size // 2}:
        raise UserError(f"short_factor and long_factor must each have {a.rotary_size // 2} numbers")
    factor = max(rope.get("factor") or a.context / original, 1)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
    return replace(a, rotary_divisors=short, long_divisors=long, original_context=original, rotary_gain=gain)


_SCALINGS = {"linear": _linear, "llama3": _llama3, "dynamic": _dynamic, "yarn": _yarn, "longrope": _longrope}


def with_rotary(architecture: Architecture, rope: Rope, partial: bool = False) -> Architecture:
    """Adds rotary positions. Only a family that is `partial` can leave a part of each head unturned."""
    kind, share = rope["rope_type"], rope.get("partial_rotary_factor") or 1
    if kind != "default" and kind not in _SCALINGS:
        raise UserError(f"rope type {kind!r} is not supported (only {', '.join(_SCALINGS)} are)")
    if unknown := sorted(key for key in rope.keys() - _KNOWN if rope[key] is not None):
        raise unimplemented(f"rope_parameters.{unknown[0]}", rope[unknown[0]])
    if share != 1 and not partial:
        raise unimplemented("partial_rotary_factor", share)
    plain = replace(architecture, rotary_size=int(architecture.head_size * share), rotary_base=rope["rope_theta"])
    return plain if kind == "default" else _SCALINGS[kind](plain, rope)
