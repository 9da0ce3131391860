"""The definition applied to a study's windows, each of which is `prefix` tokens and then its suffix."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from memojax.memorization import greedy
from memojax.memorization.policy import Policy
from memojax.model.decoder import Knockout
from memojax.model.model import LanguageModel
from memojax.shapes import POOLINGS, PREFIX, Mask

Windows = Int[np.ndarray, "window position"]
# A few near ties among memorized windows must not cost a whole decoding batch, so they get one this much smaller.
STRAYS_THIN = 32
_STRAYS = 4


class Continued(NamedTuple):
    suffixes: Int[np.ndarray, "window step"]
    attention: Float[np.ndarray, "window pooling layer cell"]


class Judged(NamedTuple):
    losses: Float[np.ndarray, "window token"]
    greedy: Bool[np.ndarray, "window token"]


def memorized(lm: LanguageModel, policy: Policy, windows: Windows, prefix: int = PREFIX) -> Mask:
    """Returns whether greedy decoding from each window's prefix gives exactly its suffix."""
    verdicts = np.empty(len(windows), bool)
    for rows, tokens, added in policy.shown(windows):
        contexts, suffixes = np.hsplit(tokens, [added + prefix])
        verdicts[rows] = greedy.memorized(lm, contexts, suffixes, policy.barred)
    return verdicts


def greedy_suffixes(lm: LanguageModel, policy: Policy, prefixes: Windows, length: int) -> Windows:
    suffixes = np.empty((len(prefixes), length), np.int32)
    for rows, tokens, _ in policy.shown(prefixes):
        suffixes[rows] = lm.generate(tokens, length, barred=policy.barred).tokens
    return suffixes


def token_losses(lm: LanguageModel, policy: Policy, windows: Windows) -> Float[np.ndarray, "window token"]:
    """Returns the loss of each token but the first, which is left out for every model because most have no lead."""
    losses = np.empty((len(windows), windows.shape[1] - 1), np.float32)
    for rows, tokens, added in policy.shown(windows):
        losses[rows] = lm.score(*np.hsplit(tokens, [added + 1]), losses=True).losses
    lm.require_finite(np.isfinite(losses).all())
    return losses


def judged(
    lm: LanguageModel, policy: Policy, windows: Windows, prefix: int = PREFIX, knockout: Knockout | None = None
) -> Judged:
    """Judges the tokens of each window's suffix, each given the true tokens before it.

    Whether all of a suffix's tokens are the greedy ones is float32's answer in any precision.
    """
    shape = len(windows), windows.shape[1] - prefix
    result = Judged(np.empty(shape, np.float32), np.empty(shape, bool))
    for rows, tokens, added in policy.shown(windows):
        contexts, rest = map(lm.sequences, np.hsplit(tokens, [added + prefix]))
        scores = lm.score(contexts, rest, barred=policy.barred, losses=True, knockout=knockout)
        lm.require_finite(np.isfinite(scores.losses).all())
        margins = greedy.settled(lm, contexts, rest, scores.margins, barred=policy.barred, knockout=knockout)
        result.losses[rows], result.greedy[rows] = scores.losses, margins > 0
    return result


def continued(
    lm: LanguageModel, policy: Policy, windows: Windows, likely_memorized: Mask, prefix: int = PREFIX
) -> Continued:
    """Returns each window's greedy suffix, and the pooled attention of its prefix followed by that suffix.

    The lead's rows and columns are left out of the attention. `likely_memorized` only saves time: where it is right,
    one teacher-forced pass takes the place of decoding.
    """
    length = windows.shape[1]
    suffixes = windows[:, prefix:].astype(np.int32)
    cells = np.empty((len(windows), len(POOLINGS), lm.architecture.layers, length * (length + 1) // 2), np.float16)
    for rows, tokens, added in policy.shown(windows):
        contexts, rest = map(lm.sequences, np.hsplit(tokens, [added + prefix]))
        decode = ~likely_memorized[rows]
        if (likely := np.flatnonzero(~decode)).size:
            pairs = contexts.take(likely), rest.take(likely)
            margins, _, cells[rows[likely]] = lm.score(*pairs, barred=policy.barred, attention_from=added)
            # After an overflow the attention is lost too, and decoding makes it again with float32's range.
            overflowed = np.isnan(margins).any(1) | np.isnan(cells[rows[likely], :, -1, -1]).any(1)
            decode[likely] = overflowed | (greedy.settled(lm, *pairs, margins, barred=policy.barred) <= 0).any(1)
        if decode.any():
            few = likely_memorized[rows].all() and decode.sum() <= _STRAYS * lm.runner.replicas
            suffixes[rows[decode]], cells[rows[decode]] = lm.generate(
                contexts.take(decode),
                length - prefix,
                barred=policy.barred,
                attention_from=added,
                thin=STRAYS_THIN if few else 1,
            )
    return Continued(suffixes, cells)
