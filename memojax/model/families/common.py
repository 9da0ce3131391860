"""What the families' files are written with."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from memojax.errors import UserError
from memojax.model.architecture import Architecture
from memojax.model.refusals import unimplemented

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
    fused_mlp: bool = False  # One matrix holds the gate's outputs, and then those of `up`.
    gain_offset: float = 0  # A norm's gain is its stored weight plus this.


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


def with_windows(architecture: Architecture, window: int | None, kinds: Sequence[str] | None = None) -> Architecture:
    """Adds a sliding window to the layers of that kind, or to all layers if there are no `kinds`."""
    kinds = kinds or ["sliding_attention"] * architecture.layers
    reaches = {"sliding_attention": window or 0, "full_attention": architecture.context}
    if unknown := set(kinds) - reaches.keys():
        raise unimplemented("layer_types", min(unknown))
    return dataclasses.replace(architecture, reach=tuple(reaches[kind] for kind in kinds) if window else ())
