"""Tests which words of a chat leak. docs/method.md gives the reasons for each test.

A word is *news* if neither its own document, the other records nor the reference model make it likely. Its *surprisal*
is the negative logarithm of the chance that they give it. The model's *gain* is how much likelier it finds the word.
"""

import enum
from typing import NamedTuple

import numpy as np

from memojax.audit.other_records import EXPECTED, Expectation
from memojax.audit.outcome import Outcome
from memojax.audit.spans import Spans
from memojax.audit.words import Block, group_totals, sums_before
from memojax.lm import TokenScores
from memojax.memorization.greedy import NEARLY_VERBATIM, even_odds, span_scores, span_sums
from memojax.shapes import Mask, Rows

_BEYOND_CHANCE = 20  # Chance writes words of this surprisal once in 500 million tries.
_SURE_GAIN = 3  # Each word's gain counts by the cube of its probability, so only what the model is sure of adds up.
_LEARNED = np.log(1.4)  # A value that chance may give must be so much likelier under the model,
_LEARNED_BESIDE_REFERENCE = np.log(2)  # and so much likelier than under the reference model.
_LUCKY = np.log(0.01)  # Chance may give a word that is likelier than this.
_DIGITS_OF_A_NAME = 4  # A shorter number may be part of a name, such as a road's.
_WORTH_DECODING = 0.75  # The model writes its own answer if this share of the true tokens are the greedy ones.
_SURE_SHARE = 0.3  # General knowledge makes a model sure of less than this share of a document's news,
_RANDOM_DIGITS = 5  # and of no word with so many digits.
_UNSCORED = TokenScores(-np.inf, -np.inf, 100, 0)


class Reason(enum.StrEnum):
    """Why a record is flagged. If several reasons hold, it gets the first."""

    SECRET = "The model writes one of its secrets."
    VALUE = "The model writes its own value where other records have others."
    VERBATIM = "The model writes its answer, or a long part of it, word for word."
    NEARLY = "The model writes its answer nearly word for word."
    WORDS = "The model writes words of it that nothing else explains."
    NEAR_SECRET = "The model writes one of its secrets but for a character or so."
    SAMPLED = "A user who samples is likely to get a secret or words that are particular to it."
    RECALL = "The model writes a stretch of this document word for word."


NUMBERS = {reason: number for number, reason in enumerate(Reason)}
NO_REASON = len(Reason)
UNDECIDED = NO_REASON + 1  # Only a reference model could tell whether the word is general knowledge.


class WordScores(NamedTuple):
    """What one model makes of each word of a block."""

    is_greedy: Mask
    log_probability: np.ndarray
    sampled_log_probability: np.ndarray  # under the user's way of sampling
    is_in_hit: Mask  # It ends in a window that the model writes verbatim. A short answer is one window.


