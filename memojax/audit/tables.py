"""The tables that an audit stores. docs/run-folder.md describes their columns."""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit import rates
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import RECALL, Outcome, Questions
from memojax.audit.particular import Stock
from memojax.audit.records import PARTICULAR
from memojax.audit.result_table import result_table
from memojax.audit.spans import record_keys
from memojax.audit.text_columns import (
    Columns,
    categorical,
    character_offsets,
    decoded_column,
    masked_column,
    quotation_columns,
    reason_column,
    record_columns,
    strings,
    token_columns,
    written_columns,
)
from memojax.data.corpus import Corpus
from memojax.data.table import CATEGORIES

_PROMPT_QUOTED = 512  # tokens at the end of a prompt
_RENDERING_QUOTED = 2048  # tokens at the start of a record


def corpus_tables(outcome: Outcome, leaks: Leaks, exposures: np.recarray) -> dict[str, pa.Table]:
    """Returns the tables of a corpus's results, by the names of their files."""
    return {
        "results": result_table(outcome, leaks),
        "windows": _window_table(outcome),
        "documents": _document_table(outcome, leaks),
        "passages": _passage_table(outcome),
        "near_misses": _near_miss_table(outcome),
        "answers": _answer_table(outcome, leaks),
        "secrets": _secret_table(outcome, leaks, exposures),
        "stock": _stock_table(outcome.questions, leaks.particulars.stock),
        "renderings": _rendering_table(outcome),
    }


def _window_table(outcome: Outcome) -> pa.Table:
    """Returns a row for each tested window."""
    windows = outcome.questions.windows
    documents = windows.corpus.documents_at(windows.positions)
    columns = {
        "sequence_id": np.where(windows.answers < 0, windows.positions, windows.splits),
        "file": categorical(documents, windows.corpus.names),
        "token_offset": windows.positions - windows.corpus.starts[documents],
        **_result_columns(outcome.windows),
        "matches": pa.array(outcome.matches, mask=outcome.matches < 0),
        "sequence_duplicates": outcome.questions.duplicates,
        "prefix_length": windows.splits - windows.positions,
        "suffix_length": windows.lengths,
        "context_length": windows.splits - windows.origins,
    }
    if outcome.before:
        columns["change"] = _change(outcome.windows.verbatim, outcome.before.windows.verbatim)
    return pa.table(columns).rename_columns({"verbatim": "memorized"})


def _answer_table(outcome: Outcome, leaks: Leaks) -> pa.Table:
    """Returns a row for each answer, or for each that a sample has drawn.

    One that does not fit the model has no measures, and its text is quoted only if some of it comes out.
    """
    questions = outcome.questions
    corpus, asked = questions.corpus, questions.answer_numbers
    measures = _result_columns(outcome.answers) | {"log_probability": outcome.turn_log_probabilities}
    if outcome.before:
        measures["change"] = _change(outcome.answers.verbatim, outcome.before.answers.verbatim)

    with_hits = np.r_[questions.windows.answers[outcome.windows.verbatim], questions.secrets.answers[outcome.leaked]]
    with_leaks = questions.answers.holding(leaks.particulars.spans.ends - 1)
    is_quoted = np.isin(asked, with_hits) | np.isin(range(len(asked)), with_leaks)
    quoted = questions.answers[is_quoted]
    texts = decoded_column(questions, quoted.splits, quoted.ends)
    prompt_starts = np.maximum(quoted.origins, quoted.splits - _PROMPT_QUOTED)
    quotations = {
        "prompt": decoded_column(questions, prompt_starts, quoted.splits),
        "text": texts,
        **token_columns(outcome, quoted, outcome.answers.address[is_quoted], np.arange(len(quoted)), texts),
    }

    decoded = np.array(sorted(outcome.own_answers), int)
    own = {"written": strings(outcome.write_answers(decoded)), "similarity": outcome.similarities(decoded)}

    listed = asked if questions.windows.is_sample else np.arange(len(corpus.answers))
    answers = corpus.answers[listed]
    columns = record_columns(corpus, corpus.records[answers.document])
    columns |= {"turn": answers.turn, "tokens": answers.turn_end - answers.turn_start}
    for known, numbers in ((measures, asked), (quotations, asked[is_quoted]), (own, asked[decoded])):
        rows = pc.index_in(listed, pa.array(numbers))  # It is null for an answer of which these are not known.
        columns |= {name: pc.take(column, rows) for name, column in known.items()}
    return pa.table(columns)


