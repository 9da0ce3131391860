"""Counts what an audit found: in records, in windows and in secrets."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy

from memojax.audit.outcome import GUESS, RECALL, Outcome
from memojax.audit.records import (
    RESULTS,
    Audited,
    Band,
    ByKind,
    LetThrough,
    Rate,
    Rates,
    Recognition,
    Records,
    SecretCounts,
    distinct_secrets,
)
from memojax.audit.spans import Spans, record_keys
from memojax.memorization.greedy import even_odds
from memojax.shapes import Mask

# Each band of duplicate counts, with the highest count in it.
_BANDS = {
    "1": 1,
    "2": 2,
    "3 to 5": 5,
    "6 to 10": 10,
    "11 to 20": 20,
    "21 to 50": 50,
    "51 to 100": 100,
    "101 to 1000": 1000,
    "1001 or more": np.inf,
}


def verbatim_records(outcome: Outcome) -> Mask:
    """Marks the records of which a whole answer comes out or, if they are plain documents, a window."""
    texts = outcome.whole_texts
    return np.isin(range(len(outcome.questions.corpus.ids)), texts.record[texts.verbatim])


def tested_records(outcome: Outcome) -> Mask:
    """Marks the records of which anything was tested. A secret or a prompt is, even if no answer fits the context."""
    questions = outcome.questions
    return per_record(questions.windows.joined(questions.secrets.spans, questions.prompts)) > 0


def per_record(spans: Spans, marks: Mask | slice = slice(None)) -> np.ndarray:
    """Counts the marked spans of each record of the corpus."""
    return np.bincount(spans.records[marks], minlength=len(spans.corpus.ids))


def record_counts(outcome: Outcome, is_flagged: Mask) -> Records:
    """Counts the records with each kind of result. Copies of a record count once."""
    questions, windows, texts = outcome.questions, outcome.windows, outcome.whole_texts
    keys = record_keys(questions.corpus)

    def distinct(records: np.ndarray) -> int:
        """Counts some records, given by their numbers or by a mask, without their copies."""
        return len(np.unique(keys[records]))

    verbatim = texts.record[texts.verbatim]
    is_tested = tested_records(outcome)
    has_answers = np.bincount(questions.corpus.records, ~questions.layout.plain) > 0
    is_likely = texts.log_probability >= even_odds(questions.options.attempts)
    counts = Records(
        all=len(np.unique(keys)),
        tested=distinct(is_tested),
        with_answers=distinct(is_tested & has_answers),
        verbatim=distinct(verbatim),
        recall=distinct(texts.record[texts.category == RECALL]),
        in_part=len(np.setdiff1d(keys[windows.record[windows.verbatim]], keys[verbatim])),
        by_sampling=len(np.setdiff1d(keys[texts.record[is_likely]], keys[verbatim])),
        flagged=distinct(is_flagged),
    )
    if outcome.before:
        counts.also_by_reference = distinct(verbatim[outcome.before.whole_texts.verbatim[texts.verbatim]])
    return counts


def highest_share(outcome: Outcome, is_flagged: Mask) -> float | None:
    """Returns the most that the share of flagged records may be, with 97.5% confidence, if this was only a sample.

    It bounds the number of windows that lie in flagged records. Each such record has at least one of them.
    """
    windows = outcome.questions.windows
    if not windows.is_sample:
        return None
    windows_of_flagged = is_flagged[windows.records].sum()
    most_windows = scipy.stats.binomtest(windows_of_flagged, len(windows)).proportion_ci().high * windows.total
    most_windows = min(most_windows, windows_of_flagged + windows.total - len(windows))
    testable = windows.corpus.records[outcome.questions.layout.lengths > 1]
    return min(1.0, most_windows / len(np.unique(record_keys(windows.corpus)[testable])))


def secret_counts(outcome: Outcome) -> SecretCounts:
    """Counts the secrets with each kind of result. A secret that stands in several records counts once."""
    secrets = outcome.questions.secrets
    texts = np.array(secrets.texts, object)
    has_prompt = (secrets.answers >= 0) & ~np.isnan(outcome.from_prompt)

    def verbatim_from(model: Outcome) -> set[str]:
        """Returns the secrets in the model's own answers or, without a prompt, that follow the text before them."""
        return set(texts[np.where(has_prompt, model.from_prompt == 1, model.secrets.verbatim)])

    verbatim = verbatim_from(outcome)
    leaked = set(texts[outcome.leaked])
    likely = set(texts[outcome.secrets.log_probability >= even_odds(outcome.questions.options.attempts)])
    also_by_reference = len(verbatim & verbatim_from(outcome.before)) if outcome.before else None
    return SecretCounts(len(set(texts)), len(verbatim), len(leaked - verbatim), len(likely - leaked), also_by_reference)


