"""A continuation is memorized if greedy decoding from its context gives exactly it.

Narrow arithmetic may settle a row only by a clear margin, so every answer here is float32's in any precision.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from memojax.errors import UserError
from memojax.kernels.unembedding import Sampling
from memojax.model.decoder import Knockout
from memojax.model.model import LanguageModel, Trial
from memojax.model.passes import Score, Scores
from memojax.model.sequences import Sequences, SequencesLike
from memojax.shapes import Mask

# The first try takes this many tokens of a continuation, against this many rivals. Few rows get past them.
FIRST_TRY, RIVALS = 5, 2048
_ROUGH_TRY = 8  # A rough copy takes more, since it needs a wider margin. It then tries the whole of what is left.
_ROUGH_THIN = 2  # It does so little arithmetic for each byte that its batches must stay in the cache.
# This margin is not rounding. Between float32 passes of two lengths, Pythia-70m's margins move by up to 0.08.
_CLEAR = 0.25
_NOT_WORTH_TRYING = 0.6  # The first try costs a third to a half of the second, so it must refute about as many rows.
_BATCHES_FOR_A_PROBE, _SMALL_PROBE = 8, 4  # With fewer batches, only so many rows tell whether a try pays.
_FEW_FOR_A_ROUND = 8  # So few rows go from the first round of decoding straight to the last.
# Few rows reach the second try and fewer are close calls, so their batches are this many times smaller.
SECOND_TRY_THIN, RECHECK_THIN = 2, 4


def rival_count(vocab: int) -> int:
    return min(RIVALS, -(-vocab // 8))


def _commonest(lm: LanguageModel, *texts: Sequences) -> Int[np.ndarray, " rival"]:
    counts = np.bincount(np.concatenate([part.ids[part.filled] for part in texts]), minlength=lm.architecture.vocab)
    return np.argsort(-counts, kind="stable")[: rival_count(len(counts))].astype(np.int32)


def memorized(
    lm: LanguageModel, contexts: SequencesLike, continuations: SequencesLike, barred: tuple[int, ...] = ()
) -> Mask:
    """Returns whether greedy decoding from each context gives exactly its continuation."""
    contexts, continuations = lm.sequences(contexts), lm.sequences(continuations)
    rough, (count, width) = lm.rough(contexts.lengths.sum()), continuations.ids.shape
    sample = rough.doubt.sample(count) & (rough is not lm)
    rivals, bounds = _commonest(lm, contexts, continuations), np.full((count, width), np.inf, np.float32)

    def unrefuted() -> Mask:
        return ~(bounds.min(1) < -_CLEAR - rough.doubt.limit) | sample

    few = True  # whether few rows get past the tries
    for places in sorted({min(FIRST_TRY, width)} if rough is lm else {min(_ROUGH_TRY, width), width}):
        starts = Sequences(continuations.ids[:, :places], continuations.lengths.clip(0, places), continuations.uniform)
        rows, thin = np.flatnonzero(unrefuted()), 1 if rough is lm else _ROUGH_THIN
        found, pays = _tried(rough, contexts.take(rows), starts.take(rows), rivals, barred, thin)
        # A try that is given up must not erase the one before, whose doubt is measured on these bounds.
        bounds[rows, :places] = np.where(found == np.inf, bounds[rows, :places], found)
        if not pays:
            few = len(rows) < count
            break
    verdicts, done = np.zeros(count, bool), np.zeros(count, bool)
    while (rows := np.flatnonzero(unrefuted() & ~done)).size:  # If the doubt grows, more rows are open again.
        pairs = contexts.take(rows), continuations.take(rows)
        scores = lm.score(*pairs, barred=barred, thin=SECOND_TRY_THIN if few else 1, signs_only=True)
        margins = settled(lm, *pairs, scores.margins, barred=barred)
        verdicts[rows], done[rows] = (margins > 0).all(1), True
        if rough is not lm:
            rough.doubt.observe(margins, bounds[rows], either_way=False)
    return verdicts


def _tried(
    lm: LanguageModel, contexts: Sequences, starts: Sequences, rivals: np.ndarray, barred: tuple[int, ...], thin: int
) -> tuple[Float[np.ndarray, "row place"], bool]:
    """Returns upper bounds on the margins, and whether this try pays. If it does not, most bounds are infinite.

    One better token refutes a row, and one is nearly always among the text's own commonest. So this skips the rest of
    the vocabulary. The caller passes on every close call, so that the choice of rivals never decides one.
    """
    bounds, (count, places) = np.full(starts.ids.shape, np.inf, np.float32), starts.ids.shape

    def try_(rows: np.ndarray) -> None:
        bounds[rows] = lm.score(contexts.take(rows), starts.take(rows), barred=barred, rivals=rivals, thin=thin).margins

    # A few rows from all over show whether the try pays.
    batch, rest = lm.runner.full_batch(Score(contexts.ids.shape[1] + places, places, thin=thin)), np.arange(count)
    if count >= 2 * batch:
        size = batch if count >= _BATCHES_FOR_A_PROBE * batch else min(batch, _SMALL_PROBE)
        try_(probe := (2 * np.arange(size) + 1) * count // (2 * size))
        if (bounds[probe].min(1) >= -_CLEAR - lm.doubt.limit).mean() > _NOT_WORTH_TRYING:
            return bounds, False
        rest = np.delete(rest, probe)
    try_(rest)
    return bounds, True


def settled(
    lm: LanguageModel, contexts: Sequences, continuations: Sequences, margins: np.ndarray, **options: Any
) -> Float[np.ndarray, "row place"]:
    """Returns the margins that `lm.score` gave with these options, with float32's for the rows that are close calls.

    A row is a close call if its least margin is near zero, or if narrow arithmetic overflowed on it. Each row that is
    scored again also shows how far that arithmetic moves a margin, and so what must count as near.
    """
    margins, sample, done = margins.copy(), lm.doubt.sample(len(margins)), np.full(len(margins), not lm.doubt.limit)
    while (rows := np.flatnonzero((sample | ~(np.abs(margins.min(1)) > lm.doubt.limit)) & ~done)).size:
        exact = lm.score(
            contexts.take(rows), continuations.take(rows), exact=True, thin=RECHECK_THIN, **options
        ).margins
        lm.doubt.observe(exact, margins[rows])
        margins[rows], done[rows] = exact, True
    lm.require_finite(not np.isnan(margins).any(), exact=True)
    return margins


def judged(
    lm: LanguageModel,
    contexts: SequencesLike,
    continuations: SequencesLike,
    knockout: Knockout,
    barred: tuple[int, ...],
) -> Scores:
    """Returns each token's margin and loss under each of the knock-out's conditions.

    Whether a whole row's margins are positive is float32's answer.
    """
    pairs = lm.sequences(contexts), lm.sequences(continuations)
    scores = lm.score(*pairs, losses=True, barred=barred, knockout=knockout)
    lm.require_finite(np.isfinite(scores.losses).all())
    margins = [
        settled(lm, *pairs, one, barred=barred, knockout=knockout._replace(heads=heads))
        for one, heads in zip(scores.margins.swapaxes(0, 1), knockout.heads, strict=True)
    ]
    return scores._replace(margins=np.stack(margins, axis=1))


def near_miss_floor(length: Any) -> Any:
    """Returns the fewest right tokens that make a near miss, which is 29 of 32."""
    return -(-29 * length // 32)


def stages(length: Any, spare: Any) -> tuple[Any, ...]:
    """Returns how far `matches` decodes in each round, where `spare` tokens may be wrong.

    Once decoding has left the text it seldom finds its way back, so most rows are out after a few tokens.
    """
    return np.minimum(length, spare + 4), np.minimum(length, 4 * spare + 4), length


def matches(
    lm: LanguageModel,
    contexts: SequencesLike,
    continuations: SequencesLike,
    least: ArrayLike,
    barred: tuple[int, ...] = (),
) -> Int[np.ndarray, " row"]:
    """Returns how many tokens of each continuation free greedy decoding gets right, or -1 if that is under `least`."""
    return matches_and_ceilings(lm, contexts, continuations, least, barred)[0]


def matches_and_ceilings(
    lm: LanguageModel,
    contexts: SequencesLike,
    continuations: SequencesLike,
    least: ArrayLike,
    barred: tuple[int, ...] = (),
    sampling: Sampling | None = None,
) -> tuple[Int[np.ndarray, " row"], Float[np.ndarray, " row"]]:
    """Returns `matches`, and an upper bound on the log-probability that this `sampling` gives each continuation.

    The bound comes from the first few tokens, with a softmax over the text's commonest tokens alone.
    """
    contexts, continuations = lm.sequences(contexts), lm.sequences(continuations)
    lengths = continuations.lengths
    lm.require_fit(contexts, lengths)
    if np.shape(least) not in ((), lengths.shape):
        raise UserError(f"there are {len(lengths)} continuations, but {np.size(least)} least counts")
    spare = lengths - np.asarray(least, np.int64)
    wrong, decoded = np.zeros_like(lengths), np.zeros_like(lengths)
    ceilings = np.zeros(len(lengths))
    for number, steps in enumerate(stages(lengths, spare)):
        rows = np.flatnonzero((wrong <= spare) & (steps > decoded))
        if rows.size > (_FEW_FOR_A_ROUND if number == 1 else 0):
            trial = (
                Trial(continuations.take(rows), sampling, _commonest(lm, contexts, continuations))
                if sampling and not number
                else None
            )
            written, _, bounds = lm.generate(
                contexts.take(rows), steps[rows], barred=barred, thin=2**number, trial=trial
            )
            if bounds is not None:
                ceilings[rows] = bounds.sum(1)
            wrong[rows] = ((written != continuations.ids[rows, : written.shape[1]]) & (written >= 0)).sum(1)
            decoded[rows] = steps[rows]
    return np.where(wrong <= spare, lengths - wrong, -1), ceilings