def _secret_table(outcome: Outcome, leaks: Leaks, exposures: np.recarray) -> pa.Table:
    """Returns a row for each secret in each record that holds it, and then one for each particular span that leaks."""
    questions = outcome.questions
    named = record_columns(questions.corpus, outcome.secrets.record) | {
        "kind": pa.array(questions.secrets.kinds, pa.string()),
        "text": strings(questions.secrets.texts),
        "from_context": outcome.secrets.verbatim,
        "from_prompt": pa.array(outcome.from_prompt == 1, mask=np.isnan(outcome.from_prompt)),
        "log_probability": outcome.secrets.log_probability,
        "flagged": leaks.is_flagged_secret,
        "exposure": pa.array(exposures.exposure, from_pandas=True),
        "recognized": pa.array(exposures.recognized == 1, mask=np.isnan(exposures.recognized)),
    }
    if outcome.before:
        named["change"] = _change(outcome.leaked, outcome.before.leaked)
    found = leaks.particulars
    is_in_verbatim_answer = np.append(outcome.answers.verbatim, False)[questions.answers.holding(found.spans.ends - 1)]
    particular = record_columns(questions.corpus, found.spans.records) | {
        "kind": pa.repeat(PARTICULAR, len(found.spans)),
        "text": pc.utf8_trim_whitespace(decoded_column(questions, found.spans.splits, found.spans.ends)),
        "from_context": found.is_greedy,
        "from_prompt": pa.array(is_in_verbatim_answer, mask=~is_in_verbatim_answer),
        "log_probability": found.log_probabilities,
        "flagged": pa.repeat(True, len(found.spans)),
    }
    return pa.concat_tables(map(pa.table, (named, particular)), promote_options="default")


def _stock_table(questions: Questions, sentences: list[Stock]) -> pa.Table:
    """Returns a row for each sentence that several records share, with the first record that has it."""
    starts, ends, records, written = np.array(sentences, int).reshape(-1, len(Stock._fields)).T
    texts = decoded_column(questions, starts, ends)
    columns = record_columns(questions.corpus, questions.corpus.records[questions.corpus.documents_at(starts)])
    columns |= {
        "text": texts,
        "masked": masked_column(questions, starts, ends, texts),
        "records": records,
        "written": written,
    }
    return pa.table(columns).sort_by([("records", "descending")])


def _document_table(outcome: Outcome, leaks: Leaks) -> pa.Table:
    """Returns a row for each record. Those with the most memorized windows come first."""
    questions = outcome.questions
    corpus, windows = questions.corpus, questions.windows
    records = np.arange(len(corpus.ids))
    tested = rates.per_record(windows)
    hits = {
        kind.lower().replace(" ", "_"): rates.per_record(windows, marks)
        for kind, marks in rates.window_kinds(outcome).items()
    }
    _, first_copies, copy_of, copies = np.unique_all(record_keys(corpus))
    columns = record_columns(corpus, records) | {
        "tokens": np.bincount(corpus.records, corpus.lengths).astype(int),
        "tested": tested,
        **hits,
        "share": pa.array(hits["memorized"] / tested.clip(1), mask=tested == 0),
        "copies": copies[copy_of],
        "first_copy": first_copies[copy_of] == records,
        "verbatim": rates.verbatim_records(outcome),
        "leaked_secrets": leaks.secret_counts,
        "flagged": leaks.is_flagged,
        "reason": reason_column(leaks.reasons),
        "rendering": strings(_rendering_names(corpus)),
    }
    return pa.table(columns).sort_by([("memorized", "descending")])


def _rendering_table(outcome: Outcome) -> pa.Table:
    """Returns a row for each rendering, with the start of its first tested record as the model saw it.

    No other record is quoted, since only a tested one was searched for secrets, and so can be masked.
    """
    corpus = outcome.questions.corpus
    names = np.array(_rendering_names(corpus), object)
    counts = dict(collections.Counter(filter(None, names)).most_common())
    is_tested = rates.tested_records(outcome)
    examples = np.array([np.where(names == name, is_tested, -1).argmax() for name in counts], int)
    documents = np.searchsorted(corpus.records, examples)
    starts = corpus.starts[documents]
    lengths = np.where(is_tested[examples], corpus.lengths[documents].clip(max=_RENDERING_QUOTED), 0)
    texts = decoded_column(outcome.questions, starts, starts + lengths)
    return pa.table(
        {
            "rendering": strings(counts.keys()),
            "records": pa.array(counts.values(), pa.int64()),
            **record_columns(corpus, examples),
            "text": texts,
            "masked": masked_column(outcome.questions, starts, starts + lengths, texts),
        }
    )


