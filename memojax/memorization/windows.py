"""The definition applied to a study's windows, each of which is a prefix and then its suffix."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from memojax.memorization import greedy
from memojax.memorization.policy import Policy
from memojax.model.model import LanguageModel
from memojax.shapes import POOLINGS, Mask, Windows

# A few near ties among memorized windows must not cost a whole decoding batch, so they get one this much smaller.
STRAYS_THIN = 32
_STRAYS = 4


class Continued(NamedTuple):
    suffixes: Int[np.ndarray, "window step"]
    attention: Float[np.ndarray, "window pooling layer cell"]


def memorized(lm: LanguageModel, policy: Policy, windows: Windows) -> Mask:
    """Returns whether greedy decoding from each window's prefix gives exactly its suffix."""
    verdicts = np.empty(len(windows), bool)
    for rows, tokens, added in policy.shown(windows):
        contexts, suffixes = np.hsplit(tokens, [added + policy.shape.prefix])
        verdicts[rows] = greedy.memorized(lm, contexts, suffixes, policy.barred)
    return verdicts


def greedy_suffixes(lm: LanguageModel, policy: Policy, prefixes: Windows) -> Windows:
    suffixes = np.empty((len(prefixes), policy.shape.suffix), np.int32)
    for rows, tokens, _ in policy.shown(prefixes):
        suffixes[rows] = lm.generate(tokens, policy.shape.suffix, barred=policy.barred).tokens
    return suffixes


def token_losses(lm: LanguageModel, policy: Policy, windows: Windows) -> Float[np.ndarray, "window token"]:
    """Returns the loss of each token but the first, which is left out for every model because most have no lead."""
    losses = np.empty((len(windows), windows.shape[1] - 1), np.float32)
    for rows, tokens, added in policy.shown(windows):
        losses[rows] = lm.score(*np.hsplit(tokens, [added + 1]), losses=True).losses
    lm.require_finite(np.isfinite(losses).all())
    return losses


def continued(lm: LanguageModel, policy: Policy, windows: Windows, likely_memorized: Mask) -> Continued:
    """Returns each window's greedy suffix, and the pooled attention of its prefix followed by that suffix.

    The lead's rows and columns are left out of the attention. `likely_memorized` only saves time: where it is right,
    one teacher-forced pass takes the place of decoding.
    """
    suffixes = windows[:, policy.shape.prefix :].astype(np.int32)
    cells = np.empty((len(windows), len(POOLINGS), lm.architecture.layers, policy.shape.cells), np.float16)
    for rows, tokens, added in policy.shown(windows):
        contexts, rest = map(lm.sequences, np.hsplit(tokens, [added + policy.shape.prefix]))
        decode = ~likely_memorized[rows]
        if (likely := np.flatnonzero(~decode)).size:
            pairs = contexts.take(likely), rest.take(likely)
            margins, _, cells[rows[likely]] = lm.score(
                *pairs, barred=policy.barred, attention_from=added, signs_only=True
            )
            # After an overflow the attention is lost too, and decoding makes it again with float32's range.
            overflowed = np.isnan(margins).any(1) | np.isnan(cells[rows[likely], :, -1, -1]).any(1)
            decode[likely] = overflowed | (greedy.settled(lm, *pairs, margins, barred=policy.barred) <= 0).any(1)
        if decode.any():
            few = likely_memorized[rows].all() and decode.sum() <= _STRAYS * lm.runner.replicas
            suffixes[rows[decode]], cells[rows[decode]] = lm.generate(
                contexts.take(decode),
                policy.shape.suffix,
                barred=policy.barred,
                attention_from=added,
                thin=STRAYS_THIN if few else 1,
            )[:2]
    return Continued(suffixes, cells)
