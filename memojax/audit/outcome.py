"""What an audit asks about a corpus, and what a model's replies come to."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner, even_odds
from memojax.audit.options import AuditOptions
from memojax.audit.secrets import find_secrets
from memojax.audit.spans import Cutting, Layout, Spans
from memojax.data.corpus import Corpus
from memojax.memorization.greedy import near_miss_floor
from memojax.memorization.guess import is_guessable
from memojax.model.source import Source
from memojax.runs.journal import blocks
from memojax.shapes import Mask

GUESS, RECALL = 1, 2  # their places in CATEGORIES
_FAR_BELOW = 2  # A window whose log-probability is proved to lie this far under even odds is not weighed.


class Questions:
    """The spans of a corpus that a model is asked to reproduce. Its reference model is asked the same.

    Secrets are looked for only if there is a `detector`.
    """

    def __init__(
        self, corpus: Corpus, cutting: Cutting, options: AuditOptions, source: Source, detector: Detector | None
    ) -> None:
        self.corpus = corpus
        self.cutting = cutting
        self.options = options
        self.tokenizer = source.tokenizer
        self.layout = layout = Layout(corpus, cutting)
        self.windows = windows = layout.windows(options.sample, options.seed)
        self.secrets = find_secrets(layout, windows, self.tokenizer if detector else None, detector or Detector())

        # An answer is asked for whole if one of its windows is tested, and if it fits the model's context.
        self.answer_numbers = np.intersect1d(windows.answers, np.flatnonzero(layout.fits()))
        asked = corpus.answers[self.answer_numbers]
        self.answers = layout.in_context(asked.start, asked.end)
        # A turn is an answer together with its markup.
        context_ends = layout.starts + layout.room
        self.turns = layout.in_context(asked.turn_start, np.minimum(asked.turn_end, context_ends[asked.document]))
        # The model's own answer is over once it writes a token that ends a text, or one that ends a turn here.
        turn_ends = asked.turn_end[asked.turn_end > asked.end]
        self.stop_ids = sorted({*source.end_ids, *(corpus.read(end - 1, 1).item() for end in turn_ends)})

        # Membership is scored on a record's answers, or on the opening of a plain document: as much as fits the model.
        is_scored = (windows.answers < 0) & bool(options.heldout)
        documents = np.unique(corpus.documents_at(windows.splits[is_scored]))
        first_scored = layout.starts + ~(layout.led & bool(cutting.lead))  # A first token needs something before it.
        self.openings = layout.in_context(first_scored[documents], np.minimum(layout.ends, context_ends)[documents])

    @functools.cached_property
    def duplicates(self) -> np.ndarray:
        """How often each window's suffix stands in the corpus."""
        return self.windows.copies_in(self.corpus)


@dataclasses.dataclass
class Outcome:
    """One model's results. Those of `windows`, `answers` and `secrets` have the columns that `_measure` gives them."""

    questions: Questions
    windows: np.recarray
    answers: np.recarray
    secrets: np.recarray
    matches: np.ndarray  # how many tokens of a window the model gets right, or -1 if it is not even a near miss
    turn_log_probabilities: np.ndarray  # of each answer together with the markup of its turn
    from_prompt: np.ndarray  # 1 if a secret stands in the model's own answer, 0 if not, and NaN if there is no prompt
    membership_scores: np.recarray  # of each record that was scored
    token_odds: Callable[[Spans], tuple[np.ndarray, Mask]]  # the examiner's
    before: "Outcome | None" = None  # the reference model's

    @property
    def whole_texts(self) -> np.recarray:
        """The results by which a record counts as verbatim: its answers or, for a plain document, its windows."""
        return np.r_[self.answers, self.windows[self.questions.windows.answers < 0]].view(np.recarray)

    @property
    def near_misses(self) -> Mask:
        """Marks the windows of which the model gets nearly all tokens right, but not all."""
        return (self.matches >= 0) & ~self.windows.verbatim

    @property
    def leaked(self) -> Mask:
        """Marks the secrets that come out, given either the text before them or their record's prompt."""
        return self.secrets.verbatim | (self.from_prompt == 1)


