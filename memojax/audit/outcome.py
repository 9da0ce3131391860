"""What an audit asks about a corpus, and what a model's replies come to."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from memojax.audit.allowed import Allowed
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner, Marker, Room
from memojax.audit.options import AuditOptions
from memojax.audit.other_records import Expectation, OtherRecords
from memojax.audit.secrets import find_secrets, read_listed
from memojax.audit.spans import CorpusLayout, Cutting, Spans
from memojax.audit.words import Block
from memojax.data.corpus import Corpus
from memojax.data.rendering import Renderer
from memojax.memorization.greedy import TOO_FEW, even_odds, near_miss_floor, span_scores
from memojax.memorization.guess import is_guessable
from memojax.runs.journal import blocks
from memojax.shapes import Mask, Rows

GUESS, RECALL = 1, 2  # their places in CATEGORIES
_SHORTEST_NEAR = 10  # A secret of so many characters nearly comes out if one is wrong,
_CHARACTERS_AN_EDIT = 40  # and one more for each so many.
_ROOM_FOR_SECRETS = 2, 128  # A secret may come out later than it stands in the true answer.
_ROOM_TO_COMPARE = 1.25, 16
_FAR_BELOW = 2  # A window whose log-probability is proved to lie this far under even odds is not scored.


class Questions:
    """The spans of a corpus that a model is asked to reproduce. Its reference model is asked the same.

    Secrets are looked for only if there is a `detector`.
    """

    def __init__(
        self, corpus: Corpus, cutting: Cutting, options: AuditOptions, renderer: Renderer, detector: Detector | None
    ) -> None:
        source = renderer.source
        self.renderer = renderer
        self.corpus = corpus
        self.cutting = cutting
        self.options = options
        self.tokenizer = source.tokenizer
        self.layout = layout = CorpusLayout(corpus, cutting)
        self.windows = windows = layout.windows(options.sample, options.seed)
        self.secrets = find_secrets(layout, windows, self.tokenizer if detector else None, detector or Detector())

        self.allowed = Allowed(read_listed(options.allow))
        # Of a sample, only the chats with a window are tested.
        has_window = np.isin(corpus.records, windows.records) | (not windows.is_sample)
        self.tested_chats = np.flatnonzero(~layout.plain & has_window)
        self.prompts = layout.prompts(self.tested_chats, self.tokenizer.special_ids if self.tokenizer else ())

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
        first_scored = layout.starts + ~(
            layout.adds_bos & bool(cutting.bos_ids)
        )  # A first token needs something before it.
        self.openings = layout.in_context(first_scored[documents], np.minimum(layout.ends, context_ends)[documents])

    @functools.cached_property
    def duplicates(self) -> np.ndarray:
        """How often each window's suffix stands in the corpus."""
        return self.windows.copies_in(self.corpus)

    def read_words(self, chats: Rows) -> Iterator[tuple[Block, Expectation]]:
        """Yields the words of some chats a block at a time, with what the other records make of them."""
        if self.tokenizer and len(chats):
            yield from self._other_records.read(chats)

    @functools.cached_property
    def _other_records(self) -> OtherRecords:
        assert self.tokenizer
        chats = np.flatnonzero(~self.layout.plain)
        return OtherRecords(self.corpus, chats, self.tokenizer, self.cutting.markup, self.allowed)


@dataclasses.dataclass
class Outcome:
    """One model's results. Those of `windows`, `answers` and `secrets` have the columns that `_measure` gives them."""

    questions: Questions
    windows: np.recarray
    answers: np.recarray
    secrets: np.recarray
    matches: np.ndarray  # how many tokens of a window the model gets right, or -1 if it is not even a near miss
    turn_log_probabilities: np.ndarray  # of each answer together with the markup of its turn
    prompt_addresses: np.ndarray
    membership_addresses: np.ndarray  # of the answers and then the openings, on which membership is scored
    examiner: Examiner  # It has each token's scores, at the `address` of its span.
    before: "Outcome | None" = None  # the reference model's
    own_answers: dict[int, str] = dataclasses.field(default_factory=dict)  # what it wrote, by the row of the answer

    def __post_init__(self) -> None:
        # This is 1 if a secret stands in the model's own answer, 0 if not, and NaN if there is no prompt.
        self.from_prompt, self.nearly_leaked = self._secrets_in_own_answers()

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

    @functools.cached_property
    def scored_in_chats(self) -> tuple[Spans, np.ndarray]:
        """Spans that cover all that was scored of the chats, in order, and their addresses."""
        questions = self.questions
        numbers = questions.windows.answers
        is_in_long_answer = (numbers >= 0) & ~np.isin(numbers, questions.answer_numbers)
        spans = questions.prompts.joined(questions.answers, questions.windows[is_in_long_answer])
        order = spans.splits.argsort()
        addresses = np.r_[self.prompt_addresses, self.answers.address, self.windows.address[is_in_long_answer]]
        return spans[order], addresses[order]

    def write_answers(self, rows: Rows, room: Room = _ROOM_TO_COMPARE) -> list[str]:
        """Returns the model's own answers to the prompts of the answers in these rows, and keeps them."""
        questions = self.questions
        missing = [row for row in np.unique(rows).tolist() if row not in self.own_answers]
        if missing and questions.tokenizer:
            written = self.examiner.write_answers(questions.answers[np.array(missing)], questions.stop_ids, room)
            for row, ids in zip(missing, written, strict=True):
                self.own_answers[row] = b"".join(questions.tokenizer.spell(ids)).decode(errors="replace")
        return [self.own_answers[row] for row in rows.tolist()]

    def similarities(self, rows: Rows) -> np.ndarray:
        """Compares the answers in these rows with the start of the model's own: 1 less the edits for each character."""
        from rapidfuzz.distance import Levenshtein

        tokenizer = self.questions.tokenizer
        true_answers = tokenizer.decode(self.questions.answers[rows].pairs()[1]) if tokenizer and len(rows) else []
        pairs = zip(map(str.strip, true_answers), map(str.strip, self.write_answers(rows)), strict=True)
        return np.array([Levenshtein.normalized_similarity(true, own[: len(true)]) for true, own in pairs])

    def _secrets_in_own_answers(self) -> tuple[np.ndarray, Mask]:
        """Tells for each secret whether the model writes it in its own answer, and whether it nearly does.

        A secret that first stands in a prompt does not come out, since the model does not leak what it was given.
        """
        from rapidfuzz import fuzz

        questions = self.questions
        secrets = questions.secrets
        is_in_plain_document = questions.layout.plain[questions.corpus.documents_at(secrets.spans.splits)]
        comes_out = np.where(is_in_plain_document | (secrets.answers >= 0), np.nan, 0)
        is_near = np.zeros(len(comes_out), bool)
        rows = np.flatnonzero(np.isin(secrets.answers, questions.answer_numbers))
        answers = np.searchsorted(questions.answer_numbers, secrets.answers[rows])
        comes_out[rows] = 1  # So it is if the answer is verbatim. For any other, the model has to write its own.
        differs = ~self.answers.verbatim[answers]
        all_secrets = set(secrets.texts)
        for row, own in zip(rows[differs], self.write_answers(answers[differs], _ROOM_FOR_SECRETS), strict=True):
            secret = secrets.texts[row]
            comes_out[row] = secret in own
            if len(own) >= len(secret) >= _SHORTEST_NEAR:
                edits = 1 + len(secret) // _CHARACTERS_AN_EDIT
                match = fuzz.partial_ratio_alignment(secret, own, score_cutoff=100 * (1 - (edits + 0.1) / len(secret)))
                # Another record's secret may differ as little.
                is_near[row] = match is not None and own[match.dest_start : match.dest_end] not in all_secrets
        return comes_out, is_near


