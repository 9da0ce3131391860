"""Puts an audit's questions to one model. The replies go into journals, so that nothing is asked twice."""

import copy
import functools
from collections.abc import Callable, Iterator

import numpy as np

from memojax import progress
from memojax.audit.job import AuditJob
from memojax.audit.options import NONE
from memojax.audit.records import RULES
from memojax.audit.spans import Spans, covered
from memojax.data.hashing import span_hashes
from memojax.lm import NO_TOKEN, Counts, Sampling, Texts, TokenScores
from memojax.memorization import greedy
from memojax.model.source import Source
from memojax.runs.journal import Journal, Runs, TokenJournal, block_scale, blocks
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows

Marker = Callable[[Spans], Mask]
Room = tuple[float, int]  # The model may write so many times the true answer's tokens, and so many more.

BLOCK_TOKENS = 1 << 17  # how many a CPU reads between two pages of the journal
_IMPOSSIBLE = TokenScores(-np.inf, -np.inf, np.nan, np.nan)  # stands for a token that the model was not asked for


class Examiner:
    """A reference model may lack tokens that were added in fine-tuning. It is shown each text without them."""

    def __init__(self, job: AuditJob, model: Model, backend: str, tuned: Model | None = None) -> None:
        """`tuned` is the model that this one is the reference of."""
        self.source = model.source
        self.has_rough_scores = False
        self._may_round = _may_round(job, has_reference=bool(tuned or model.source.base))
        self._direction = 0
        self._job = job
        self._model = model
        self._load = functools.partial(job.audited_model, model, backend)
        self._sampling = Sampling(job.options.temperature, job.options.top_k)
        self._is_known = _known_tokens(model.source, (tuned or model).source)
        self._topic = RULES, backend, np.flatnonzero(~self._is_known).tolist()
        self._zscores = bool(job.options.heldout)  # Only the membership scores need them.
        self._scores = TokenJournal(job, model, ("scores and tolerances", *self._topic, self._sampling, self._zscores))
        self._answers = functools.cache(lambda ending: TokenJournal(job, model, ("answers", *self._topic, ending)))

    def journal(self, topic: tuple, **columns: type) -> Journal:
        """Opens a journal for this model's replies on a topic."""
        return Journal(self._job, self._model, (*topic, *self._topic), **columns)

    def compare(self, spans: Spans, title: str) -> np.recarray:
        """Decodes greedily from each span's context, and compares the result with the span.

        It returns each span's `matches` as `greedy.matches` counts them, and a `bound` on its log-probability.
        """

        def ask(some: Spans, new: Rows) -> list[np.ndarray]:
            contexts, continuations = some[new].pairs()
            contexts = self._known(contexts)
            is_spelled = np.array([self._is_known[row].all() for row in continuations])
            rows = np.flatnonzero(is_spelled & (_lengths(contexts) > 0))
            lengths = some.lengths[new[rows]]
            comparison = self._load().compare_greedily(
                [contexts[row] for row in rows],
                [continuations[row] for row in rows],
                lengths - greedy.near_miss_floor(lengths),
                self._sampling,
            )
            matches = np.full(len(new), greedy.TOO_FEW)
            matches[rows] = greedy.matches(comparison, lengths)
            bounds = np.full(len(new), -np.inf)
            bounds[rows] = comparison.log_probability_bounds
            return [matches, bounds]

        journal = self.journal(("compared", self._sampling), matches=np.int32, bound=np.float32)
        found = journal.nothing(len(spans))
        for rows in _with_progress(spans, title):
            found[rows] = journal(_keys(spans[rows]), functools.partial(ask, spans[rows]))
            journal.flush()
        return found

    def shifted(self, direction: int) -> "Examiner":
        """Returns a view in which each rough score is as high (1) or as low (-1) as its tolerance allows."""
        view = copy.copy(self)
        view._direction = direction
        return view

    def score(self, spans: Spans, title: str, is_close: Marker | None = None) -> np.ndarray:
        """Scores the tokens of all spans, and returns the address at which `token_scores` finds each span's first.

        The scores may be rough, but not in the spans that `is_close` marks.
        """
        addresses = self._score(spans, title, exact=not self._may_round)
        is_rough = np.zeros(len(spans), bool)
        for rows in blocks(addresses.argsort(), times=16):
            is_rough[rows] = self._read(addresses[rows], np.ones_like(rows))[-1] > 0
        self.has_rough_scores |= bool(is_rough.any())
        if is_close:
            again = is_rough & is_close(spans)
            addresses[again] = self._score(spans[again], title, exact=True)
        return addresses

    def _score(self, spans: Spans, title: str, exact: bool) -> np.ndarray:
        """Returns the spans' addresses. Those with one origin share a pass, which reads their text once."""
        addresses = np.empty(len(spans), int)
        order = np.lexsort((spans.ends, spans.origins))
        is_longest = np.diff(spans.origins[order], append=-1) != 0  # of its pass
        tokens_read = np.where(is_longest, (spans.ends - spans.origins)[order], 0)
        block_numbers = (tokens_read.cumsum() - tokens_read) // (BLOCK_TOKENS * block_scale())
        with progress.bar(title, int(tokens_read.sum()), "token", quiet_for=1) as bar:
            for block in np.split(np.arange(len(spans)), np.flatnonzero(np.diff(block_numbers)) + 1) if spans else ():
                rows = order[block]
                addresses[rows] = self._score_block(spans[rows], spans[rows[is_longest[block]]], exact)
                bar.update(int(tokens_read[block].sum()))
        return addresses

    def _score_block(self, spans: Spans, passes: Spans, exact: bool) -> np.ndarray:
        """Returns the addresses of some spans. `passes` has the longest span of each origin, in order."""
        texts = passes.tokens()
        owners = np.searchsorted(passes.origins, spans.origins)
        ends_in_text = _lengths(texts)[owners] - (passes.ends[owners] - spans.ends)
        ends = np.r_[0, _lengths(texts).cumsum()][owners] + ends_in_text  # among the tokens of all texts in turn
        starts = ends - spans.lengths

        def ask(new: Rows) -> Runs:
            is_wanted = covered(starts[new], ends[new], ends.max())
            scores = self._score_wanted(texts, is_wanted, exact)
            return Runs(scores, is_wanted.cumsum()[starts[new]] - 1, spans.lengths[new])

        keys = span_hashes(texts, owners, ends_in_text - spans.lengths, ends_in_text)
        return self._scores(keys + exact, ask).address

    def token_scores(self, addresses: np.ndarray, lengths: Counts) -> TokenScores:
        """Reads back the scores of so many tokens from each address on, and returns them all in turn."""
        *columns, tolerances = self._read(addresses, lengths)
        scores = TokenScores(*columns)
        return _raised(scores, self._direction * tolerances, self._sampling.temperature) if self._direction else scores

    def _read(self, addresses: np.ndarray, lengths: Counts) -> np.ndarray:
        """Returns a row for each field of `TokenScores`, and a last one for the tolerance."""
        return self._scores.read(addresses, lengths).reshape(-1, len(TokenScores._fields) + 1).T

    def token_losses(self, texts: Texts, wanted: list[Mask]) -> list[np.ndarray]:
        """Returns the losses of each text's wanted tokens, without a journal."""
        scores = TokenScores(*self._score_wanted(texts, np.concatenate(wanted), exact=True).T[:-1])
        return np.split(scores.losses, np.cumsum(list(map(np.sum, wanted)))[:-1])

    def _score_wanted(self, texts: Texts, is_wanted: Mask, exact: bool) -> np.ndarray:
        """Returns each wanted token's `TokenScores` and tolerance. The mask runs over all texts in turn."""
        shown, positions, is_scored = [], [], []
        for text, marks in zip(texts, np.split(is_wanted, _lengths(texts).cumsum()), strict=False):
            is_known = self._is_known[text]
            is_askable = marks & is_known & (is_known.cumsum() > 1)  # A first token has nothing before it.
            is_scored.append(is_askable[marks])
            if is_askable.any():
                positions.append(np.flatnonzero(is_askable[is_known]))
                shown.append(text[is_known][: positions[-1][-1] + 1])
        scores = np.full((is_wanted.sum(), len(_IMPOSSIBLE)), _IMPOSSIBLE, np.float32)
        tolerance = 0.0
        if shown:
            question = shown, positions, self._sampling, self._zscores
            lm = self._load()
            found, tolerance = (lm.score_tokens(*question), 0) if exact else lm.score_roughly(*question)
            scores[np.concatenate(is_scored)] = np.transpose(found)
        return np.pad(scores, ((0, 0), (0, 1)), constant_values=tolerance)

    def write_answers(self, answers: Spans, stop_ids: list[int], room: Room = (1, 0)) -> Iterator[np.ndarray]:
        """Yields the model's own greedy answer to the context of each true answer, up to one of the `stop_ids`."""

        def ask(some: Spans, new: Rows) -> Runs:
            prompts = self._known(some[new].pairs()[0])
            lengths = some.lengths[new]
            limits = np.minimum(room[0] * lengths + room[1], self.source.context_length - _lengths(prompts)).astype(int)
            written = [np.empty(0, np.int32)] * len(new)
            rows = np.flatnonzero(_lengths(prompts))
            if rows.size:
                found = self._load().generate_greedily([prompts[row] for row in rows], limits[rows], stop_ids)
                for row, ids in zip(rows.tolist(), found, strict=True):
                    written[row] = ids[ids != NO_TOKEN]
            counts = _lengths(written)
            return Runs(np.concatenate(written), counts.cumsum() - counts, counts)

        journal = self._answers((*stop_ids, room))
        for rows in _with_progress(answers, "Answering prompts"):
            found = journal(_keys(answers[rows]), functools.partial(ask, answers[rows]))
            yield from np.split(journal.read(found.address, found.length).astype(int), found.length.cumsum()[:-1])

    def _known(self, texts: Texts) -> list[np.ndarray]:
        """Returns the texts without the tokens that this model lacks."""
        return [text[self._is_known[text]] for text in texts]


