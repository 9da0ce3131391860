"""The table of what an audit concludes about each distinct record, with a quotation of each flagged record's leak."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.audit.evidence import NUMBERS, Reason
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import Outcome
from memojax.audit.records import KINDS, RESULTS
from memojax.audit.spans import Spans, record_keys
from memojax.audit.text_columns import (
    Columns,
    quotation_columns,
    reason_column,
    record_columns,
    strings,
    written_columns,
)
from memojax.memorization.greedy import even_odds
from memojax.shapes import Mask, Rows

_GIVEN_QUOTED = 256  # tokens before a leak


class _Leaked(NamedTuple):
    """All spans for which a record is flagged."""

    spans: Spans
    addresses: np.ndarray
    reasons: np.ndarray
    is_greedy: Mask
    kinds: np.ndarray


def result_table(outcome: Outcome, leaks: Leaks) -> pa.Table:
    """Returns a row for each distinct record of which something comes out, in the order of `RESULTS`.

    A sample may test copies differently, so the copy with the worst result stands for them all.
    """
    corpus = outcome.questions.corpus
    results = _results(outcome, leaks)
    _, _, copy_of, copies = np.unique_all(record_keys(corpus))
    order = np.lexsort((leaks.reasons, results))
    records = order[np.sort(np.unique(copy_of[order], return_index=True)[1])]
    records = records[results[records] < len(RESULTS) - 1]
    columns = record_columns(corpus, records) | {
        "copies": copies[copy_of[records]],
        "result": strings(list(RESULTS)).take(results[records]),
        "reason": reason_column(leaks.reasons[records]),
    }
    is_flagged = leaks.is_flagged[records]
    quotations = pa.table(_quotations(outcome, _leaked(outcome, leaks), records[is_flagged]))
    quotations = quotations.take(pa.array(np.arange(len(records)), mask=~is_flagged))
    return pa.table(columns | {name: quotations[name] for name in quotations.column_names})


def _results(outcome: Outcome, leaks: Leaks) -> np.ndarray:
    """Returns for each record the number of the first of the `RESULTS` that holds."""
    texts = outcome.whole_texts
    groups = (
        np.flatnonzero(leaks.is_flagged),
        leaks.particulars.undecided_records,
        leaks.allowed_records,
        outcome.windows.record[outcome.windows.verbatim],
        texts.record[texts.log_probability >= even_odds(outcome.questions.options.attempts)],
    )
    results = np.full(len(leaks.reasons), len(groups))
    for number, records in enumerate(groups):
        np.minimum.at(results, records, number)
    return results


def _leaked(outcome: Outcome, leaks: Leaks) -> _Leaked:
    """Joins the flagged secrets, the particular spans and the flagged windows of plain documents."""
    questions = outcome.questions
    secrets, found, windows = leaks.is_flagged_secret, leaks.particulars, leaks.flagged_windows
    # A particular span has its scores from the longer span in which it ends.
    scored, addresses = outcome.scored_in_chats
    holders = scored.holding(found.spans.ends - 1)
    words = dataclasses.replace(found.spans, splits=np.maximum(found.spans.splits, scored.splits[holders]))
    word_addresses = addresses[holders] + words.splits - scored.splits[holders]
    word_kinds = np.where(questions.prompts.holding(words.ends - 1) < 0, "answer", "prompt")
    return _Leaked(
        questions.secrets.spans[secrets].joined(words, questions.windows[windows]),
        np.r_[outcome.secrets.address[secrets], word_addresses, outcome.windows.address[windows]],
        np.r_[leaks.secret_reasons[secrets], found.reasons, np.full(len(windows), NUMBERS[Reason.RECALL])],
        np.r_[outcome.secrets.verbatim[secrets], found.is_greedy, outcome.windows.verbatim[windows]],
        np.concatenate([np.array(questions.secrets.kinds, str)[secrets], word_kinds, np.full(len(windows), "passage")]),
    )


def _quotations(outcome: Outcome, leaked: _Leaked, records: Rows) -> Columns:
    """Quotes for each of these records a leak that gave it its reason, of the gravest kind.

    If the leak is in an answer that comes out whole, or that the model writes in its own way, the answer is quoted.
    """
    questions = outcome.questions
    gravity = np.array(list(map(list(KINDS).index, leaked.kinds)))
    order = np.lexsort((~leaked.is_greedy, gravity, leaked.reasons, leaked.spans.records))
    rows = order[leaked.spans.records[order].searchsorted(records)]

    answers = questions.answers.holding(leaked.spans.ends[rows] - 1)
    reasons = leaked.reasons[rows]
    is_in_own_words = ~leaked.is_greedy[rows] | (reasons == NUMBERS[Reason.NEARLY])
    needs_own_answer = is_in_own_words & (reasons != NUMBERS[Reason.SAMPLED])  # The greedy answer is not that leak.
    shows_own_answer = needs_own_answer & np.isin(answers, list(outcome.own_answers))
    shows_answer = shows_own_answer | np.isin(answers, np.flatnonzero(outcome.answers.verbatim))
    chosen = np.where(shows_answer, len(leaked.spans) + answers, rows)
    spans = leaked.spans.joined(questions.answers)[chosen]
    addresses = np.r_[leaked.addresses, outcome.answers.address][chosen]
    starts = np.maximum(spans.origins, spans.splits - _GIVEN_QUOTED)
    columns = quotation_columns(outcome, spans, addresses, starts, np.arange(len(spans)))
    written = list(map(outcome.own_answers.get, np.where(shows_own_answer, answers, -1)))
    return {"kind": strings(leaked.kinds[rows])} | columns | written_columns(questions, spans, columns, written)