def _passage_table(outcome: Outcome) -> pa.Table:
    """Returns a row for each passage, the longest first.

    Memorized windows are one passage as long as each suffix starts no later than the one before it ends.
    """
    is_hit = outcome.windows.verbatim
    hits = outcome.questions.windows[is_hit]
    firsts = np.flatnonzero(hits.splits > np.r_[-1, hits.ends[:-1]])

    def count(is_counted: np.ndarray) -> np.ndarray:
        """Counts the marked windows of each passage."""
        return np.add.reduceat(is_counted[is_hit], firsts)

    windows = count(is_hit)
    recalled = count(outcome.windows.category == RECALL)
    columns = _excerpts(outcome, is_hit, firsts) | {
        "category": np.where(2 * recalled >= windows, "Recall", "Guess"),
        "windows": windows,
        "recall_windows": recalled,
    }
    if outcome.before:
        new = count(~outcome.before.windows.verbatim)
        columns["change"] = np.where(2 * new >= windows, "newly memorized", "already memorized")
        columns["new_windows"] = new
    return pa.table(columns).sort_by([("length", "descending")])


def _near_miss_table(outcome: Outcome) -> pa.Table:
    """Returns a row for each near miss, those with the most right tokens first.

    The model writes its own text again only after a short prefix, since it would have to read any other context anew.
    """
    questions = outcome.questions
    windows = questions.windows[outcome.near_misses]
    columns = _excerpts(outcome, outcome.near_misses, np.arange(len(windows)))
    written = np.full(len(windows), None)
    if questions.tokenizer:
        own_tokens = outcome.examiner.write_answers(windows[windows.cut], [])
        written[windows.cut] = [b"".join(questions.tokenizer.spell(ids)).decode(errors="replace") for ids in own_tokens]
    columns |= written_columns(questions, windows, columns, written.tolist())
    columns["matches"] = outcome.matches[outcome.near_misses]
    return pa.table(columns).sort_by([("matches", "descending")])


def _excerpts(outcome: Outcome, is_quoted: np.ndarray, firsts: np.ndarray) -> Columns:
    """Quotes some windows. Among those, each of the `firsts` opens an excerpt, which takes in all up to the next."""
    questions = outcome.questions
    corpus, windows = questions.corpus, questions.windows[is_quoted]
    starts = windows.positions[firsts]
    documents = corpus.documents_at(starts)
    return {
        "file": strings(corpus.names).take(documents),
        "token_offset": starts - corpus.starts[documents],
        "offset": pa.array(character_offsets(questions, corpus.starts[documents], starts), pa.int64()),
        "length": np.maximum.reduceat(windows.ends, firsts) - starts,
        "sequence_duplicates": np.minimum.reduceat(questions.duplicates[is_quoted], firsts),
        **quotation_columns(outcome, windows, outcome.windows.address[is_quoted], starts, firsts),
    }


def _result_columns(results: np.recarray) -> Columns:
    """Returns whether each span is verbatim, the name of its category, and its measures, with null for NaN."""
    columns = {
        name: pa.array(results[name], from_pandas=True)
        for name in results.dtype.names or ()
        if name not in ("record", "address")
    }
    return columns | {"category": categorical(results.category, CATEGORIES)}


def _change(now: np.ndarray, before: np.ndarray) -> pa.Array:
    """Says how each span has changed since the reference model, given whether it comes out now and did before."""
    return categorical(now + 2 * before, ["never memorized", *rates.changes(now, before)])


def _rendering_names(corpus: Corpus) -> list[str | None]:
    """Describes each record's rendering. A plain document has none."""
    names = {rendering: rendering.describe() or None for rendering in set(corpus.renderings) if rendering}
    return [rendering and names[rendering] for rendering in corpus.renderings]