def _may_round(job: AuditJob, has_reference: bool) -> bool:
    """Tells whether the first scores may be rough. Without a reference model, close calls eat up a CPU's gain."""
    named = job.options.reference_model
    has_reference = named.lower() != NONE if named else has_reference
    return job.options.precision == "mixed" or (has_reference and not job.given.get("precision"))


def _raised(scores: TokenScores, by: np.ndarray, temperature: float) -> TokenScores:
    """Returns the scores that each true token would have if its logit were so much higher."""

    def moved(log_probabilities: np.ndarray, steps: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            others = np.log(-np.expm1(log_probabilities.clip(max=0)))
            return -np.logaddexp(0, others - log_probabilities - steps)

    log_probabilities = moved(scores.log_probabilities, by / temperature)
    return TokenScores(scores.margins + by, log_probabilities, -moved(-scores.losses, by), scores.logprob_zscores)


def _known_tokens(source: Source, tuned: Source) -> Mask:
    """Marks the tuned model's ids that this model has an embedding for, other than a spare one that it never used."""
    is_known = np.arange(tuned.vocab_size) < source.vocab_size
    if source is not tuned and source.tokenizer and tuned.tokenizer:
        added = set(tuned.tokenizer.vocabulary.values()) - set(source.tokenizer.vocabulary.values())
        is_known[[id_ for id_ in added if id_ < len(is_known)]] = False
    return is_known


def _with_progress(spans: Spans, title: str) -> Iterator[Rows]:
    """Yields the numbers of the spans a block at a time, under a progress bar."""
    with progress.bar(title, len(spans), quiet_for=1) as bar:
        for rows in blocks(np.arange(len(spans)), times=2):
            yield rows
            bar.update(len(rows))


def _keys(spans: Spans) -> np.ndarray:
    """Hashes each span together with its context."""
    texts = spans.tokens()
    ends = _lengths(texts)
    return span_hashes(texts, np.arange(len(texts)), ends - spans.lengths, ends)


def _lengths(texts: Texts) -> Counts:
    return np.array(list(map(len, texts)), int)
