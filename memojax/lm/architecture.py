"""What the decoder needs to know of a model, read from its config.json."""

import dataclasses
import json
from pathlib import Path

from memojax.errors import UserError, first_line
from memojax.shapes import WINDOW

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab: int
    width: int
    layers: int
    heads: int
    hidden: int
    activation: str
    epsilon: float
    parallel_residual: bool
    attention_bias: bool
    rotary_size: int
    rotary_base: float
    tied: bool
    end_of_text: tuple[int, ...]

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def read_architecture(folder: Path, name: str) -> Architecture:
    """transformers reads the file, so that old and new spellings and defaults mean what they mean there."""
    from transformers import AutoConfig

    try:
        stated = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise UserError(f"{name}: config.json is not JSON: {error}") from error
    if stated.get("model_type") != "gpt_neox":
        raise UserError(f"{name}: architecture {stated.get('model_type')!r} is not supported (only gpt_neox is)")
    if "quantization_config" in stated:
        raise UserError(f"{name}: quantized weights are not supported")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"{name}: cannot read config.json: {first_line(error)}") from error
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        raise UserError(f"{name}: rope type {rope['rope_type']!r} is not supported")
    if config.hidden_act not in ACTIVATIONS:
        raise UserError(f"{name}: activation {config.hidden_act!r} is not supported")
    if config.max_position_embeddings < WINDOW:
        raise UserError(f"{name}: its context of {config.max_position_embeddings} tokens is shorter than a window")
    end = config.eos_token_id
    return Architecture(
        vocab=config.vocab_size,
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        hidden=config.intermediate_size,
        activation=ACTIVATIONS[config.hidden_act],
        epsilon=config.layer_norm_eps,
        parallel_residual=config.use_parallel_residual,
        attention_bias=config.attention_bias,
        rotary_size=int(config.hidden_size // config.num_attention_heads * rope["partial_rotary_factor"]),
        rotary_base=rope["rope_theta"],
        tied=config.tie_word_embeddings,
        end_of_text=() if end is None else (end,) if isinstance(end, int) else tuple(end),
    )
