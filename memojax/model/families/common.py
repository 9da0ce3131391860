"""What the families' files are written with."""

import dataclasses
from typing import Any, NamedTuple

from memojax.errors import UserError
from memojax.model.architecture import Architecture

_ACTIVATIONS = {"gelu": "gelu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class Layout(NamedTuple):
    """Where a family's checkpoints keep the decoder's weights. The keys are the decoder's own names for them."""

    prefix: str  # which a checkpoint of the model without its head lacks
    block: str
    outer: dict[str, str]
    parts: dict[str, tuple[str, ...]]
    head: str = "lm_head"
    inputs_first: bool = False  # Matrices are stored [input, output].
    grouped: bool = False  # Queries, keys and values are stored head by head.


def plain(config: Any, family: str, hidden: int, activation: str, epsilon: float) -> Architecture:
    """Reads the settings that all families spell alike, and leaves the others at their defaults."""
    if activation not in _ACTIVATIONS:
        raise UserError(f"activation {activation!r} is not supported")
    end = config.eos_token_id
    ends = () if end is None else (end,) if isinstance(end, int) else tuple(end)
    starts = (config.bos_token_id, *ends, 0)
    # Without PyTorch the type is a string, and with it an object that prints as "torch.float16".
    stated = str(config.dtype).removeprefix("torch.")
    return Architecture(
        family=family,
        vocab=config.vocab_size,
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        groups=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        hidden=hidden,
        context=config.max_position_embeddings,
        activation=_ACTIVATIONS[activation],
        epsilon=epsilon,
        tied=config.tie_word_embeddings,
        beginning_of_text=next(id_ for id_ in starts if id_ is not None and 0 <= id_ < config.vocab_size),
        end_of_text=ends,
        weight_type=stated if stated in ("float16", "bfloat16") else "float32",
    )


def with_rotary(architecture: Architecture, config: Any, share: float = 1) -> Architecture:
    """Adds rotary positions, which turn this share of each head."""
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        raise UserError(f"rope type {rope['rope_type']!r} is not supported")
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return dataclasses.replace(
        architecture,
        rotary_size=int(architecture.head_size * share),
        rotary_base=rope["rope_theta"],
        rotary_scaling=tuple(rope[key] for key in keys) if rope["rope_type"] == "llama3" else (),
    )
