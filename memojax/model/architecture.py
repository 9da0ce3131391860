"""What the decoder needs to know of a model, read from its config.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from memojax.errors import UserError, first_line
from memojax.model import families, refusals
from memojax.model.cache import cached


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
    rotary_divisors: tuple[float, ...] = ()  # Linear, YaRN and LongRoPE scaling slow each pair by these factors.
    rotary_gain: float = 1  # YaRN and LongRoPE multiply the turned part of queries and keys by this.
    original_context: int = 0  # Past this length, one of the next two settings changes the rotary rates.
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, in the place of `rotary_divisors`
    dynamic_factor: float = 0
    local_layers: tuple[int, ...] = ()  # These layers have the next base, and no scaling.
    local_rotary_base: float = 0
    norm_before: bool = True  # Attention and the MLP read the stream through a norm.
    norm_after: bool = False  # They write to the stream through a norm.
    query_key_norm: str = ""  # Queries and keys may be normed by "head", or over the whole "layer".
    attention_scale: float = 0  # If this is 0, scores are divided by the root of the head size.
    embedding_scale: float = 1
    score_cap: float = 0  # If there is one, attention's scores are squeezed to within it by a tanh.
    logit_cap: float = 0
    tied: bool
    beginning_of_text: int
    end_of_text: tuple[int, ...]
    weight_type: str = "float16"  # as the config states it, for planning; loading goes by the tensors themselves

    @property
    def group_size(self) -> int:
        return self.heads // self.groups

    @property
    def rotary_switch(self) -> int:
        """The length past which all positions turn at other rates at once, or 0 if there is none."""
        return self.original_context if self.long_divisors else 0


def read_architecture(folder: Path, name: str) -> Architecture:
    try:
        fields = cached("configs", [folder / "config.json"], lambda: dataclasses.asdict(_read(folder)))
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return Architecture(**fields | tuples)


def _read(folder: Path) -> Architecture:
    """transformers reads the file, so that old and new spellings and defaults mean what they mean there."""
    from transformers import AutoConfig

    try:
        stated = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"config.json is not a JSON object: {error}") from error
    refusals.check_model(stated)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"cannot read config.json: {first_line(error)}") from error
    return families.find(stated["model_type"]).architecture(config)


def layer_label(layer: int) -> str:
    """Layers and heads count from 0 wherever they are shown, as they do in arrays."""
    return f"L{layer}"


def head_label(layer: int, head: int) -> str:
    return f"{layer_label(layer)}H{head}"
