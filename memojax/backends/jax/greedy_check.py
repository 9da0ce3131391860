"""Finds out, with as little work as it can, whether the last tokens of each row are the greedy ones.

Three cheap passes serve that: one over a few tokens and a few candidates, the blocks in 16 bits, and the unembedding in
16 bits. Each has a `MarginTolerance`, so every row's least margin has the sign that float32 gives it.
"""

import functools

import numpy as np

from memojax.backends.jax.model import JaxModel
from memojax.backends.jax.passes import Scored, Shared, Unembed
from memojax.backends.jax.scoring import unembed
from memojax.backends.jax.sequences import candidate_ids
from memojax.backends.jax.sizing import RECHECK_DIVISOR
from memojax.backends.jax.tolerance import SAMPLE_ROWS, Margins, MarginTolerance
from memojax.backends.jax.unembedding import RoundedTable, round_table
from memojax.shapes import Rows, Windows

FIRST_TRY = 5  # Few rows get past so many tokens of their suffix.
_ROUNDED_TRY = 8  # A rounded model takes more, since it needs a wider margin. It then tries the whole of what is left.
_ROUNDED_DIVISOR = 2  # It does so little arithmetic for each byte that its batches must stay in the cache.
SECOND_TRY_DIVISOR = 2  # Few rows reach the pass over the whole vocabulary, so it has smaller batches.
_WORTH_TRYING = 0.4  # A try costs a third to a half of the whole pass, so it must rule out about as many rows.
_BATCHES_FOR_A_PROBE = 8  # With fewer batches, a few rows and not a whole batch show whether a try pays.
_SMALL_PROBE = 4
_PROGRAMS_FOR_ROUNDING = 10  # Making and measuring copies in bfloat16 costs about as much as compiling so many.


class GreedyCheck:
    def __init__(self, lm: JaxModel) -> None:
        self._lm = lm
        self._rounds = False
        self.model_tolerance = MarginTolerance(floor=0.75, ceiling=6, of_bounds=True)
        # Here a row is one token, and a small margin moves as far as a large one.
        self.table_tolerance = MarginTolerance(floor=0.25, ceiling=1.5, sample_rows=32 * SAMPLE_ROWS, near_share=1)

    @functools.cached_property
    def rounded_model(self) -> JaxModel:
        return JaxModel(self._lm.source, self._lm.runner.rounded(), "mixed")

    @functools.cached_property
    def _rounded_table(self) -> RoundedTable:
        return round_table(self._lm.decoder.unembedding)

    def margins(self, tokens: Windows, split: int, suppress_tokens: tuple[int, ...]) -> Margins:
        """Returns margins of the tokens from `split` on. In rows that are ruled out, they are upper bounds.

        One better token rules a row out, and there nearly always is one among the text's own commonest. So the tries
        skip the rest of the vocabulary.
        """
        count, length = tokens.shape
        suffix = length - split
        lm, tolerance = self._lm, self._lm.tolerance
        tries, divisor = {min(FIRST_TRY, suffix)}, 1
        if self._rounding_pays(count * split) and self.model_tolerance.is_useful:
            lm, tolerance = self.rounded_model, self.model_tolerance
            tries, divisor = {min(_ROUNDED_TRY, suffix), suffix}, _ROUNDED_DIVISOR
        shared = Shared(candidate_ids(tokens, lm.architecture.vocab))
        bounds = np.full((count, suffix), np.inf, np.float32)

        def try_rows(rows: Rows, tried: int) -> None:
            pass_ = lm.scoring(split + tried, tried, suppress_tokens, batch_divisor=divisor)
            bounds[rows, :tried] = lm.score_at(pass_, tokens[rows], split + np.arange(tried), shared).scores.margins

        few_are_left = True
        for tried in sorted(tries):
            rows = np.flatnonzero(~tolerance.decides(bounds, upper_bounds=True) | tolerance.sample(count))
            probe = _probe(rows, lm.runner.full_batch(lm.scoring(split + tried, tried, batch_divisor=divisor)))
            if probe.size:
                try_rows(probe, tried)
                if tolerance.decides(bounds[probe], upper_bounds=True).mean() < _WORTH_TRYING:
                    few_are_left = len(rows) < count
                    break
            if rows.size:
                try_rows(np.setdiff1d(rows, probe), tried)

        def exact(rows: Rows) -> Margins:
            divisor = SECOND_TRY_DIVISOR if few_are_left else 1
            return self.score(tokens[rows], split, suppress_tokens, batch_divisor=divisor).scores.margins

        return tolerance.settle(bounds, exact, upper_bounds=True)

    def score(
        self,
        tokens: Windows,
        split: int,
        suppress_tokens: tuple[int, ...],
        attention_from: int | None = None,
        batch_divisor: int = 1,
    ) -> Scored:
        """Scores the tokens from `split` on against the whole vocabulary. Large margins may be a little off."""
        lm = self._lm
        positions = np.arange(split, tokens.shape[1])
        pass_ = lm.scoring(
            tokens.shape[1], len(positions), suppress_tokens, attention_from=attention_from, batch_divisor=batch_divisor
        )
        rounds = self._rounding_pays(tokens.size) and self.table_tolerance.is_useful
        scored = lm.score_at(pass_, tokens, positions, Shared(rounded_table=self._rounded_table if rounds else None))
        margins = scored.scores.margins
        if rounds:
            hidden = scored.hidden.reshape(margins.size, -1)
            targets = tokens[:, split:].ravel()
            pass_of_tokens = Unembed(length=16, suppress_tokens=suppress_tokens)
            by_token = self.table_tolerance.settle(
                margins.reshape(-1, 1),
                lambda some: unembed(lm.runner, pass_of_tokens, hidden[some], targets[some]).margins[:, None],
            )
            margins[:] = by_token.reshape(margins.shape)
        recheck = lm.scoring(pass_.length, pass_.scored, suppress_tokens, exact=True, batch_divisor=RECHECK_DIVISOR)
        margins[:] = lm.settle(margins, lambda rows: lm.score_at(recheck, tokens[rows], positions).scores.margins)
        return scored

    def _rounding_pays(self, tokens: int) -> bool:
        """Copies in bfloat16 are made once a call has so many tokens that it pays for their programs."""
        runner = self._lm.runner
        if self._lm.precision == "float32" and runner.may_round():
            self._rounds |= runner.outweighs_compiling(tokens / _PROGRAMS_FOR_ROUNDING)
        return self._rounds


def _probe(rows: Rows, batch: int) -> Rows:
    """Picks a few rows from all over, which show whether a try pays. A job of under two batches needs none."""
    if len(rows) < 2 * batch:
        return rows[:0]
    size = batch if len(rows) >= _BATCHES_FOR_A_PROBE * batch else min(batch, _SMALL_PROBE)
    return rows[(2 * np.arange(size) + 1) * len(rows) // (2 * size)]
