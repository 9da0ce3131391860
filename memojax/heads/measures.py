"""What a head does on the repeated prompt, and what its weights would copy."""

from typing import Any

import numpy as np
from jaxtyping import Float

from memojax import devices
from memojax.heads.cmr import LAGS
from memojax.heads.prompt import WORDS
from memojax.model.decoder import Decoder
from memojax.model.layers import Norm

# Places in the first list whose every lag is inside it, so that each lag is a mean over the same queries.
_CUES = np.arange(LAGS[-1] + 1, WORDS - LAGS[-1] + 1)
_BAND = 16384  # tokens at a time, since a large vocabulary takes gigabytes in float32


def matching(attention: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "..."]:
    """Returns the share of attention on the token after the query's earlier copy, leaving out the first token."""
    second = np.arange(WORDS + 1, 2 * WORDS + 1)
    total = attention[..., 1:].sum((-2, -1), dtype=np.float64)
    return attention[..., second, second - WORDS + 1].sum(-1, dtype=np.float64) / np.where(total > 0, total, 1)


def lag_scores(scores: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "... lag cue"]:
    """Returns the scores from each word of the second list to the neighbours of its earlier copy."""
    return scores[..., _CUES + WORDS, _CUES + LAGS[:, None]].astype(np.float64)


def copying(decoder: Decoder) -> Float[np.ndarray, "layer head"]:
    """Returns the sum of the eigenvalues of each head's circuit from token to logits, over the sum of their sizes.

    The norms' gains and centring are folded into the weights, be the norm before the head or after it. What a norm
    divides by is a positive number, which the ratio does not depend on. Biases are left out, and so is a cap on the
    logits, which keeps their order. A head that writes nothing gets 0.
    """
    architecture = decoder.architecture

    def read(parameter: Any, place: Any = ...) -> np.ndarray:
        return devices.gather(parameter[place]).astype(np.float32)

    def gain(norm: Norm | None, place: int) -> np.ndarray:
        return np.ones(architecture.width, np.float32) if norm is None else read(norm.scale, place)

    def centred(array: np.ndarray, axis: int) -> np.ndarray:
        return array if architecture.rms_norm else array - array.mean(axis, keepdims=True)

    embedding, unembedding = devices.gather((decoder.embedding[...], decoder.unembedding))
    # What raises every logit alike copies nothing.
    mean, final_gain = unembedding.mean(0, dtype=np.float64).astype(np.float32), read(decoder.final_norm.scale)
    circuit = np.zeros((architecture.width, architecture.width), np.float32)
    for start in range(0, architecture.vocab, _BAND):
        inputs, logits = (table[start : start + _BAND].astype(np.float32) for table in (embedding, unembedding))
        circuit += centred((logits - mean) * final_gain, 1).T @ centred(inputs, 1)
    scores = []
    layers = [(stack, place) for stack in decoder.blocks for place in range(len(stack.layers))]
    for block, place in layers:
        values = block.by_group(read(block.qkv.kernel, place).T)[:, :, -1]
        values = values * gain(block.attention_norm, place)[:, None, None]
        values = centred(values, 0).swapaxes(0, 1).repeat(architecture.group_size, axis=0)
        outputs = centred(read(block.out.kernel, place).T * gain(block.out_norm, place), 1) @ circuit
        outputs = outputs.reshape(architecture.heads, architecture.head_size, -1)
        eigenvalues = np.linalg.eigvals((outputs @ values).astype(np.float64))
        sizes = np.abs(eigenvalues).sum(1)
        scores.append(eigenvalues.real.sum(1) / np.where(sizes > 0, sizes, 1))
    return np.array(scores)