def _measure(spans: Spans, weighed: np.ndarray) -> np.recarray:
    """Turns what `Examiner.weigh` says of some spans into a row of results for each.

    This is the one place that lists the measures: a column here is also one of the tables `windows` and `answers`.
    A measure is NaN for a span that was ruled out without being weighed.
    """
    columns = {
        "record": spans.records,
        "verbatim": weighed["right"] == spans.lengths,
        "category": np.zeros(len(spans), np.int8),  # an index in CATEGORIES, which `_categorize` sets for the hits
        "exact_memorization": weighed["right"] / spans.lengths,
        "extraction_strength": weighed["run"] / spans.lengths,
        "log_probability": weighed["log_probability"],
    }
    return np.rec.fromarrays([*columns.values()], formats=None, names=[*columns])


def examine(examiner: Examiner, questions: Questions, title: str) -> Outcome:
    """Puts all questions to one model. `title` labels the progress bars.

    A window with a short prefix is first decoded, which rules most such windows out. All else is weighed: the model
    reads the true text once, and gives each token's probability.
    """
    windows, options = questions.windows, questions.options
    decoded = examiner.decode(windows[windows.cut], title)
    is_weighed = ~windows.cut
    is_weighed[windows.cut] = (decoded.matches >= 0) | (decoded.ceiling > even_odds(options.attempts) - _FAR_BELOW)

    parts = windows[is_weighed], questions.answers, questions.turns, questions.secrets.spans, questions.openings
    sizes = list(map(len, parts))
    counts_for_membership = np.repeat([False, bool(options.heldout), False, False, True], sizes)
    weighed, membership_scores = examiner.weigh(Spans.joined(*parts), counts_for_membership, title)
    of_some_windows, of_answers, of_turns, of_secrets, _ = np.split(weighed, np.cumsum(sizes[:-1]))
    of_windows = np.full(len(windows), np.nan, [(name, float) for name in weighed.dtype.names or ()])
    of_windows[is_weighed] = of_some_windows

    # Decoding would read a long context again for each window, so there the true text stands in for it.
    right = of_windows["right"]
    matches = np.where(right >= near_miss_floor(windows.lengths), right, -1).astype(np.int32)
    matches[windows.cut] = decoded.matches
    window_results = _measure(windows, of_windows)
    window_results.verbatim = matches == windows.lengths
    answer_results = _measure(questions.answers, of_answers)
    _categorize(window_results, windows, questions)
    _categorize(answer_results, questions.answers, questions)
    return Outcome(
        questions,
        window_results,
        answer_results,
        _measure(questions.secrets.spans, of_secrets),
        matches,
        of_turns["log_probability"],
        _from_prompt(examiner, questions, answer_results.verbatim),
        membership_scores,
        examiner.token_odds,
    )


def _categorize(results: np.recarray, spans: Spans, questions: Questions) -> None:
    """Sets the category of each verbatim span: Guess if it follows from what the model was given, or else Recall."""
    for rows in blocks(np.flatnonzero(results.verbatim)):
        hits = dataclasses.replace(spans[rows], lead=())
        results.category[rows] = np.where(is_guessable(*hits.pairs(), questions.tokenizer), GUESS, RECALL)


def _from_prompt(examiner: Examiner, questions: Questions, is_verbatim_answer: Mask) -> np.ndarray:
    """Tells for each secret whether the model writes it in its own answer to the record's prompt.

    That is 1 or 0, or NaN if no prompt was put. It is 0 for a secret that first stands in a prompt, since the model
    does not leak what it was given.
    """
    secrets = questions.secrets
    is_in_plain_document = questions.layout.plain[questions.corpus.documents_at(secrets.spans.splits)]
    comes_out = np.where(is_in_plain_document | (secrets.answers >= 0), np.nan, 0)
    rows = np.flatnonzero(np.isin(secrets.answers, questions.answer_numbers))
    answers = np.searchsorted(questions.answer_numbers, secrets.answers[rows])
    comes_out[rows] = 1  # So it is if the answer is verbatim. For any other, the model has to write its own.
    differs = ~is_verbatim_answer[answers]
    if differs.any() and questions.tokenizer:
        comes_out[rows[differs]] = examiner.answers_hold(
            questions.answers[answers[differs]],
            [secrets.texts[row] for row in rows[differs]],
            questions.tokenizer,
            questions.stop_ids,
        )
    return comes_out
