"""Our decoder behind the protocol of a language model. It takes and gives NumPy arrays, with rows of any lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from memojax.backends import rounds
from memojax.backends.jax.packing import packed, packs
from memojax.backends.jax.passes import Encode, Generate, Generated, Score, Scored, Shared, Unembed
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import Sequences, SequencesLike, as_sequences, buckets, candidate_ids, round_up
from memojax.backends.jax.tolerance import Margins, MarginTolerance
from memojax.backends.jax.unembedding import NOT_FINITE
from memojax.errors import UserError
from memojax.lm import NO_TOKEN, Comparison, Counts, LanguageModel, Sampling, Texts, TokenScores, Written
from memojax.model.decoder import Knockout
from memojax.model.source import Source
from memojax.shapes import Rows

_BATCHES_AT_ONCE = 16  # The hidden states of so many batches wait on the host to be unembedded.


class JaxModel(LanguageModel):
    def __init__(self, source: Source, runner: Runner, precision: str) -> None:
        self.source = source
        self.runner = runner
        self.precision = precision
        self.decoder = runner.decoder
        self.architecture = runner.decoder.architecture
        floor = 1.5 if self.decoder.embedding.dtype == "bfloat16" else 0.5
        self.tolerance = MarginTolerance(floor if precision == "mixed" else 0)

    def score_tokens(self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False) -> TokenScores:
        """Packs the texts into rows as prefix trees. A token that several texts of a row share is scored once."""
        ends = np.cumsum([0, *map(len, positions)])
        scores = np.empty((len(TokenScores._fields), ends[-1]), np.float32)
        # Nothing from a text's last scored token on needs to be read.
        read = [text[: wanted[-1] if len(wanted) else 0] for text, wanted in zip(texts, positions, strict=True)]
        self.require_fit([len(text) + 1 for text in read])
        may_share = not self.architecture.original_context  # Rotary rates may depend on the length of the text.
        for size, rows in packs(read, self.architecture.context, may_share).items():
            at_once = _BATCHES_AT_ONCE * self.runner.full_batch(Encode(size))
            for first in range(0, len(rows), at_once):
                some = rows[first : first + at_once]
                numbers = [number for row in some for number, _ in row]
                tokens, *layout, parents = packed(some, size, read, positions)
                hidden = np.concatenate(self.runner.run(Encode(size), (self.sequences(tokens).ids, *layout)))
                targets = self.sequences([np.concatenate([texts[n][positions[n]] for n in numbers], dtype=int)]).ids[0]
                pairs = parents * self.architecture.vocab + targets
                _, distinct, copies = np.unique(pairs, return_index=True, return_inverse=True)
                found = self.unembed(Unembed(64, sampling, zscores), hidden[parents[distinct]], targets[distinct])
                places = np.concatenate([np.arange(ends[number], ends[number + 1]) for number in numbers])
                scores[:, places] = np.take(found, copies, axis=1)
        result = TokenScores(*scores)
        self.require_finite(np.isfinite(result.losses).all())
        return result

    def generate_greedily(self, contexts: Texts, steps: Counts, stop_ids: Sequence[int] = ()) -> Written:
        tokens = self.generate(contexts, steps).tokens
        return np.where(np.isin(tokens, stop_ids).cumsum(1) > 0, NO_TOKEN, tokens)

    def compare_greedily(
        self, contexts: Texts, continuations: Texts, max_errors: Counts, sampling: Sampling
    ) -> Comparison:
        """Decodes in rounds. The first also bounds the log-probabilities, against the text's commonest tokens."""
        before, after = self._pairs(contexts, continuations)
        candidates = candidate_ids(np.r_[before.ids[before.filled], after.ids[after.filled]], self.architecture.vocab)
        bounds = np.zeros(len(contexts))

        def generate(rows: Rows, steps: Counts, number: int) -> Written:
            if number or self.architecture.dynamic_factor:
                return self.generate(before.take(rows), steps, batch_divisor=2**number).tokens
            found = self._generate(before.take(rows), steps, after.take(rows), Shared(candidates), sampling=sampling)
            bounds[rows] = found.log_probability_bounds.sum(1)
            return found.tokens

        return Comparison(rounds.count_errors(generate, continuations, max_errors), bounds)

    def score(
        self, contexts: SequencesLike, continuations: SequencesLike, knockout: Knockout | None = None, **settings: Any
    ) -> TokenScores:
        """Scores each continuation's tokens, given its context. The `settings` are those of a `Score` pass.

        Past the end of a row, margins are infinite and losses are zero, so a minimum or a sum needs no mask.
        """
        contexts, continuations = self._pairs(contexts, continuations)
        totals = contexts.lengths + continuations.lengths
        lengths = round_up(totals, 2**0.5).clip(max=self.architecture.context)
        rounded = np.c_[lengths, np.minimum(round_up(continuations.lengths, 4), lengths - 1)]
        conditions = knockout.heads.shape[:-2] if knockout else ()
        width = continuations.ids.shape[1]
        margins = np.empty((len(totals), *conditions, width), np.float32)
        losses = np.zeros_like(margins)
        for rows, (length, scored), is_common in buckets(np.c_[totals, continuations.lengths], rounded):
            before = contexts.take(rows)
            tokens = before.placed(0, length) + continuations.take(rows).placed(before.lengths, length)
            positions = np.minimum(before.lengths[:, None] + np.arange(scored), length - 1)
            pass_ = self.scoring(length, scored, **settings if is_common else settings | {"batch_divisor": 2})
            found = self.score_at(pass_, tokens, positions, Shared(knockout=knockout)).scores
            margins[rows, ..., :scored] = found.margins[..., :width]
            if pass_.losses:
                losses[rows, ..., :scored] = found.losses[..., :width]
        filled = continuations.filled[:, None] if conditions else continuations.filled
        losses = np.where(filled, losses, 0)
        return TokenScores(np.where(filled, margins, np.inf), losses=losses if settings.get("losses") else None)

    def scoring(self, *arguments: Any, exact: bool = False, **settings: Any) -> Score:
        """Returns a `Score` pass in this model's precision, unless it must be `exact`."""
        return Score(*arguments, exact=exact or self.precision == "float32", **settings)

    def score_at(self, pass_: Score, tokens: np.ndarray, positions: np.ndarray, shared: Shared = Shared()) -> Scored:
        """Runs the pass on the start of a matrix of tokens. `positions` has a row for each, or one for all."""
        positions = np.broadcast_to(positions, (len(tokens), pass_.scored))
        return self.runner.run(pass_, (tokens[:, : pass_.length], positions), shared)

    def unembed(self, pass_: Unembed, hidden: np.ndarray, targets: np.ndarray) -> TokenScores:
        """Scores any number of single tokens from their hidden states."""
        count = len(targets)
        folded = np.arange(count + -count % pass_.length).reshape(-1, pass_.length).clip(max=count - 1)
        scores = self.runner.run(pass_, (hidden[folded], targets[folded]))
        return jax.tree.map(lambda part: part.ravel()[:count], scores)

    def settle(self, margins: Margins, exact: Callable[[Rows], Margins]) -> Margins:
        """Takes margins in this model's precision, and puts `exact` ones in the rows that are close calls."""
        if self.precision == "mixed":
            margins = self.tolerance.settle(margins, exact)
        self.require_finite(not np.isnan(margins).any())
        return margins

    def generate(self, contexts: SequencesLike, steps: ArrayLike, **settings: Any) -> Generated:
        """Decodes greedily, as float32 would in any precision. The `settings` are those of a `Generate` pass.

        `steps` is one number, or a number for each context. Decoding does not stop at end-of-text.
        """
        contexts = self.sequences(contexts)
        counts = np.broadcast_to(np.asarray(steps), contexts.lengths.shape)
        if counts.dtype.kind not in "iu" or (counts < 1).any():
            raise UserError("the number of tokens to generate must be a whole number of at least 1")
        self.require_fit(contexts.lengths + counts)
        return self._generate(contexts, counts, contexts, Shared(), **settings)

    def _generate(
        self, contexts: Sequences, steps: Counts, true_tokens: Sequences, shared: Shared, **settings: Any
    ) -> Generated:
        """Decodes in buckets of rows of like shape. The `true_tokens` matter only to a pass that has a sampling."""
        # LongRoPE changes its rates after so many tokens. The cache is then of no use, so those rows are read anew.
        early = self.architecture.rotary_switch + 1 - contexts.lengths
        early = np.where((early > 0) & (early < steps), early, steps)
        tokens = np.full((len(steps), steps.max(initial=0)), NO_TOKEN, np.int32)
        bounds = np.zeros(tokens.shape, np.float32)
        rounded = np.c_[round_up(contexts.lengths, 2), round_up(early, 4)]
        for rows, (length, room), is_common in buckets(np.c_[contexts.lengths, early], rounded):
            rows = rows[np.argsort(-early[rows], kind="stable")]  # A batch runs as long as its longest row.
            pass_ = Generate(length, room, **settings if is_common else settings | {"batch_divisor": 4})
            padding = length - contexts.lengths[rows]
            arguments = contexts.take(rows).placed(padding, length), padding, early[rows]
            found = self.runner.run(pass_, (*arguments, true_tokens.take(rows).placed(0, room)), shared)
            row, step = np.nonzero(np.arange(room) < early[rows, None])
            tokens[rows[row], step] = found.tokens[row, step]
            if pass_.sampling:
                bounds[rows[row], step] = found.log_probability_bounds[row, step]
        self.require_finite((tokens != NOT_FINITE).all())
        rows = np.flatnonzero(early < steps)
        if rows.size:
            longer = [np.r_[contexts.ids[row, : contexts.lengths[row]], tokens[row, : early[row]]] for row in rows]
            rest = self.generate(longer, (steps - early)[rows], **settings | {"sampling": None}).tokens
            row, step = np.nonzero(rest != NO_TOKEN)
            tokens[rows[row], early[rows[row]] + step] = rest[row, step]
        return Generated(tokens, None, bounds)

    def sequences(self, given: SequencesLike) -> Sequences:
        """Checks and pads rows of ids of any lengths."""
        return as_sequences(given, self.architecture.vocab)

    def require_fit(self, lengths: ArrayLike) -> None:
        longest = np.max(lengths, initial=0)
        if longest > self.architecture.context:
            raise UserError(f"{self.source.name} takes at most {self.architecture.context} tokens, not {longest}")

    def require_finite(self, is_finite: bool | np.bool_, exact: bool = True) -> None:
        """Refuses results that are not finite. Unless they are `exact`, 16 bits may have overflowed."""
        if not is_finite:
            advice = "its weights may be damaged" if exact or self.precision == "float32" else "try --precision=float32"
            raise UserError(f"{self.source.name} gives values that are not finite; {advice}")

    def _pairs(self, contexts: SequencesLike, continuations: SequencesLike) -> tuple[Sequences, Sequences]:
        """Checks that each context has a continuation, and that the two fit the model."""
        before, after = self.sequences(contexts), self.sequences(continuations)
        if len(before.ids) != len(after.ids):
            raise UserError(f"there are {len(before.ids)} contexts, but {len(after.ids)} continuations")
        self.require_fit(before.lengths + after.lengths)
        return before, after
