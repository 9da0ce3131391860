"""Where each family's checkpoints keep the decoder's weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from memojax.lm.architecture import Architecture


class Layout(NamedTuple):
    prefix: str  # which a checkpoint of the model without its head lacks
    block: str
    outer: dict[str, str]
    parts: dict[str, str | tuple[str, ...]]
    inputs_first: bool = False  # kernels are stored [input, output]
    grouped: bool = False  # queries, keys and values are stored head by head


LAYOUTS = {
    "gpt_neox": Layout(
        "gpt_neox.",
        "layers",
        {"embedding": "embed_in", "final_norm": "final_layer_norm"},
        {
            "attention_norm": "input_layernorm",
            "qkv": "attention.query_key_value",
            "out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        },
        grouped=True,
    ),
    "gpt2": Layout(
        "transformer.",
        "h",
        {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"},
        {
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        inputs_first=True,
    ),
    "llama": Layout(
        "model.",
        "layers",
        {"embedding": "embed_tokens", "final_norm": "norm"},
        {
            "attention_norm": "input_layernorm",
            "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "gate": "mlp.gate_proj",
            "up": "mlp.up_proj",
            "down": "mlp.down_proj",
        },
    ),
}
_UNEMBEDDINGS = ("embed_out.weight", "lm_head.weight")


def sources(ours: str, architecture: Architecture, present: set[str]) -> tuple[str, ...]:
    """The checkpoint's names for the tensors that make one of our weights."""
    layout = LAYOUTS[architecture.family]
    if ours == "unembedding":
        tied = sources("embedding", architecture, present)
        absent = tied if architecture.tied else (_UNEMBEDDINGS[architecture.family != "gpt_neox"],)
        return next(((name,) for name in _UNEMBEDDINGS if name in present), absent)
    prefix = layout.prefix if any(name.startswith(layout.prefix) for name in present) else ""
    first, *rest = ours.split(".")
    leaf = "bias" if ours.endswith(".bias") else "weight"
    if first in layout.outer:
        return (f"{prefix}{layout.outer[first]}.{leaf}",)
    parts = layout.parts[rest[0]]
    return tuple(f"{prefix}{layout.block}.{first}.{p}.{leaf}" for p in ((parts,) if isinstance(parts, str) else parts))


def arrange(
    ours: str, architecture: Architecture, names: tuple[str, ...], read: Callable[..., np.ndarray]
) -> np.ndarray:
    """One of our weights from its `sources`. Tensors of the wrong shape may raise ValueError."""
    layout = LAYOUTS[architecture.family]
    tensors = [read(name).T if ours.endswith(".kernel") and not layout.inputs_first else read(name) for name in names]
    if ".qkv." not in ours or layout.grouped:
        return tensors[0]
    outer = tensors[0].shape[:-1]
    parts = tensors if len(tensors) == 3 else np.split(tensors[0], 3, axis=-1)
    return np.concatenate([part.reshape(*outer, architecture.groups, -1) for part in parts], -1).reshape(*outer, -1)
