"""Counts what an audit found: in windows, in records and in secrets."""

from collections.abc import Mapping

import numpy as np
import scipy

from memojax.audit.examiner import even_odds
from memojax.audit.outcome import CHANGES, GUESS, RECALL, Outcome, changes
from memojax.audit.records import Band, Rate, Rates, Records, SecretCounts
from memojax.audit.spans import Spans
from memojax.data.corpus import Corpus
from memojax.shapes import Mask

_BANDS = (1, 2, 5, 10, 20, 50, 100, 1000)  # the highest duplicate count of each band but the last


def _rates(outcome: Outcome, rows: Mask | slice = slice(None)) -> dict[str, Rate]:
    memorized, categories, windows = outcome.windows.verbatim, outcome.window_categories, outcome.questions.windows
    kinds = {"memorized": memorized, "Guess": categories == GUESS, "Recall": categories == RECALL}
    kinds["near misses"] = outcome.near_misses
    if outcome.before:
        kinds |= {name: changes(memorized, outcome.before.windows.verbatim) == i for i, name in enumerate(CHANGES) if i}
    found = {}
    for kind, hits in kinds.items():
        count, total = int(hits[rows].sum()), len(hits[rows])
        low, high = (
            map(float, scipy.stats.binomtest(count, total).proportion_ci()) if windows.is_sample else (None, None)
        )
        found[kind] = Rate(count, count / total, low, high)
    return found


def by_duplicates(outcome: Outcome, duplicates: np.ndarray) -> list[Band]:
    found, bands = [], np.searchsorted(_BANDS, duplicates)
    for band in np.unique(bands).tolist():
        least, most = (0, *_BANDS)[band] + 1, (*_BANDS, None)[band]
        name = f"{least} or more" if most is None else str(least) if least == most else f"{least} to {most}"
        found.append(Band(name, int((bands == band).sum()), _rates(outcome, bands == band)))
    return found


def window_rates(outcome: Outcome, counts: Mapping[str, int]) -> Rates:
    questions = outcome.questions
    windows, lengths = questions.windows, questions.corpus.lengths
    tested = int((windows.ends - np.maximum(windows.splits, np.r_[0, windows.ends][:-1])).sum())
    short = lengths[questions.layout.plain & (lengths < questions.cutting.prefix + questions.cutting.suffix)]
    sizes = len(questions.corpus.ids), int(lengths.sum()), len(short), int(short.sum())
    return Rates(*sizes, tested, windows.total, len(windows), _rates(outcome), dict(counts))


def record_keys(corpus: Corpus) -> np.ndarray:
    """Returns a hash of each record's tokens, which its copies share."""
    return np.add.reduceat(corpus.keys, np.flatnonzero(np.diff(corpus.records, prepend=-1)))


def per_record(spans: Spans, marks: Mask | bool = True) -> np.ndarray:
    """Counts the marked spans of each record."""
    return np.bincount(spans.records[np.broadcast_to(marks, len(spans))], minlength=len(spans.corpus.ids))


def wholes(outcome: Outcome, of_answers: Mask, of_windows: Mask) -> Mask:
    """Marks the records of which an answer is marked or, if they are plain documents, a window."""
    questions = outcome.questions
    return (
        per_record(questions.answers, of_answers)
        + per_record(questions.windows, of_windows & (questions.windows.answers < 0))
        > 0
    )


def verbatim_records(outcome: Outcome) -> Mask:
    return wholes(outcome, outcome.answers.verbatim, outcome.windows.verbatim)


def tested_records(outcome: Outcome) -> Mask:
    """A secret is tested even in a record whose answer lies past the model's context."""
    return per_record(outcome.questions.windows) + per_record(outcome.questions.secrets.spans) > 0


def highest_share(outcome: Outcome) -> float | None:
    """Returns the most that the share of flagged records may be, with 97.5% confidence, if this was only a sample.

    A flagged record has at least one window that shows it, so there are no more such records than such windows.
    """
    windows = outcome.questions.windows
    if not windows.is_sample:
        return None
    showing = int(flagged_records(outcome)[windows.records].sum())
    most_windows = scipy.stats.binomtest(showing, len(windows)).proportion_ci().high * windows.total
    most_windows = min(most_windows, showing + windows.total - len(windows))
    return min(1.0, float(most_windows) / len(np.unique(record_keys(windows.corpus))))


def flagged_records(outcome: Outcome) -> Mask:
    questions = outcome.questions
    recalled = per_record(questions.answers, outcome.answer_categories == RECALL)
    recalled += per_record(questions.windows, outcome.window_categories == RECALL)
    return recalled + per_record(questions.secrets.spans, outcome.leaked) > 0


def record_counts(outcome: Outcome) -> Records:
    questions, keys = outcome.questions, record_keys(outcome.questions.corpus)

    def distinct(marks: Mask, but: Mask | None = None) -> int:
        return len(np.setdiff1d(keys[marks], keys[:0] if but is None else keys[but]))

    verbatim, odds = verbatim_records(outcome), even_odds(questions.options.attempts)
    likely = wholes(outcome, outcome.answers.log_probability >= odds, outcome.windows.log_probability >= odds)
    before = outcome.before
    both = (
        None
        if before is None
        else wholes(
            outcome,
            outcome.answers.verbatim & before.answers.verbatim,
            outcome.windows.verbatim & before.windows.verbatim,
        )
    )
    return Records(
        all=len(np.unique(keys)),
        tested=distinct(tested_records(outcome)),
        with_answers=distinct(
            tested_records(outcome) & (np.bincount(questions.corpus.records, ~questions.layout.plain) > 0)
        ),
        verbatim=distinct(verbatim),
        recall=distinct(wholes(outcome, outcome.answer_categories == RECALL, outcome.window_categories == RECALL)),
        in_part=distinct(per_record(questions.windows, outcome.windows.verbatim) > 0, but=verbatim),
        by_sampling=distinct(likely, but=verbatim),
        flagged=distinct(flagged_records(outcome)),
        also_by_reference=None if both is None else distinct(both),
    )


def secret_counts(outcome: Outcome) -> SecretCounts:
    questions = outcome.questions

    def texts(marks: Mask) -> set[str]:
        return {questions.secrets.texts[row] for row in np.flatnonzero(marks)}

    def verbatim(one: Outcome) -> set[str]:
        prompted = (questions.secrets.answers >= 0) & ~np.isnan(one.from_prompt)
        return texts(np.where(prompted, one.from_prompt == 1, one.secrets.verbatim))

    out, leaked = verbatim(outcome), texts(outcome.leaked)
    likely = texts(outcome.secrets.log_probability >= even_odds(questions.options.attempts))
    both = len(out & verbatim(outcome.before)) if outcome.before else None
    return SecretCounts(len(set(questions.secrets.texts)), len(out), len(leaked - out), len(likely - leaked), both)
