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


def _share(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Divides, and gives 0 for a share of nothing."""
    return part / np.where(total, total, 1)


def matching(attention: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "..."]:
    """Returns the share of attention on the token after the query's earlier copy, leaving out the first token."""
    first_list = np.arange(1, WORDS + 1)
    on_pattern = attention[..., first_list + WORDS, first_list + 1].sum(-1, float)
    return _share(on_pattern, attention[..., 1:].sum((-2, -1), float))


def lag_scores(scores: Float[np.ndarray, "... query key"]) -> Float[np.ndarray, "... lag cue"]:
    """Returns the scores from each word of the second list to the neighbours of its earlier copy."""
    return scores[..., _CUES + WORDS, _CUES + LAGS[:, None]].astype(float)


def copying(decoder: Decoder) -> Float[np.ndarray, "layer head"]:
    """Returns the sum of the eigenvalues of each head's circuit from token to logits, over the sum of their sizes.

    The norms' gains and centring are folded into the weights, be the norm before the head or after it. What a norm
    divides by is a positive number, which the ratio does not depend on. Biases are left out, and so is a cap on the
    logits, which keeps their order. A head that writes nothing gets 0.
    """
    architecture = decoder.architecture

    def read(parameter: Any, place: Any = ...) -> np.ndarray:
        return devices.gather(parameter[place]).astype(np.float32)

    def gain(norm: Norm | None, place: int) -> np.ndarray | int:
        return 1 if norm is None else read(norm.scale, place)

    def centred(vectors: np.ndarray) -> np.ndarray:
        return vectors if architecture.rms_norm else vectors - vectors.mean(-1, keepdims=True)

    # The part of the circuit that all heads share goes from the residual stream to the logits, and back in as tokens.
    embedding, unembedding = devices.gather((decoder.embedding[...], decoder.unembedding))
    mean = unembedding.mean(0, float).astype(np.float32)  # What raises every logit alike copies nothing.
    final_gain = read(decoder.final_norm.scale)
    shared: Any = 0
    for start in range(0, architecture.vocab, _BAND):
        band = slice(start, start + _BAND)
        shared += centred((unembedding[band] - mean) * final_gain).T @ centred(embedding[band].astype(np.float32))
    scores = []
    for block in decoder.blocks:
        for place in range(len(block.layers)):
            # What the heads read and what they write are both [head, head size, hidden size].
            values = np.moveaxis(block.by_group(devices.gather(block.qkv.merged(place)).T)[:, :, -1], 0, -1)
            reads = centred(values * gain(block.attention_norm, place)).repeat(architecture.group_size, axis=0)
            outputs = centred(devices.gather(block.out.merged(place)).T * gain(block.out_norm, place))
            writes = np.reshape(outputs @ shared, reads.shape)
            eigenvalues = np.linalg.eigvals((writes @ reads.mT).astype(float))
            scores.append(_share(eigenvalues.real.sum(1), abs(eigenvalues).sum(1)))
    return np.array(scores)
