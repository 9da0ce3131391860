"""What a model's or an adapter's config may ask for that we do not compute, and what the user can do instead."""

from typing import Any

from memojax.errors import UserError
from memojax.model.families import MODEL_TYPES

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

MERGE_ADVICE = (
    "merge it with peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(MERGED), "
    "save the tokenizer there too, and give that folder as the model"
)
# peft gains settings often, so an adapter may use only those that we implement or know to concern training alone.
_LORA_SETTINGS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "rank_pattern", "lora_alpha"),
    *("alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "bias", "lora_bias", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "merge_weights"),
    *("init_lora_weights", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Other ways to start an adapter, such as PiSSA, change the base model too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# These adapters add no update to the weights, so peft cannot merge them either.
_PROMPTS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "ADAPTION_PROMPT", "CPT")


def check_model(stated: dict[str, Any]) -> None:
    """Takes the contents of config.json."""
    kind, text = str(stated.get("model_type")), stated.get("text_config")
    settings = stated | (text if isinstance(text, dict) else {})
    if "moe" in kind or any(settings.get(key) for key in _EXPERTS):
        raise UserError(
            f"it is a mixture of experts ({kind}), which is not supported; use a dense model of one of these types: "
            + ", ".join(MODEL_TYPES)
        )
    if kind not in MODEL_TYPES:
        raise UserError(f"architecture {kind!r} is not supported (only {', '.join(MODEL_TYPES)} are)")
    if key := next((key for key in _QUANTIZATION if settings.get(key) is not None), None):
        raise UserError(
            f"its weights are quantized ({key}), which is not supported; use the model that it was made from, or "
            "save it in 16 bits with transformers' model.dequantize().save_pretrained(FOLDER)"
        )
    for key in _UNIMPLEMENTED:
        if settings.get(key):
            raise unimplemented(key, settings[key])
    if settings.get("is_causal") is False:
        raise unimplemented("is_causal", False)


def unimplemented(setting: str, value: Any) -> UserError:
    return UserError(f"the setting {setting}={value!r:.60} changes the model's output, and is not supported")


def check_adapter(name: str, stated: dict[str, Any]) -> None:
    """Takes the contents of adapter_config.json."""
    kind = stated.get("peft_type")
    if kind in _PROMPTS:
        raise UserError(
            f"{name} is a {kind} adapter, which adds to the prompt and cannot be merged into weights; only LoRA "
            "adapters are supported, and its base model can be given by itself"
        )
    if kind is None:
        raise UserError(f"{name} is an adapter that peft did not save; have its own trainer merge it into its base")
    if kind != "LORA":
        raise UserError(f"{name} is an adapter of type {kind}, and only LoRA is supported; {MERGE_ADVICE}")
    if stated.get("task_type") not in (None, "CAUSAL_LM"):
        raise UserError(f"{name} has task_type={stated['task_type']!r}, and only CAUSAL_LM adapters write text")
    unknown = [key for key in stated if key not in _LORA_SETTINGS and not key.startswith("unsloth_")]
    refused = [key for key in unknown if stated[key]]
    if stated.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise UserError(
            f"{name}: the adapter's setting {refused[0]}={stated[refused[0]]!r:.60} is not supported; if peft can, "
            + MERGE_ADVICE
        )