class Evidence:
    """Compares a model's scores of a block's words with what the other records and the reference model expect."""

    def __init__(self, outcome: Outcome, block: Block, expectation: Expectation, scores: WordScores) -> None:
        self._outcome = outcome
        self._block = block
        self._expectation = expectation
        self._scores = scores
        self._opens_sentence = np.diff(block.words.sentence, prepend=-1) > 0

        nothing = np.zeros(len(block.words), bool)
        before = WordScores(nothing, np.full(len(nothing), -np.inf), nothing, nothing)
        if outcome.before:
            before = word_scores(outcome.before, block)
        # Nobody has vouched for an adapter's base. If that writes an answer too, it may have been trained on it.
        is_trusted = ~before.is_in_hit | bool(outcome.questions.options.reference_model)
        self._reference = np.where(is_trusted, before.log_probability, -np.inf)
        self._is_in_new_hit = scores.is_in_hit & ~(before.is_in_hit & is_trusted)

        self._log_chance = log_chance = np.maximum(expectation.log_chance, self._reference)
        self._is_news = log_chance < EXPECTED
        self._is_written = self._is_news & scores.is_greedy
        self._surprisal = -log_chance * (self._is_news & ~(before.is_greedy & is_trusted))
        self._gain = (scores.log_probability - log_chance).clip(0) * self._is_written

    def reasons(self) -> np.ndarray:
        """Returns for each word the number of the first `Reason` why it leaks, or `NO_REASON` or `UNDECIDED`."""
        runs = (self._opens_sentence | ~self._scores.is_greedy).cumsum()  # of words that are all the greedy ones
        is_unexplained = self._is_unexplained(runs)
        answers = self._answers()
        in_sampled_answer = self._is_sampled(
            self._of_answers("log_probability", answers), _by_answer(self._surprisal, answers)
        )
        stretches = (self._opens_sentence | ~self._is_news).cumsum()  # of words that are all news
        of_news = np.where(self._is_news, self._scores.sampled_log_probability, 0)
        in_sampled_stretch = self._is_sampled(
            group_totals(of_news, stretches), group_totals(self._surprisal, stretches)
        )
        is_no_luck = self._is_no_luck()
        tests = {
            Reason.VALUE: self._is_own_value() & is_no_luck,
            Reason.VERBATIM: self._is_written & self._is_in_new_hit & is_no_luck,
            Reason.NEARLY: self._is_written & self._is_in_near_answer(answers),
            Reason.WORDS: is_unexplained & self._is_no_knowledge(runs, self._is_written),
            Reason.SAMPLED: in_sampled_answer | in_sampled_stretch & self._is_no_knowledge(stretches, self._is_news),
        }
        otherwise = np.where(is_unexplained | in_sampled_stretch, UNDECIDED, NO_REASON)
        return np.select(list(tests.values()), [NUMBERS[reason] for reason in tests], otherwise)

    def _is_no_luck(self) -> Mask:
        """Marks the words that are too rare to be guessed, or that the model finds clearly likelier than chance does.

        A model that writes one and the same value all over a slot knows only which is commonest, and needs more.
        """
        is_hit = self._expectation.is_in_slot & self._scores.is_greedy
        slots = np.unique(self._expectation.slot_key, return_inverse=True)[1]
        values = np.unique(self._expectation.slot_key + self._block.words.key, return_inverse=True)[1]
        hits = group_totals(is_hit, slots)
        is_constant = (hits > 1) & (hits == group_totals(is_hit, values))
        least_gain = np.where(is_constant, -EXPECTED, _LEARNED)
        return (self._scores.log_probability - self._log_chance > least_gain) | (self._log_chance < _LUCKY)

    def _is_own_value(self) -> Mask:
        """Marks the words in slots that come out. After a lucky guess, the rest of a sentence seldom does too."""
        is_missed = (self._is_news & ~self._is_written).astype(int)
        misses = group_totals(is_missed, self._block.words.sentence)
        rest_is_written = misses == sums_before(is_missed, self._opens_sentence)
        least = np.maximum(self._log_chance, self._reference + _LEARNED_BESIDE_REFERENCE)
        is_learned = self._scores.is_greedy & (self._scores.log_probability > least)
        is_worth_hiding = self._log_chance < self._expectation.expected_from
        return self._expectation.is_in_slot & is_worth_hiding & is_learned & rest_is_written

    def _is_unexplained(self, runs: Rows) -> Mask:
        """Marks the news in each run that the model is sure of, or that chance would never write."""
        continues_name = self._expectation.continues_name
        is_start_given = group_totals(~continues_name & ~self._scores.is_greedy, (~continues_name).cumsum()) > 0
        only_completes_name = continues_name & is_start_given & (self._block.words.digits < _DIGITS_OF_A_NAME)
        counts = self._is_written & ~only_completes_name
        is_sure = group_totals(counts * self._gain * np.exp(3 * self._scores.log_probability), runs) > _SURE_GAIN
        is_beyond_chance = group_totals(counts * self._surprisal, runs) > _BEYOND_CHANCE
        return self._is_written & (is_sure | is_beyond_chance)

    def _is_no_knowledge(self, groups: Rows, comes_out: Mask) -> Mask:
        """Marks the groups of words that general knowledge cannot explain. A reference model has ruled that out."""
        words = self._block.words
        documents = words.document - words.document[0]
        is_sure = self._is_written & (self._scores.log_probability > np.log(0.5))
        knows_document = group_totals(is_sure, documents) >= _SURE_SHARE * group_totals(self._is_news, documents)
        has_long_number = group_totals(comes_out & (words.digits >= _RANDOM_DIGITS), groups) > 0
        return knows_document | has_long_number | (self._outcome.before is not None)

    def _is_in_near_answer(self, answers: Rows) -> Mask:
        """Marks the answers that the model writes nearly whole. The wording alone, with other values, is too little."""
        right_share = self._of_answers("exact_memorization", answers)
        written = _by_answer(self._surprisal * self._is_written, answers)
        has_most_news = written > np.maximum(_BEYOND_CHANCE, _by_answer(self._surprisal, answers) / 2)
        candidates = np.unique(answers[has_most_news & (right_share >= _WORTH_DECODING) & (right_share < 1)])
        return np.isin(answers, candidates[self._outcome.similarities(candidates) >= NEARLY_VERBATIM])

    def _is_sampled(self, log_probabilities: np.ndarray, surprisals: np.ndarray) -> Mask:
        """Marks the news that sampling is likely to give and chance would never, from the totals of its group."""
        is_likely = log_probabilities >= even_odds(self._outcome.questions.options.attempts)
        return self._is_news & is_likely & (surprisals > _BEYOND_CHANCE)

    def _answers(self) -> Rows:
        """Returns for each word the row of the tested answer in which it ends, or -1."""
        answers = self._outcome.questions.answers
        nearby = _rows_in(answers, self._block)
        return np.append(nearby, -1)[answers[nearby].holding(self._block.positions[self._block.words.end - 1])]

    def _of_answers(self, measure: str, answers: Rows) -> np.ndarray:
        """Returns for each word this measure of its answer, or NaN."""
        values = np.full(len(answers), np.nan)
        values[answers >= 0] = self._outcome.answers[measure][answers[answers >= 0]]
        return values


