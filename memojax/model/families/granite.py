"""Granite, which is Llama with factors on the embedding, on attention's scores, on what blocks write and on logits."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import llama


def architecture(config: Any) -> Architecture:
    # Only norms read the residual stream. So instead of scaling what each block writes, we divide the whole stream by
    # that factor, and the norms' epsilon by its square.
    return llama.variant(
        config,
        bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        embedding_scale=config.embedding_multiplier / config.residual_multiplier,
        epsilon=config.rms_norm_eps / config.residual_multiplier**2,
        attention_scale=config.attention_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