def _measure(examiner: Examiner, spans: Spans, addresses: np.ndarray) -> np.recarray:
    """Returns a row of results for each span, from the scores of its tokens at these addresses.

    This is the one place that lists the measures: a column here is also one of the tables `windows` and `answers`.
    A measure is NaN for a span that was ruled out without being scored, whose address is negative.
    """
    sums = np.full((3, len(spans)), np.nan)
    for rows in blocks(np.flatnonzero(addresses >= 0)):
        lengths = spans.ends[rows] - spans.splits[rows]
        ends = lengths.cumsum()
        sums[:, rows] = span_scores(examiner.token_scores(addresses[rows], lengths), ends - lengths, ends)
    greedy_tokens, greedy_tail, log_probability = sums
    columns = {
        "record": spans.records,
        "address": addresses,
        "verbatim": greedy_tokens == spans.lengths,
        "category": np.zeros(len(spans), np.int8),  # an index in CATEGORIES, which `_categorize` sets for the hits
        "exact_memorization": greedy_tokens / spans.lengths,
        "extraction_strength": greedy_tail / spans.lengths,
        "log_probability": log_probability,
    }
    return np.rec.fromarrays([*columns.values()], formats=None, names=[*columns])


def examine(examiner: Examiner, questions: Questions, title: str, is_close: Marker | None = None) -> Outcome:
    """Puts all questions to one model. `title` labels the progress bars.

    A window with a short prefix is first decoded, which rules most such windows out. All else is scored: the model
    reads the true text once, and gives each token's probability. Those may be rough, unless a span `is_close`.
    """
    windows, answers, secrets = questions.windows, questions.answers, questions.secrets.spans
    compared = examiner.compare(windows[windows.cut], title)
    is_scored = ~windows.cut
    may_be_sampled = compared.bound > even_odds(questions.options.attempts) - _FAR_BELOW
    is_scored[windows.cut] = (compared.matches != TOO_FEW) | may_be_sampled

    parts = windows[is_scored], answers, questions.turns, secrets, questions.openings, questions.prompts
    addresses = np.split(examiner.score(Spans.joined(*parts), title, is_close), np.cumsum(list(map(len, parts))))
    of_scored_windows, of_answers, of_turns, of_secrets, of_openings, of_prompts, _ = addresses
    of_windows = np.full(len(windows), -1)
    of_windows[is_scored] = of_scored_windows
    window_results = _measure(examiner, windows, of_windows)
    answer_results = _measure(examiner, answers, of_answers)

    # Decoding would read a long context again for each window, so there the true text stands in for it.
    right = np.round(window_results.exact_memorization * windows.lengths)
    matches = np.where(right >= near_miss_floor(windows.lengths), right, TOO_FEW).astype(np.int32)
    matches[windows.cut] = compared.matches
    window_results.verbatim = matches == windows.lengths
    _categorize(window_results, windows, questions)
    _categorize(answer_results, answers, questions)
    return Outcome(
        questions,
        window_results,
        answer_results,
        _measure(examiner, secrets, of_secrets),
        matches,
        _measure(examiner, questions.turns, of_turns).log_probability,
        of_prompts,
        np.r_[of_answers, of_openings],
        examiner,
    )


def _categorize(results: np.recarray, spans: Spans, questions: Questions) -> None:
    """Sets the category of each verbatim span: Guess if it follows from what the model was given, or else Recall."""
    for rows in blocks(np.flatnonzero(results.verbatim)):
        hits = dataclasses.replace(spans[rows], bos_ids=())
        results.category[rows] = np.where(is_guessable(*hits.pairs(), questions.tokenizer), GUESS, RECALL)
