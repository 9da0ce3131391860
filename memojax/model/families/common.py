"""What the families' files are written with."""

import dataclasses
from typing import Any, NamedTuple

from memojax.model.architecture import Architecture, read_outline, unimplemented

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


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


def common_architecture(config: Any, activation: str, **settings: Any) -> Architecture:
    """Reads the settings that all families spell alike, and adds a family's own `settings` of `Architecture`."""
    if activation not in _ACTIVATIONS:
        raise unimplemented("activation", activation)
    outline = read_outline(config)
    first_ids = (config.bos_token_id, *outline.end_of_text, 0)
    return Architecture(
        **vars(outline),
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        num_kv_heads=settings.pop("num_kv_heads", config.num_attention_heads),
        head_size=settings.pop("head_size", None) or config.hidden_size // config.num_attention_heads,
        activation=_ACTIVATIONS[activation],
        tied=config.tie_word_embeddings,
        beginning_of_text=next(id_ for id_ in first_ids if id_ in range(outline.vocab)),
        **settings,
    )


def with_windows(architecture: Architecture, window: int | None, layer_types: list[str] | None) -> Architecture:
    """Adds a sliding window to the layers of that type, or to all layers if there are no `layer_types`."""
    layer_types = layer_types or ["sliding_attention"] * architecture.layers
    windows = {"sliding_attention": window or 0, "full_attention": architecture.context}
    if not windows.keys() >= set(layer_types):
        raise unimplemented("layer_types", layer_types)
    return dataclasses.replace(
        architecture, sliding_window=tuple(windows[one] for one in layer_types) if window else ()
    )
