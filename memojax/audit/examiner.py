"""Puts an audit's questions to one model. The replies go into journals, so that nothing is asked twice."""

import functools
from collections.abc import Iterator

import numpy as np

from memojax import progress
from memojax.audit.job import AuditJob
from memojax.audit.records import RULES
from memojax.audit.spans import Spans
from memojax.data.hashing import span_hashes
from memojax.lm import NO_TOKEN, Counts, Sampling, Texts, TokenScores
from memojax.memorization import greedy
from memojax.model.source import Source
from memojax.runs.journal import Journal, Runs, TokenJournal, block_scale, blocks
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows

BLOCK_TOKENS = 1 << 17  # how many a CPU reads between two pages of the journal
_IMPOSSIBLE = TokenScores(-np.inf, -np.inf, np.nan, np.nan)  # stands for a token that the model was not asked for


class Examiner:
    """A reference model may lack tokens that were added in fine-tuning. It is shown each text without them."""

    def __init__(self, job: AuditJob, model: Model, backend: str, tuned: Model | None = None) -> None:
        """`tuned` is the model that this one is the reference of."""
        self.source = model.source
        self._job = job
        self._model = model
        self._load = functools.partial(job.audited_model, model, backend)
        self._sampling = Sampling(job.options.temperature, job.options.top_k)
        self._is_known = _known_tokens(model.source, (tuned or model).source)
        self._topic = RULES, backend, np.flatnonzero(~self._is_known).tolist()
        self._zscores = bool(job.options.heldout)  # Only the membership scores need them.
        self._scores = TokenJournal(job, model, ("scores", *self._topic, self._sampling, self._zscores))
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

    def score(self, spans: Spans, title: str) -> np.ndarray:
        """Scores the tokens of all spans, and returns the address at which `token_scores` finds each span's first.

        Spans with one origin share a pass, in which the model reads their text once.
        """
        addresses = np.empty(len(spans), int)
        order = np.lexsort((spans.ends, spans.origins))
        is_longest = np.diff(spans.origins[order], append=-1) != 0  # of its pass
        tokens_read = np.where(is_longest, (spans.ends - spans.origins)[order], 0)
        block_numbers = (tokens_read.cumsum() - tokens_read) // (BLOCK_TOKENS * block_scale())
        with progress.bar(title, int(tokens_read.sum()), "token", quiet_for=1) as bar:
            for block in np.split(np.arange(len(spans)), np.flatnonzero(np.diff(block_numbers)) + 1) if spans else ():
                rows = order[block]
                addresses[rows] = self._score_block(spans[rows], spans[rows[is_longest[block]]])
                bar.update(int(tokens_read[block].sum()))
        return addresses

    def _score_block(self, spans: Spans, passes: Spans) -> np.ndarray:
        """Returns the addresses of some spans. `passes` has the longest span of each origin, in order."""
        texts = passes.tokens()
        owners = np.searchsorted(passes.origins, spans.origins)
        ends_in_text = _lengths(texts)[owners] - (passes.ends[owners] - spans.ends)
        ends = np.r_[0, _lengths(texts).cumsum()][owners] + ends_in_text  # among the tokens of all texts in turn
        starts = ends - spans.lengths

        def ask(new: Rows) -> Runs:
            is_wanted = covered(starts[new], ends[new], ends.max())
            return Runs(self._score_wanted(texts, is_wanted), is_wanted.cumsum()[starts[new]] - 1, spans.lengths[new])

        return self._scores(span_hashes(texts, owners, ends_in_text - spans.lengths, ends_in_text), ask).address

    def token_scores(self, addresses: np.ndarray, lengths: Counts) -> TokenScores:
        """Reads back the scores of so many tokens from each address on, and returns them all in turn."""
        return TokenScores(*self._scores.read(addresses, lengths).reshape(-1, len(TokenScores._fields)).T)

    def token_losses(self, texts: Texts, wanted: list[Mask]) -> list[np.ndarray]:
        """Returns the losses of each text's wanted tokens, without a journal."""
        scores = TokenScores(*self._score_wanted(texts, np.concatenate(wanted)).T)
        return np.split(scores.losses, np.cumsum(list(map(np.sum, wanted)))[:-1])

    def _score_wanted(self, texts: Texts, is_wanted: Mask) -> np.ndarray:
        """Returns a row of `TokenScores` for each wanted token. The mask runs over the tokens of all texts in turn."""
        shown, positions, is_scored = [], [], []
        for text, marks in zip(texts, np.split(is_wanted, _lengths(texts).cumsum()), strict=False):
            is_known = self._is_known[text]
            is_askable = marks & is_known & (is_known.cumsum() > 1)  # A first token has nothing before it.
            is_scored.append(is_askable[marks])
            if is_askable.any():
                positions.append(np.flatnonzero(is_askable[is_known]))
                shown.append(text[is_known][: positions[-1][-1] + 1])
        scores = np.full((is_wanted.sum(), len(_IMPOSSIBLE)), _IMPOSSIBLE, np.float32)
        if shown:
            found = self._load().score_tokens(shown, positions, self._sampling, self._zscores)
            scores[np.concatenate(is_scored)] = np.transpose(found)
        return scores

    def write_answers(self, answers: Spans, stop_ids: list[int], runs_on: bool = True) -> Iterator[np.ndarray]:
        """Yields the model's own greedy answer to the context of each true answer.

        It may write twice as many tokens as the true answer has and 128 more, unless it writes one of the `stop_ids`.
        Without `runs_on`, it writes no more tokens than the true answer has.
        """

        def ask(some: Spans, new: Rows) -> Runs:
            prompts = self._known(some[new].pairs()[0])
            lengths = some.lengths[new]
            room = self.source.context_length - _lengths(prompts)
            written = [np.empty(0, np.int32)] * len(new)
            rows = np.flatnonzero(_lengths(prompts))
            # Most answers end about where the true one does, so only the others get the long limit.
            for limits in np.minimum(room, [lengths + 16, 2 * lengths + 128] if runs_on else [lengths]):
                if rows.size:
                    found = self._load().generate_greedily([prompts[row] for row in rows], limits[rows], stop_ids)
                    for row, ids in zip(rows.tolist(), found, strict=True):
                        written[row] = ids[ids != NO_TOKEN]
                rows = np.flatnonzero((_lengths(written) == limits) & (limits < room))
            counts = _lengths(written)
            return Runs(np.concatenate(written), counts.cumsum() - counts, counts)

        journal = self._answers((*stop_ids, runs_on))
        for rows in _with_progress(answers, "Answering prompts"):
            found = journal(_keys(answers[rows]), functools.partial(ask, answers[rows]))
            yield from np.split(journal.read(found.address, found.length).astype(int), found.length.cumsum()[:-1])

    def _known(self, texts: Texts) -> list[np.ndarray]:
        """Returns the texts without the tokens that this model lacks."""
        return [text[self._is_known[text]] for text in texts]


def covered(starts: np.ndarray, ends: np.ndarray, length: int) -> Mask:
    """Marks the places, of so many, that lie between one of the starts and its end."""
    changes = np.bincount(starts, minlength=length + 1) - np.bincount(ends, minlength=length + 1)
    return changes.cumsum()[:-1] > 0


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
