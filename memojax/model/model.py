"""A loaded model, which offers three things: scoring, generating and attention. It takes and gives NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from memojax.errors import UserError
from memojax.kernels.unembedding import NOT_FINITE, Odds, Sampling
from memojax.model.decoder import Knockout
from memojax.model.doubt import Doubt
from memojax.model.packing import packed, packs
from memojax.model.passes import Generate, GenerateAndTry, Generated, Inspect, Read, Score, Scores, Weigh
from memojax.model.runner import Runner
from memojax.model.screen import Screen
from memojax.model.sequences import Sequences, SequencesLike, as_sequences, buckets, round_up
from memojax.model.source import Source
from memojax.model.tokenizer import Tokenizer

# The least doubt about a margin: in mixed precision by the type of the weights, and for a rough copy.
_LEAST_DOUBT, _LEAST_BFLOAT16_DOUBT, _LEAST_ROUGH_DOUBT = 0.5, 1.5, 0.75
_HOPELESS = 6  # Under more doubt than this, a rough copy would rule out too few rows.
_ROUGH_PROGRAMS = 10  # Setting up a rough copy and measuring it costs about as much as so many programs.
_BATCHES_AT_ONCE = 16


class Trial(NamedTuple):
    """True continuations to weigh while the model decodes, against only a few `rivals` in the vocabulary."""

    tokens: Sequences
    sampling: Sampling
    rivals: Int[np.ndarray, " rival"]


class LanguageModel:
    def __init__(self, source: Source, runner: Runner, precision: str) -> None:
        self.source, self.runner, self.precision = source, runner, precision
        self.decoder, self.mesh, self.architecture = runner.decoder, runner.mesh, runner.decoder.architecture
        floor = _LEAST_BFLOAT16_DOUBT if self.decoder.embedding.dtype == jnp.bfloat16 else _LEAST_DOUBT
        # A margin within this limit of zero may have another sign in float32, unless it was scored as `exact`.
        self.doubt = Doubt(0 if precision == "float32" else floor)
        self._rough: LanguageModel | None = None
        self._screen: Screen | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.need_tokenizer("read or write text")

    def rough(self, tokens: int) -> "LanguageModel":
        """Returns the fastest model that may rule out rows for this one: a copy in bfloat16, or else the model itself.

        The copy is made once a call has so many `tokens` that it pays for the copy's programs.
        """
        if not self._rough and self._rounding_pays(tokens):
            self._rough = LanguageModel(self.source, self.runner.rounded(), "mixed")
            self._rough.doubt = Doubt(_LEAST_ROUGH_DOUBT)
        return self._rough if self._rough and self._rough.doubt.limit < _HOPELESS else self

    def screen(self, tokens: int) -> Screen | None:
        """Returns an unembedding in bfloat16 if one is of use. It is made on the same terms as the rough copy."""
        if not self._screen and self._rounding_pays(tokens):
            self._screen = Screen(self.runner)
        return self._screen if self._screen and self._screen.useful else None

    def _rounding_pays(self, tokens: int) -> bool:
        wanted = self.precision == "float32" and self.runner.may_round()
        return wanted and self.runner.outweighs_compiling(tokens / _ROUGH_PROGRAMS)

    def score(self, contexts: SequencesLike, continuations: SequencesLike, **options: Any) -> Scores:
        """Judges each continuation token, given its context and the true tokens before it. Rows may have any lengths.

        The options are those of `score_at`. Past the end of a row, margins are infinite and losses are zero, so a
        minimum or a sum over a row needs no mask. Attention needs contexts and continuations that are matrices.
        """
        contexts, continuations = self.sequences(contexts), self.sequences(continuations)
        totals = self.require_fit(contexts, continuations.lengths)
        uniform = contexts.uniform and continuations.uniform
        self._require_uniform(uniform, options.get("attention_from"))
        lengths = np.minimum(round_up(totals, 2**0.5), self.architecture.context)
        rounded = np.c_[lengths, np.minimum(round_up(continuations.lengths, 4), lengths - 1)]
        conditions = options["knockout"].heads.shape[:-2] if options.get("knockout") else ()
        margins = np.full((len(totals), *conditions, continuations.ids.shape[1]), np.inf, np.float32)
        losses, attention = np.zeros_like(margins), None
        for rows, (length, count), common in buckets(np.c_[totals, continuations.lengths], rounded, uniform):
            before, after = contexts.take(rows), continuations.take(rows)
            tokens = before.placed(0, length) + after.placed(before.lengths, length)
            places = np.minimum(before.lengths[:, None] + np.arange(count), length - 1)
            own: dict[str, Any] = options if common else options | {"thin": 2}
            part = self.score_at(tokens, places, **own)
            width, attention = min(count, continuations.ids.shape[1]), part.attention
            filled = after.filled[:, :width].reshape(len(rows), *[1] * len(conditions), width)
            margins[rows, ..., :width] = np.where(filled, part.margins[..., :width], np.inf)
            if part.losses is not None:
                losses[rows, ..., :width] = np.where(filled, part.losses[..., :width], 0)
        return Scores(margins, losses if options.get("losses") else None, attention)

    def score_at(
        self,
        tokens: Int[np.ndarray, "row position"],
        places: Int[np.ndarray, "#row place"],
        *,
        barred: tuple[int, ...] = (),
        exact: bool = False,
        rivals: Int[np.ndarray, " rival"] | None = None,
        losses: bool = False,
        knockout: Knockout | None = None,
        attention_from: int | None = None,
        thin: int = 1,
        signs_only: bool = False,
    ) -> Scores:
        """Judges the tokens at `places` of a `matrix` of ids. `passes.Score` says what the options mean.

        With `signs_only`, a margin that is far from zero may be a little off. It cannot go with losses or knock-outs.
        """
        places = np.broadcast_to(places, (len(tokens), places.shape[-1]))
        screen = self.screen(tokens.size) if signs_only else None
        pass_ = Score(
            tokens.shape[1],
            places.shape[1],
            barred,
            exact=exact or self.precision == "float32",
            rivals=0 if rivals is None else len(rivals),
            rough=bool(screen),
            losses=losses,
            knockout=None if knockout is None else knockout.heads.shape,
            attention_from=attention_from,
            thin=thin,
        )
        shared = None if rivals is None else rivals.astype(np.int32), knockout, screen and screen.table
        found = self.runner.run(pass_, (tokens, places), shared)
        return screen.settled(found[0], found[1], np.take_along_axis(tokens, places, 1), barred) if screen else found

    def odds(
        self, rows: Sequence[np.ndarray], wanted: Sequence[np.ndarray], sampling: Sampling, moments: bool = False
    ) -> Odds:
        """Weighs the tokens at each row's `wanted` places in float32, and returns flat arrays in that order.

        Rows may have any lengths. Only the wanted tokens are unembedded, so neither padding nor prompts cost that.
        """
        a, weigh, ends = self.architecture, Weigh(sampling, moments), np.cumsum(list(map(len, wanted)))
        found = Odds(*np.empty((len(Odds._fields), ends[-1]), np.float32))
        # Where rotary rates depend on the length of the text, each needs a row of its own.
        for size, alike in packs(np.array(list(map(len, rows))), a.context, share=not a.original_context).items():
            most = _BATCHES_AT_ONCE * self.runner.full_batch(Read(size))
            for some in (alike[start : start + most] for start in range(0, len(alike), most)):
                tokens, starts, places, asked = packed(some, size, rows, wanted)
                hidden = self.runner.run(Read(size), (self.sequences(tokens).ids, starts, places))
                flat = hidden[asked], np.take_along_axis(tokens, places, 1)[asked]
                folded = np.arange(asked.sum() + -asked.sum() % weigh.length).reshape(-1, weigh.length)
                odds = self.runner.run(weigh, tuple(part.take(folded, 0, mode="clip") for part in flat))
                own = np.concatenate([np.arange(-len(wanted[row]), 0) + ends[row] for pack in some for row in pack])
                for whole, part in zip(found, odds, strict=True):
                    whole[own] = part.ravel()[: len(own)]
        self.require_finite(np.isfinite(found.losses).all(), exact=True)
        return found

    def generate(
        self,
        contexts: SequencesLike,
        steps: ArrayLike,
        *,
        barred: tuple[int, ...] = (),
        attention_from: int | None = None,
        thin: int = 1,
        trial: Trial | None = None,
    ) -> Generated:
        """Decodes greedily, as float32 would in any precision. `steps` is one number, or a number for each context.

        Decoding does not stop at end-of-text. Past a row's own steps, the result holds -1. With a `trial`, it also
        holds upper bounds on the log-probabilities of as many given tokens, unless none can be given for this model.
        """
        contexts = self.sequences(contexts)
        counts = np.broadcast_to(np.asarray(steps), contexts.lengths.shape)
        if counts.dtype.kind not in "iu" or (counts < 1).any():
            raise UserError("the number of tokens to generate must be a whole number of at least 1")
        self.require_fit(contexts, counts)
        self._require_uniform(contexts.uniform and np.ndim(steps) == 0, attention_from)
        # This many tokens come before LongRoPE changes its rates, after which the cache is of no use.
        early = self.architecture.rotary_switch + 1 - contexts.lengths
        if attention_from is not None and ((early > 0) & (early <= counts)).any():
            raise UserError(f"pooled attention cannot span token {self.architecture.rotary_switch} of this model")
        if (crossing := (early > 0) & (early < counts)).any():
            return self._generate_in_two(contexts, np.where(crossing, early, counts), counts, barred)
        rounded = np.c_[round_up(contexts.lengths, 2), round_up(counts, 4)]
        tokens, attention = np.full((len(counts), counts.max(initial=0)), -1, np.int32), None
        ceilings = np.zeros(tokens.shape, np.float32) if trial and not self.architecture.dynamic_factor else None
        for rows, (length, room), common in buckets(np.c_[contexts.lengths, counts], rounded, contexts.uniform):
            rows = rows[np.argsort(-counts[rows], kind="stable")]  # A batch runs as long as its longest row.
            pass_, own = Generate(length, room, barred, attention_from, thin if common else 4), contexts.take(rows)
            padding = length - own.lengths
            by_row = own.placed(padding, length), padding, counts[rows]
            if trial and ceilings is not None:
                pass_ = GenerateAndTry(**vars(pass_), sampling=trial.sampling, rivals=len(trial.rivals))
                part = self.runner.run(pass_, (*by_row, trial.tokens.take(rows).placed(0, room)), (trial.rivals,))
            else:
                part = self.runner.run(pass_, by_row)
            width, attention = min(room, tokens.shape[1]), part.attention
            asked = np.arange(width) < counts[rows, None]
            self.require_finite((part.tokens[:, :width][asked] != NOT_FINITE).all(), exact=True)
            tokens[rows, :width] = np.where(asked, part.tokens[:, :width], -1)
            if ceilings is not None:
                ceilings[rows, :width] = np.where(asked, part.ceilings[:, :width], 0)
        return Generated(tokens, attention, ceilings)

    def _generate_in_two(
        self, contexts: Sequences, early: np.ndarray, counts: np.ndarray, barred: tuple[int, ...]
    ) -> Generated:
        """Writes each row's `early` tokens, and reads the row anew before it writes the rest."""
        first, rows = self.generate(contexts, early, barred=barred).tokens, np.flatnonzero(early < counts)
        longer = [np.r_[contexts.ids[row, : contexts.lengths[row]], first[row, : early[row]]] for row in rows]
        tokens = np.pad(first, ((0, 0), (0, counts.max() - first.shape[1])), constant_values=-1)
        for row, rest in zip(rows, self.generate(longer, (counts - early)[rows], barred=barred).tokens, strict=True):
            tokens[row, early[row] : counts[row]] = rest[rest >= 0]
        return Generated(tokens)

    def attention(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """Returns every head's attention after the softmax, for sequences of any one length."""
        return self._inspect(tokens, "attention")

    def scores(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """Returns what goes into attention's softmax, without the causal mask."""
        return self._inspect(tokens, "scores")

    def logits(self, tokens: ArrayLike) -> Float[np.ndarray, "batch position vocab"]:
        return self._inspect(tokens, "logits")

    def sequences(self, given: SequencesLike) -> Sequences:
        """Checks rows of ids of any lengths."""
        return as_sequences(given, self.architecture.vocab)

    def matrix(self, tokens: ArrayLike, length: int | None = None) -> Int[np.ndarray, "batch position"]:
        """Checks rows of ids that must all have one length."""
        if isinstance(tokens, list | tuple) and len(sizes := {np.size(row) for row in tokens}) > 1:
            raise UserError(
                f"the rows have from {min(sizes)} to {max(sizes)} tokens, and this call needs rows of one length; "
                "call it once for each row, as [row]"
            )
        array = np.asarray(tokens)
        if array.ndim != 2 or not array.size or array.dtype.kind not in "iu" or length not in (None, array.shape[1]):
            advice = "; `tokenizer.encode([text])` gives the ids of a text" * (array.dtype.kind == "U")
            raise UserError(
                f"expected token ids of shape [rows, {length or 'length'}], got {array.dtype} {array.shape}{advice}"
            )
        rows = self.sequences(array)
        self.require_fit(rows, np.zeros_like(rows.lengths))
        return rows.ids

    def require_finite(self, finite: bool | np.bool_, exact: bool = False) -> None:
        if not finite:
            advice = "its weights may be damaged" if exact or not self.doubt.limit else "try --precision=float32"
            raise UserError(f"{self.source.name} gives values that are not finite; {advice}")

    def _inspect(self, tokens: ArrayLike, what: str) -> np.ndarray:
        ids = self.matrix(tokens)
        return self.runner.run(Inspect(ids.shape[1], what, exact=self.precision == "float32"), (ids,))

    def require_fit(self, contexts: Sequences, more: np.ndarray) -> np.ndarray:
        """Returns the length of each context with `more` tokens after it, which must fit the model."""
        if len(more) != len(contexts.lengths):
            raise UserError(f"there are {len(contexts.lengths)} contexts, but {len(more)} continuations")
        totals = contexts.lengths + more
        if totals.max(initial=0) > self.architecture.context:
            raise UserError(f"{self.source.name} takes at most {self.architecture.context} tokens, not {totals.max()}")
        return totals

    @staticmethod
    def _require_uniform(uniform: bool, attention_from: int | None) -> None:
        if attention_from is not None and not uniform:
            raise UserError("pooled attention needs rows of one shape, given as a matrix")
