"""Gemma 3, which is Gemma 2 with norms on queries and keys, and other rotary positions in layers with a window."""

from typing import Any

from memojax.model.architecture import Architecture, unimplemented
from memojax.model.families import gemma2


def architecture(config: Any) -> Architecture:
    if config.attn_logit_softcapping:  # transformers reads this setting but does not apply it, unlike other libraries.
        raise unimplemented("attn_logit_softcapping", config.attn_logit_softcapping)
    return gemma2.architecture(config, query_key_norm="head")
