"""What the decoder needs to know of a model, read from its config.json."""

import dataclasses
import json
from pathlib import Path

from memojax.errors import UserError, first_line
from memojax.model import families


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
    weight_type: str = "float16"  # as the config states it, for planning; loading goes by the tensors themselves

    @property
    def group_size(self) -> int:
        return self.heads // self.groups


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
    if (kind := str(stated.get("model_type"))) not in families.MODEL_TYPES:
        raise UserError(f"architecture {kind!r} is not supported (only {', '.join(families.MODEL_TYPES)} are)")
    if "quantization_config" in stated:
        raise UserError("quantized weights are not supported")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"cannot read config.json: {first_line(error)}") from error
    return families.find(kind).architecture(config)


def head_label(layer: int, head: int) -> str:
    """Both count from 0, as in the CMR paper."""
    return f"L{layer}H{head}"
