"""Lets a pass in 16 bits rule records out, and an exact pass decide all that are flagged or close."""

import numpy as np

from memojax.audit import gaps, rates
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import Outcome, examine
from memojax.memorization.greedy import even_odds
from memojax.shapes import Mask

_TITLE = "Rechecking close calls"


def settled(outcome: Outcome) -> Outcome:
    """Returns the outcome with exact scores for each record that may be flagged, or whose results rounding may decide.

    The records are judged with every true token as likely as the tolerance allows, and again as unlikely. Those that
    fare alike both times, and are not flagged, keep their rough scores.
    """
    if not outcome.examiner.has_rough_scores and not (outcome.before and outcome.before.examiner.has_rough_scores):
        return outcome
    may_be_flagged, highest = _results(outcome, direction=1)
    _, lowest = _results(outcome, direction=-1)
    is_close = may_be_flagged | (highest != lowest).any(0)
    exact = examine(outcome.examiner, outcome.questions, _TITLE, exact_records=is_close)
    if outcome.before:
        exact.before = examine(outcome.before.examiner, outcome.questions, _TITLE, exact_records=is_close)
    return exact


def _results(rough: Outcome, direction: int) -> tuple[Mask, np.ndarray]:
    """Moves the model's scores up or down, and its reference's the other way.

    It returns which records are flagged then, and for each record a column of all that a verdict counts.
    """
    questions = rough.questions
    outcome = examine(rough.examiner.shifted(direction), questions, _TITLE)
    if rough.before:
        outcome.before = examine(rough.before.examiner.shifted(-direction), questions, _TITLE)
    leaks = Leaks(outcome)
    found = leaks.particulars
    nearly_known = questions.answers.records[gaps.is_mostly_known(outcome)]
    lists = found.undecided_records, found.stock_records, leaks.allowed_records, nearly_known
    counts = [np.bincount(records, minlength=len(leaks.reasons)) for records in lists]
    odds = even_odds(questions.options.attempts)
    for one in filter(None, (outcome, outcome.before)):
        counts.append(rates.per_record(questions.windows, one.matches >= 0))
        kinds = (
            (questions.windows, one.windows),
            (questions.answers, one.answers),
            (questions.secrets.spans, one.secrets),
        )
        for spans, results in kinds:
            counts.append(rates.per_record(spans, results.verbatim))
            counts.append(rates.per_record(spans, results.log_probability >= odds))
    return leaks.is_flagged, np.array(counts)
