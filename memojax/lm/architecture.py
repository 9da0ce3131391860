"""What the decoder needs to know of a model, read from its config.json."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memojax.errors import UserError, first_line
from memojax.shapes import WINDOW

ACTIVATIONS = {"gelu": "gelu", "silu": "silu", "swish": "silu"}
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """run.json records these fields, so each keeps its name and meaning."""

    family: str  # whose names and layout the checkpoint has
    vocab: int
    width: int
    layers: int
    heads: int
    groups: int  # of heads that share keys and values
    head_size: int
    hidden: int
    context: int
    activation: str
    epsilon: float
    rms_norm: bool = False
    gated: bool = False
    parallel_residual: bool = False
    attention_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    learned_positions: bool = False
    rotary_size: int = 0
    rotary_base: float = 0
    rotary_scaling: tuple[float, ...] = ()  # Llama 3's: factor, low and high frequency factors, original context
    reach: tuple[int, ...] = ()  # each layer's sliding window, if any layer has one
    tied: bool
    beginning_of_text: int
    end_of_text: tuple[int, ...]

    @property
    def group_size(self) -> int:
        return self.heads // self.groups


def _gpt_neox(config: Any) -> dict[str, Any]:
    size = config.hidden_size // config.num_attention_heads
    return {
        "family": "gpt_neox",
        "hidden": config.intermediate_size,
        "activation": config.hidden_act,
        "epsilon": config.layer_norm_eps,
        "parallel_residual": config.use_parallel_residual,
        "attention_bias": config.attention_bias,
        "out_bias": config.attention_bias,
        **_rotary(config, int(size * config.rope_parameters["partial_rotary_factor"])),
    }


def _gpt2(config: Any) -> dict[str, Any]:
    if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
        raise UserError("only the default scale_attn_weights and scale_attn_by_inverse_layer_idx are supported")
    return {
        "family": "gpt2",
        "hidden": config.n_inner or 4 * config.n_embd,
        "activation": config.activation_function,
        "epsilon": config.layer_norm_epsilon,
        "learned_positions": True,
    }


def _llama(config: Any) -> dict[str, Any]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    llama = config.model_type == "llama"
    return {
        "family": "llama",
        "groups": config.num_key_value_heads,
        "head_size": size,
        "hidden": config.intermediate_size,
        "activation": config.hidden_act,
        "epsilon": config.rms_norm_eps,
        "rms_norm": True,
        "gated": True,
        "attention_bias": llama and config.attention_bias,
        "out_bias": llama and config.attention_bias,
        "mlp_bias": llama and config.mlp_bias,
        **_rotary(config, size),
    }


def _mistral(config: Any) -> dict[str, Any]:
    return _llama(config) | {"reach": (config.sliding_window,) * config.num_hidden_layers * bool(config.sliding_window)}


def _qwen2(config: Any) -> dict[str, Any]:
    windows = {"sliding_attention": config.sliding_window, "full_attention": config.max_position_embeddings}
    reach = tuple(windows[kind] for kind in config.layer_types) if config.sliding_window else ()
    return _llama(config) | {"attention_bias": True, "reach": reach}


def _rotary(config: Any, size: int) -> dict[str, Any]:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        raise UserError(f"rope type {rope['rope_type']!r} is not supported")
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    scaling = tuple(rope[key] for key in keys) if rope["rope_type"] == "llama3" else ()
    return {"rotary_size": size, "rotary_base": rope["rope_theta"], "rotary_scaling": scaling}


MODEL_TYPES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "gpt_neox": _gpt_neox,
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
}


def read_architecture(folder: Path, name: str) -> Architecture:
    try:
        return _read(folder)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def _read(folder: Path) -> Architecture:
    """transformers reads the file, so that old and new spellings and defaults mean what they mean there."""
    from transformers import AutoConfig

    try:
        stated = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"config.json is not a JSON object: {error}") from error
    if (kind := str(stated.get("model_type"))) not in MODEL_TYPES:
        raise UserError(f"architecture {kind!r} is not supported (only {', '.join(MODEL_TYPES)} are)")
    if "quantization_config" in stated:
        raise UserError("quantized weights are not supported")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"cannot read config.json: {first_line(error)}") from error
    own = MODEL_TYPES[kind](config)
    if own["activation"] not in ACTIVATIONS:
        raise UserError(f"activation {own['activation']!r} is not supported")
    if config.max_position_embeddings < WINDOW:
        raise UserError(f"its context of {config.max_position_embeddings} tokens is shorter than a window")
    end = config.eos_token_id
    ends = () if end is None else (end,) if isinstance(end, int) else tuple(end)
    starts = (config.bos_token_id, *ends, 0)
    shared = {
        "vocab": config.vocab_size,
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "groups": config.num_attention_heads,
        "head_size": config.hidden_size // config.num_attention_heads,
        "context": config.max_position_embeddings,
        "tied": config.tie_word_embeddings,
        "beginning_of_text": next(id_ for id_ in starts if id_ is not None and 0 <= id_ < config.vocab_size),
        "end_of_text": ends,
    }
    own["activation"] = ACTIVATIONS[own["activation"]]
    return Architecture(**shared | own)