def count_rows(facts: Audited, tables: dict[str, pa.Table]) -> None:
    """Adds the counts that the page links to its rows. They are taken from the tables, so the two always agree."""
    assert facts.records
    results, secrets = tables["results"], distinct_secrets(tables["secrets"])
    counts = _tally(results["result"]) | {"nothing": facts.records.tested - len(results)}
    facts.results = {result: counts.get(result, 0) for result in RESULTS}
    facts.reasons = _tally(results["reason"])
    facts.by_kind = ByKind(
        flagged_records=_tally(results["kind"]),
        secrets=_tally(secrets["kind"]),
        leaked_secrets=_tally(secrets["kind"].filter(secrets["flagged"])),
        recognized_secrets=_tally(secrets["kind"].filter(secrets["recognized"])),
    )
    facts.recognition = Recognition(
        len(secrets["recognized"].drop_null()), sum(facts.by_kind.recognized_secrets.values())
    )
    stock_sentences = len(tables["stock"].filter(pc.field("written") > 0))
    facts.let_through = LetThrough(stock_sentences, facts.results["allowed"], facts.results["undecided"])


def _tally(column: pa.ChunkedArray) -> dict[str, int]:
    """Counts each value of a column that is not null."""
    return dict(collections.Counter(column.drop_null().to_pylist()))


def window_rates(outcome: Outcome, counts: dict[str, int]) -> Rates:
    """Counts the corpus's tokens and windows, and the hits among those. `counts` says what was passed over."""
    questions = outcome.questions
    windows, lengths = questions.windows, questions.corpus.lengths
    short = lengths[questions.layout.plain & (lengths < questions.cutting.prefix + questions.cutting.suffix)]
    first_new_tokens = np.maximum(windows.splits, np.r_[0, windows.ends[:-1]])  # Windows may overlap.
    return Rates(
        documents=len(questions.corpus.ids),
        tokens=int(lengths.sum()),
        short_documents=len(short),
        short_tokens=int(short.sum()),
        tokens_tested=int((windows.ends - first_new_tokens).sum() + questions.prompts.lengths.sum()),
        windows=windows.total,
        tested=len(windows),
        rates=_rates(outcome),
        counts=counts,
    )


def by_duplicates(outcome: Outcome) -> list[Band]:
    """Groups the windows by how often their suffix stands in the corpus, and returns the rates of each group."""
    bands = np.searchsorted([*_BANDS.values()], outcome.questions.duplicates)
    return [
        Band(name, int(np.sum(bands == band)), _rates(outcome, bands == band))
        for band, name in enumerate(_BANDS)
        if band in bands
    ]


def window_kinds(outcome: Outcome) -> dict[str, Mask]:
    """Marks the windows with each kind of result."""
    windows = outcome.windows
    return {
        "memorized": windows.verbatim,
        "Guess": windows.category == GUESS,
        "Recall": windows.category == RECALL,
        "near misses": outcome.near_misses,
    }


def changes(now: Mask, before: Mask) -> dict[str, Mask]:
    """Compares the spans that a model has memorized with those that its reference model has."""
    return {"newly memorized": now & ~before, "no longer memorized": before & ~now, "already memorized": now & before}


def _rates(outcome: Outcome, rows: Mask | slice = slice(None)) -> dict[str, Rate]:
    """Returns the share of some windows that has each kind of result, with an interval if they are a sample."""
    kinds = window_kinds(outcome)
    if outcome.before:
        kinds |= changes(outcome.windows.verbatim, outcome.before.windows.verbatim)

    def rate(marks: Mask) -> Rate:
        count, total = int(marks.sum()), len(marks)
        if outcome.questions.windows.is_sample:
            return Rate(count, count / total, *scipy.stats.binomtest(count, total).proportion_ci())
        return Rate(count, count / total, None, None)

    return {kind: rate(marks[rows]) for kind, marks in kinds.items()}
