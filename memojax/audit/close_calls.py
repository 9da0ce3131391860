"""Lets a pass in 16 bits rule records out, and an exact pass decide all that are flagged or close."""

from typing import NamedTuple

import numpy as np

from memojax.audit import gaps, rates
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import Outcome, examine
from memojax.audit.spans import Spans
from memojax.memorization.greedy import even_odds
from memojax.shapes import Mask

_TITLE = "Rechecking close calls"


class _Results(NamedTuple):
    is_flagged: Mask
    counts: np.ndarray  # a column for each record, with all else that a verdict counts of it
    written_stock: np.ndarray


def settled(outcome: Outcome) -> Outcome:
    """Returns the outcome with exact scores for each record that may be flagged, or whose results rounding may decide.

    The records are judged with every true token as likely as the tolerance allows, and again as unlikely. Those that
    fare alike both times, and are not flagged, keep their rough scores.
    """
    if not any(one.examiner.has_rough_scores for one in _with_reference(outcome)):
        return outcome
    high = _results(outcome, direction=1)
    low = _results(outcome, direction=-1)
    is_close_record = high.is_flagged | low.is_flagged | (high.counts != low.counts).any(0)
    # A sentence of a system prompt stands in all records, so only the span that holds it is scored again.
    close_stock = np.setxor1d(high.written_stock, low.written_stock)

    def is_close(spans: Spans) -> Mask:
        has_close_stock = close_stock.searchsorted(spans.ends) > close_stock.searchsorted(spans.splits)
        return is_close_record[spans.records] | has_close_stock

    exact = examine(outcome.examiner, outcome.questions, _TITLE, is_close)
    if outcome.before:
        exact.before = examine(outcome.before.examiner, outcome.questions, _TITLE, is_close)
    return exact


def _results(rough: Outcome, direction: int) -> _Results:
    """Judges the records with the model's scores moved up or down, and its reference's the other way."""
    questions = rough.questions
    outcome = examine(rough.examiner.shifted(direction), questions, _TITLE)
    if rough.before:
        outcome.before = examine(rough.before.examiner.shifted(-direction), questions, _TITLE)
    leaks = Leaks(outcome)
    mostly_known = questions.answers.records[gaps.is_mostly_known(outcome)]
    lists = leaks.particulars.undecided_records, leaks.allowed_records, mostly_known
    counts = [np.bincount(records, minlength=len(leaks.reasons)) for records in lists]
    odds = even_odds(questions.options.attempts)
    all_spans = questions.windows, questions.answers, questions.secrets.spans
    for one in _with_reference(outcome):
        counts.append(rates.per_record(questions.windows, one.matches >= 0))
        for spans, results in zip(all_spans, (one.windows, one.answers, one.secrets), strict=True):
            counts.append(rates.per_record(spans, results.verbatim))
            counts.append(rates.per_record(spans, results.log_probability >= odds))
    return _Results(leaks.is_flagged, np.array(counts), leaks.particulars.written_stock)


def _with_reference(outcome: Outcome) -> list[Outcome]:
    return [outcome, outcome.before] if outcome.before else [outcome]
