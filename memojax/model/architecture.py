"""What a model's config.json says: the sizes that any model has, and the settings that our decoder needs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from memojax.errors import UserError, first_line
from memojax.model import families
from memojax.model.cache import cached

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "num_experts_per_tok")
_QUANTIZATION = ("quantization_config", "quantization", "compression_config")
# Each of these changes the output unless it is absent, empty or false.
_UNIMPLEMENTED = (
    "use_bidirectional_attention",
    "add_cross_attention",
    "per_layer_config",
    "rope_interleaved",
    "clip_qkv",
)
# run.json has these fields under other keys.
STORED_KEYS = {
    "hidden_size": "width",
    "intermediate_size": "hidden",
    "num_kv_heads": "groups",
    "sliding_window": "reach",
}
_UNSTATED_CONTEXT = 32768  # for a model that has no limit, such as a recurrent one


class Unsupported(UserError):
    """Our decoder cannot run this model or adapter, although nothing is wrong with its files."""

    def __init__(self, reason: str, advice: str = "use another model") -> None:
        super().__init__(
            f"{reason}. The study, `heads` and `ablate` need memojax's own decoder, while `scan` can audit such a "
            f"model through transformers. For the decoder, {advice}"
        )
        self.reason = reason
        self.advice = advice


def unimplemented(setting: str, value: Any) -> Unsupported:
    return Unsupported(f"the setting {setting}={value!r:.60} is not implemented")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOutline:
    """What is known of any model, whichever backend runs it. run.json records these fields."""

    vocab: int
    layers: int
    context: int
    end_of_text: tuple[int, ...]
    weight_type: str = "float16"  # as the config states it, for planning; loading goes by the tensors themselves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(ModelOutline):
    """All that our decoder needs to know of a model. run.json records these fields too."""

    family: str  # whose names and layout the checkpoint has
    hidden_size: int
    heads: int
    num_kv_heads: int  # of heads that share keys and values
    head_size: int
    intermediate_size: int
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
    sliding_window: tuple[int, ...] = ()  # each layer's sliding window, if any layer has one
    rotary_divisors: tuple[float, ...] = ()  # Linear, YaRN and LongRoPE scaling slow each pair by these factors.
    rotary_gain: float = 1  # YaRN and LongRoPE multiply the turned part of queries and keys by this.
    original_context: int = 0  # Past this length, one of the next two settings changes the rotary rates.
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, in the place of `rotary_divisors`
    dynamic_factor: float = 0
    local_layers: tuple[int, ...] = ()  # These layers have the next base, and no scaling.
    local_rotary_base: float = 0  # If this is 0, those layers have no rotary positions.
    norm_before: bool = True  # Attention and the MLP read the stream through a norm.
    norm_after: bool = False  # They write to the stream through a norm.
    query_key_norm: str = ""  # Queries and keys may be normed by "head", or over the whole "layer".
    attention_scale: float = 0  # If this is 0, scores are divided by the root of the head size.
    embedding_scale: float = 1
    score_cap: float = 0  # If there is one, attention's scores are squeezed to within it by a tanh.
    logit_cap: float = 0
    logit_scale: float = 1
    # Queries grow with the logarithm of their position: by which factor, and in steps of how many positions.
    query_growth: tuple[float, ...] = ()
    tied: bool
    beginning_of_text: int

    @property
    def group_size(self) -> int:
        return self.heads // self.num_kv_heads

    @property
    def rotary_switch(self) -> int:
        """The length past which all positions turn at other rates at once, or 0 if there is none."""
        return self.original_context if self.long_divisors else 0


def read_architecture(folder: Path, name: str) -> Architecture:
    """Reads the config.json in a folder, and raises `Unsupported` if our decoder cannot run the model."""

    def read() -> dict[str, Any]:
        config = load_text_config(folder, name)
        _require_supported(json.loads(path.read_bytes()))
        return vars(families.find(config.model_type).architecture(config))

    path = folder / "config.json"
    fields = cached("configs", [path], read)
    tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return Architecture(**fields | tuples)


def load_text_config(folder: Path, name: str) -> Any:
    """Returns transformers' config of the part of a model that reads text.

    transformers reads the file, so that old and new spellings and defaults mean what they mean there.
    """
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = whole.get_text_config()
        read_outline(config)
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"{name}: cannot read config.json as a language model's: {first_line(error)}") from error
    for key in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "dtype"):
        overruling = getattr(whole, key, None)
        if overruling is not None:
            setattr(config, key, overruling)
    return config


def read_outline(config: Any) -> ModelOutline:
    """Takes a result of `load_text_config`."""
    end_ids = [] if config.eos_token_id is None else config.eos_token_id
    # Without PyTorch the type is a string, and with it an object that prints as "torch.float16".
    weight_type = str(config.dtype).removeprefix("torch.")
    return ModelOutline(
        vocab=config.vocab_size,
        layers=config.num_hidden_layers,
        context=getattr(config, "max_position_embeddings", 0) or getattr(config, "max_seq_len", _UNSTATED_CONTEXT),
        end_of_text=(end_ids,) if isinstance(end_ids, int) else tuple(end_ids),
        weight_type=weight_type if weight_type in ("float16", "bfloat16") else "float32",
    )


def _require_supported(stated: dict[str, Any]) -> None:
    """Refuses what no family of ours implements. `stated` is the contents of config.json."""
    model_type = stated["model_type"]
    settings = stated | (stated.get("text_config") or {})
    advice = f"use a dense model of one of these types: {', '.join(families.MODEL_TYPES)}"
    if "moe" in model_type or any(map(settings.get, _EXPERTS)):
        raise Unsupported(f"the model is a mixture of experts ({model_type})", advice)
    for one in (model_type, settings["model_type"]):
        if one not in families.MODEL_TYPES:
            raise Unsupported(f"the architecture {one!r} is not implemented", advice)
    for key in _QUANTIZATION:
        if settings.get(key) is not None:
            raise Unsupported(
                f"the weights are quantized ({key})",
                "use the model that it was made from, or save it in 16 bits with transformers' "
                "model.dequantize().save_pretrained(FOLDER)",
            )
    for key in _UNIMPLEMENTED:
        if settings.get(key):
            raise unimplemented(key, settings[key])
    if settings.get("is_causal") is False:
        raise unimplemented("is_causal", False)
    # Beside a vision tower transformers ignores this setting, unlike other libraries.
    if model_type == "gemma3" and settings.get("final_logit_softcapping"):
        raise unimplemented("final_logit_softcapping", settings["final_logit_softcapping"])


def layer_label(layer: int) -> str:
    """Layers and heads count from 0 wherever they are shown, as they do in arrays."""
    return f"L{layer}"


def head_label(layer: int, head: int) -> str:
    return f"{layer_label(layer)}H{head}"
