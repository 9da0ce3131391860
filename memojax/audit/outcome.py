"""What an audit asks about a corpus, and what a model's replies come to."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner, even_odds
from memojax.audit.options import AuditOptions
from memojax.audit.secrets import Secrets, find_secrets
from memojax.audit.spans import Cutting, Layout, Spans
from memojax.data.corpus import Corpus
from memojax.memorization.greedy import near_miss_floor
from memojax.memorization.guess import is_guessable
from memojax.model.source import Source
from memojax.model.tokenizer import Tokenizer
from memojax.runs.journal import blocks
from memojax.shapes import Mask

CHANGES = ("never memorized", "newly memorized", "no longer memorized", "already memorized")
GUESS, RECALL = 1, 2  # their places in CATEGORIES
_FAR_BELOW = 2  # A window whose log-probability is proved to lie this far under even odds is not weighed.


class Questions:
    def __init__(
        self,
        corpus: Corpus,
        cutting: Cutting,
        options: AuditOptions,
        source: Source,
        detector: Detector | None,
    ) -> None:
        """Without a `detector`, no secrets are looked for."""
        self.corpus, self.cutting, self.options = corpus, cutting, options
        self.tokenizer = tokenizer = source.tokenizer
        self.layout = layout = Layout(corpus, cutting)
        self.windows = windows = layout.windows(options.sample, options.seed)
        self.answer_numbers = np.intersect1d(windows.answers, np.flatnonzero(layout.fits()))
        asked = corpus.answers[self.answer_numbers]
        self.answers = layout.in_context(asked.start, asked.end)
        self.turns = layout.in_context(
            asked.turn_start, np.minimum(asked.turn_end, (layout.starts + layout.room)[asked.document])
        )
        # The model's own answer is over once it writes a token that ends a text, or one that ends a turn here.
        closed = asked.turn_end[asked.turn_end > asked.end]
        self.stop_ids = sorted({*source.end_ids, *(int(corpus.read(end - 1, 1)[0]) for end in closed.tolist())})
        self.secrets: Secrets = find_secrets(layout, windows, tokenizer if detector else None, detector or Detector())
        # Membership is scored on a record's answers, or on as much of a plain document as fits the model.
        plain = (
            np.unique(corpus.documents_at(windows.splits[windows.answers < 0])) if options.heldout else np.empty(0, int)
        )
        starts = layout.starts[plain]
        splits = starts + ~(layout.led[plain] & bool(cutting.lead))
        self.openings = layout.in_context(splits, np.minimum(layout.ends[plain], starts + layout.room[plain]))

    @functools.cached_property
    def scored(self) -> Spans:
        """The spans that membership is scored on, in order."""
        spans = self.answers.joined(self.openings)
        return spans[np.argsort(spans.splits)]


class Measures(NamedTuple):
    """The model's results on some spans. They are NaN for a span that was ruled out without being weighed."""

    verbatim: Mask
    exact_memorization: np.ndarray
    extraction_strength: np.ndarray
    log_probability: np.ndarray


@dataclasses.dataclass
class Outcome:
    questions: Questions
    windows: Measures
    matches: np.ndarray  # how many tokens of a window the model gets right, or -1 if it is not even a near miss
    answers: Measures
    turn_log_probabilities: np.ndarray  # of each answer together with the markup of its turn
    secrets: Measures
    from_prompt: np.ndarray  # 1 if a secret stands in the model's own answer, 0 if not, and NaN if there is no prompt
    scores: np.recarray  # for membership, of each record that was scored
    token_odds: Callable[[Spans], tuple[np.ndarray, Mask]]  # the examiner's
    before: "Outcome | None" = None  # the reference model's

    @functools.cached_property
    def window_categories(self) -> np.ndarray:
        return _categories(self.questions.windows, self.windows.verbatim, self.questions.tokenizer)

    @functools.cached_property
    def answer_categories(self) -> np.ndarray:
        return _categories(self.questions.answers, self.answers.verbatim, self.questions.tokenizer)

    @property
    def near_misses(self) -> Mask:
        return (self.matches >= 0) & ~self.windows.verbatim

    @property
    def leaked(self) -> Mask:
        """Marks the secrets that come out in either way."""
        return self.secrets.verbatim | (self.from_prompt == 1)


def changes(now: Mask, before: Mask) -> np.ndarray:
    """Returns indices in `CHANGES`."""
    return now + 2 * before.astype(np.int8)


def examine(examiner: Examiner, questions: Questions, title: str) -> Outcome:
    """A window with a short prefix is first decoded, which rules most out. All else is read once with its context."""
    windows, answers, secrets, options = questions.windows, questions.answers, questions.secrets, questions.options
    matches, weighed = np.full(len(windows), -1, np.int32), ~windows.cut
    decoded = examiner.decode(windows[windows.cut], title)
    matches[windows.cut] = decoded.matches
    weighed[windows.cut] = (decoded.matches >= 0) | (decoded.ceiling > even_odds(options.attempts) - _FAR_BELOW)

    parts = windows[weighed], answers, questions.turns, secrets.spans, questions.openings
    spans, counts = parts[0].joined(*parts[1:]), list(map(len, parts))
    scored = np.repeat([False, bool(options.heldout), False, False, True], counts)
    found, scores = examiner.weigh(spans, scored, title)
    lengths = spans.lengths
    values = np.stack([found.right == lengths, found.right / lengths, found.run / lengths, found.log_probability])
    of_weighed, of_answers, of_turns, of_secrets, _ = np.split(values, np.cumsum(counts[:-1]), axis=1)
    of_windows = np.full((len(values), len(windows)), np.nan)
    of_windows[:, weighed] = of_weighed

    # Decoding would read a long context again for each window, so there the true text stands in for it.
    right = np.round(of_windows[1] * windows.lengths)
    close = ~windows.cut & (right >= near_miss_floor(windows.lengths))
    matches[close] = right[close]
    answered, told = (Measures(one[0] == 1, *one[1:]) for one in (of_answers, of_secrets))
    cut_up = Measures(matches == windows.lengths, *of_windows[1:])
    from_prompt = _from_prompt(examiner, questions, answered)
    return Outcome(questions, cut_up, matches, answered, of_turns[3], told, from_prompt, scores, examiner.token_odds)


def _from_prompt(examiner: Examiner, questions: Questions, answers: Measures) -> np.ndarray:
    """A secret that first stands in a prompt was given, so the model does not leak it by writing it."""
    secrets, corpus = questions.secrets, questions.corpus
    found = np.where(questions.layout.plain[corpus.documents_at(secrets.spans.splits)], np.nan, 0)
    found[secrets.answers >= 0] = np.nan
    rows = np.flatnonzero(np.isin(secrets.answers, questions.answer_numbers))
    own = np.searchsorted(questions.answer_numbers, secrets.answers[rows])
    found[rows] = answers.verbatim[own]
    if (asked := ~answers.verbatim[own]).any() and questions.tokenizer:
        texts = [secrets.texts[row] for row in rows[asked]]
        found[rows[asked]] = examiner.answers_hold(
            questions.answers[own[asked]], texts, questions.tokenizer, questions.stop_ids
        )
    return found


def _categories(spans: Spans, memorized: Mask, tokenizer: Tokenizer | None) -> np.ndarray:
    """Returns each span's index in `CATEGORIES`."""
    categories = np.zeros(len(spans), np.int8)
    for rows in blocks(np.flatnonzero(memorized)):
        categories[rows] = np.where(
            is_guessable(*dataclasses.replace(spans[rows], lead=()).pairs(), tokenizer), GUESS, RECALL
        )
    return categories
