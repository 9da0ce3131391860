"""Gemma 3, which is Gemma 2 with norms on queries and keys, and other rotary positions in layers with a window.

The text model may stand alone (`gemma3_text`) or beside a vision tower (`gemma3`), which text never passes through.
"""

from dataclasses import replace
from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import gemma2
from memojax.model.families.scalings import with_rotary
from memojax.model.refusals import unimplemented


def architecture(config: Any) -> Architecture:
    text = config if config.model_type == "gemma3_text" else _text_config(config)
    if text.attn_logit_softcapping:  # transformers reads this setting but does not apply it, unlike other libraries.
        raise unimplemented("attn_logit_softcapping", text.attn_logit_softcapping)
    local = text.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        raise unimplemented("rope_parameters.sliding_attention.rope_type", local["rope_type"])
    own = gemma2.derived(text, text.rope_parameters["full_attention"])
    return replace(
        own,
        query_key_norm="head",
        local_layers=tuple(layer for layer, kind in enumerate(text.layer_types) if kind == "sliding_attention"),
        local_rotary_base=with_rotary(own, local).rotary_base,
    )


def _text_config(config: Any) -> Any:
    """Returns the text model's config, with the settings that the whole model's overrules."""
    text = config.text_config
    if text.final_logit_softcapping:  # Beside a vision tower, transformers does not apply this one either.
        raise unimplemented("final_logit_softcapping", text.final_logit_softcapping)
    for key in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "dtype"):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, value)
    return text
