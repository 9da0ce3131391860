"""Our decoder behind the protocol of a language model. It takes and gives NumPy arrays, with rows of any lengths."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from memojax.backends.jax import scoring
from memojax.backends.jax.decoding import Decoded, Orders, decode
from memojax.backends.jax.passes import Score, Scored, Shared
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import Sequences, SequencesLike, as_sequences, buckets, candidate_ids, round_up
from memojax.backends.jax.tolerance import Margins, MarginTolerance
from memojax.backends.jax.unembedding import NOT_FINITE, Suppressed
from memojax.errors import UserError
from memojax.lm import NO_TOKEN, Comparison, Counts, LanguageModel, Sampling, Texts, TokenScores, Written
from memojax.model.block import Knockout
from memojax.model.source import Source
from memojax.shapes import Rows


class JaxModel(LanguageModel):
    def __init__(self, source: Source, runner: Runner, precision: str) -> None:
        self.source = source
        self.runner = runner
        self.precision = precision
        self.decoder = runner.decoder
        self.architecture = runner.decoder.architecture
        floor = {"float16": 0.25, "bfloat16": 1.5}.get(self.decoder.blocks[0].qkv.kernel.dtype.name, 0.5)
        self.tolerance = MarginTolerance(floor if precision == "mixed" else 0)
        self._rough = scoring.RoughScoring()

    def score_tokens(self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False) -> TokenScores:
        self._require_scorable(texts, positions)
        scores = scoring.Scorer(self.runner, sampling, zscores)(texts, positions)
        self.require_finite(np.isfinite(scores.losses).all())
        return scores

    def score_roughly(
        self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False
    ) -> tuple[TokenScores, float]:
        """Uses 16 bits for a large job, on a device that is faster in them. Top-k has too many close calls for that."""
        runner = self.runner
        is_large = runner.flops(sum(map(len, texts)) / runner.replicas) > runner.tuning.rough_flops
        if is_large and not sampling.top_k and (self.precision == "mixed" or runner.may_round()):
            self._require_scorable(texts, positions)
            narrow = runner if self.precision == "mixed" else runner.rounded(keep_qkv=True)
            scores = self._rough(scoring.Scorer(runner, sampling, zscores), narrow, texts, positions)
            if scores:
                return scores, self._rough.tolerance
        return super().score_roughly(texts, positions, sampling, zscores)

    def generate_greedily(self, contexts: Texts, steps: Counts, stop_ids: Sequence[int] = ()) -> Written:
        return self.generate(contexts, steps, stop_ids=stop_ids).tokens

    def compare_greedily(
        self, contexts: Texts, continuations: Texts, max_errors: Counts, sampling: Sampling
    ) -> Comparison:
        """Bounds the log-probabilities by the first true tokens, against the text's commonest ones."""
        before, after = self._pairs(contexts, continuations)
        candidates = candidate_ids(np.r_[before.ids[before.filled], after.ids[after.filled]], self.architecture.vocab)
        orders = Orders(after.lengths, after.ids, max_errors)
        tokens, bounds = self._decode(before, orders, Shared(candidates), sampling=sampling)
        is_wrong = (tokens != after.ids[:, : tokens.shape[1]]) & (tokens != NO_TOKEN)
        return Comparison(is_wrong.sum(1), bounds)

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

    def settle(self, margins: Margins, exact: Callable[[Rows], Margins]) -> Margins:
        """Takes margins in this model's precision, and puts `exact` ones in the rows that are close calls."""
        if self.precision == "mixed":
            margins = self.tolerance.settle(margins, exact)
        self.require_finite(not np.isnan(margins).any())
        return margins

    def generate(
        self, contexts: SequencesLike, steps: ArrayLike, suppress_tokens: Suppressed = (), stop_ids: Sequence[int] = ()
    ) -> Decoded:
        """Decodes greedily, as float32 would in any precision. A row ends early only before one of the `stop_ids`.

        `steps` is one number, or a number for each context.
        """
        contexts = self.sequences(contexts)
        counts = np.broadcast_to(np.asarray(steps), contexts.lengths.shape)
        if counts.dtype.kind not in "iu" or (counts < 1).any():
            raise UserError("the number of tokens to generate must be a whole number of at least 1")
        self.require_fit(contexts.lengths + counts)
        orders = Orders(counts, np.zeros((len(counts), 1), int), max_errors=counts)
        return self._decode(contexts, orders, Shared(), suppress_tokens=suppress_tokens, stop_ids=tuple(stop_ids))

    def _decode(self, contexts: Sequences, orders: Orders, shared: Shared, **settings: Any) -> Decoded:
        """Decodes with these settings of a `Decode` pass."""
        # LongRoPE changes its rates after so many tokens. The cache is then of no use, so those rows are read anew.
        early = self.architecture.rotary_switch + 1 - contexts.lengths
        early = np.where((early > 0) & (early < orders.steps), early, orders.steps)
        tokens, bounds = decode(self.runner, contexts, orders._replace(steps=early), shared, **settings)
        self.require_finite((tokens != NOT_FINITE).all())
        tokens = np.pad(tokens, ((0, 0), (0, orders.steps.max(initial=0) - tokens.shape[1])), constant_values=NO_TOKEN)
        rows = np.flatnonzero((early < orders.steps) & ((tokens != NO_TOKEN).sum(1) == early))
        if rows.size:
            longer = [np.r_[contexts.ids[row, : contexts.lengths[row]], tokens[row, : early[row]]] for row in rows]
            settings.pop("sampling", None)
            rest = self.generate(longer, (orders.steps - early)[rows], **settings).tokens
            row, step = np.nonzero(rest != NO_TOKEN)
            tokens[rows[row], early[rows[row]] + step] = rest[row, step]
        return Decoded(tokens, bounds)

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

    def _require_scorable(self, texts: Texts, positions: Texts) -> None:
        read = [text[: wanted[-1] + 1] for text, wanted in zip(texts, positions, strict=True) if len(wanted)]
        self.require_fit(list(map(len, read)))
        self.sequences([np.concatenate(read)] if read else [])

    def _pairs(self, contexts: SequencesLike, continuations: SequencesLike) -> tuple[Sequences, Sequences]:
        """Checks that each context has a continuation, and that the two fit the model."""
        before, after = self.sequences(contexts), self.sequences(continuations)
        if len(before.ids) != len(after.ids):
            raise UserError(f"there are {len(before.ids)} contexts, but {len(after.ids)} continuations")
        self.require_fit(before.lengths + after.lengths)
        return before, after
