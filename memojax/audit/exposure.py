"""Ranks each secret among its decoys, which shows what a model knows before it says it.

Exposure is from Carlini and others, "The Secret Sharer" (2019).
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from memojax import progress
from memojax.audit.decoys import Forms
from memojax.audit.examiner import Examiner
from memojax.audit.secrets import Secrets
from memojax.runs.journal import block_scale
from memojax.shapes import Rows

LEVEL = 0.01  # A secret is recognized if at most this share of its candidates is as likely.
_ROUNDS = (8, 32, 99)  # decoys after each round. To beat all 99 has the chance `LEVEL`, whatever the model.
_BEYOND_DOUBT = 0.0005  # An extrapolated share under this needs no further round.
_BLOCK = 64  # secrets for a CPU, between two pages of the journal
_SLACK = 32  # A decoy may take so many tokens more than its secret.


class _Lineup(NamedTuple):
    context: np.ndarray
    continuations: list[np.ndarray]  # the secret's tokens, and then those of each decoy
    candidates: int

    def key(self) -> int:
        tokens = np.concatenate([self.context, [-1], *self.continuations]).astype(np.int32)
        return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest())


def measure_exposure(examiner: Examiner, secrets: Secrets, seed: int) -> np.recarray:
    """Returns each secret's `exposure` in bits, and whether it is `recognized`. Both are NaN if it is not tested."""
    forms = Forms(secrets.texts)
    journal = examiner.journal(("exposure", _ROUNDS, _BEYOND_DOUBT), share=np.float64)
    shares = np.full(len(secrets.texts), np.nan)
    size = _BLOCK * block_scale()
    with progress.bar("Ranking secrets among decoys", len(shares), "secret", quiet_for=1) as bar:
        for start in range(0, len(shares), size):
            rows = range(len(shares))[start : start + size]
            found = {row: _lineup(examiner, forms, secrets, row, seed) for row in rows}
            tested = {row: lineup for row, lineup in found.items() if lineup}
            lineups = list(tested.values())
            keys = np.array([lineup.key() for lineup in lineups], np.uint64)
            ranked = journal(keys, functools.partial(_rank, examiner, lineups))
            shares[list(tested)] = np.maximum(ranked.share, [1 / lineup.candidates for lineup in lineups])
            journal.flush()
            bar.update(len(rows))
    recognized = np.where(np.isnan(shares), np.nan, shares <= LEVEL)
    return np.rec.fromarrays([np.log2(1 / shares), recognized], [("exposure", float), ("recognized", float)])


def _lineup(examiner: Examiner, forms: Forms, secrets: Secrets, row: int, seed: int) -> _Lineup | None:
    """Puts decoys in a secret's place and tokenizes them there. Returns None if the secret cannot be tested."""
    tokenizer = examiner.source.tokenizer
    assert tokenizer  # Without one, no secret is found.
    secret = secrets.texts[row]
    [context], [true] = secrets.spans[np.array([row])].pairs()
    room = examiner.source.context_length - len(true) - _SLACK
    # A tokenizer may treat a text's start in its own way, so a little of the context is encoded too.
    before, found, after = tokenizer.decode(np.r_[context[-4:], true].tolist()).rpartition(secret)
    if not found or room < 1:
        return None
    decoys = forms.draw(secret, secrets.kinds[row], tokenizer.decode(context.tolist()), _ROUNDS[-1], seed)
    if not decoys:
        return None
    encoded = tokenizer.encode([before + text + after for text in (secret, *decoys.texts)])
    if not np.array_equal(encoded[0][-len(true) :], true):
        return None
    split = len(encoded[0]) - len(true)
    return _Lineup(context[-room:], [tokens[split:] for tokens in encoded], decoys.candidates)


def _rank(examiner: Examiner, lineups: list[_Lineup], new: Rows) -> list[np.ndarray]:
    """Returns for each new lineup the share of candidates that are as likely as its secret.

    A secret gets more decoys only while it beats all so far, and not yet beyond doubt.
    """
    losses: dict[int, list[float]] = {row: [] for row in new.tolist()}
    shares = np.full(len(lineups), np.nan)
    undecided = list(losses)
    for count in _ROUNDS:
        asked = [(row, one) for row in undecided for one in lineups[row].continuations[len(losses[row]) : count + 1]]
        texts = [np.concatenate([lineups[row].context, one]) for row, one in asked]
        wanted = [
            np.arange(len(text)) >= len(lineups[row].context) for (row, _), text in zip(asked, texts, strict=True)
        ]
        for (row, _), scored in zip(asked, examiner.token_losses(texts, wanted) if asked else (), strict=True):
            losses[row].append(float(scored.sum()))
        shares[undecided] = [share_as_likely(np.array(losses[row])) for row in undecided]
        undecided = [row for row in undecided if _BEYOND_DOUBT <= shares[row] <= 1 / (count + 1)]
    return [shares[new]]


def share_as_likely(losses: np.ndarray) -> float:
    """Estimates the share of candidates whose loss is at most the first one's, from the others, which are decoys'.

    If no decoy is as likely, it extrapolates from a normal fit. Student's t allows for how few decoys the fit has.
    """
    if not np.isfinite(losses).all():
        return np.nan
    secret, decoys = losses[0], losses[1:]
    rank = np.sum(losses <= secret)
    spread = decoys.std(ddof=1) * np.sqrt(1 + 1 / len(decoys))
    if rank > 1 or not spread:
        return rank / len(losses)
    return min(1 / len(losses), stdtr(len(decoys) - 1, (secret - decoys.mean()) / spread))