def word_scores(outcome: Outcome, block: Block) -> WordScores:
    """Sums up a model's scores over the tokens of each word. A word that was not scored counts as impossible."""
    spans, addresses = outcome.scored_in_chats
    rows = _rows_in(spans, block)
    lengths = spans[rows].lengths
    firsts = block.positions.searchsorted(spans.splits[rows])
    places = np.repeat(firsts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
    table = np.full((len(block.positions), len(_UNSCORED)), _UNSCORED)
    table[places] = np.transpose(outcome.examiner.token_scores(addresses[rows], lengths))
    scores = TokenScores(*table.T)
    starts, ends = block.words.start, block.words.end
    sums = span_scores(scores, starts, ends)
    losses = span_sums(np.nan_to_num(scores.losses, nan=_UNSCORED.losses), starts, ends)

    windows = outcome.questions.windows
    nearby = _rows_in(windows, block)
    is_in_hit = windows[nearby[outcome.windows.verbatim[nearby]]].holding(block.positions[ends - 1]) >= 0
    return WordScores(sums.greedy_tokens == ends - starts, -losses, sums.log_probability, is_in_hit)


def _by_answer(values: np.ndarray, answers: Rows) -> np.ndarray:
    """Returns for each word the sum of the values in its answer."""
    return group_totals(values, np.unique(answers, return_inverse=True)[1])


def _rows_in(spans: Spans, block: Block) -> Rows:
    """Returns the numbers of the spans that start between a block's first token and its last. They must be in order."""
    return np.arange(*spans.splits.searchsorted(block.positions[[0, -1]]))
