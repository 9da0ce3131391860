"""The tables that an audit stores. docs/run-folder.md describes their columns."""

import collections
import dataclasses
import zlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit import membership, rates
from memojax.audit.evidence import Reason
from memojax.audit.leaks import Leaks
from memojax.audit.masking import masked_by_place
from memojax.audit.outcome import RECALL, Outcome, Questions
from memojax.audit.particular import Stock
from memojax.audit.records import PARTICULAR
from memojax.audit.spans import Spans, record_keys
from memojax.data.corpus import Corpus
from memojax.data.table import CATEGORIES
from memojax.runs.journal import blocks
from memojax.shapes import Rows

_PROMPT_QUOTED = 512  # tokens at the end of a prompt
_RENDERING_QUOTED = 2048  # tokens at the start of a record
_OVERLAP = 8  # enough tokens to finish a character that began before a cut
_DECODE_AT_ONCE = 1 << 18

_Columns = dict[str, Any]  # arrays of one length, by name


def corpus_tables(outcome: Outcome, leaks: Leaks, exposures: np.recarray) -> dict[str, pa.Table]:
    """Returns the tables of a corpus's results, by the names of their files."""
    return {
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
        "file": _categorical(documents, windows.corpus.names),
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
    texts = _decoded(questions, quoted.splits, quoted.ends)
    prompt_starts = np.maximum(quoted.origins, quoted.splits - _PROMPT_QUOTED)
    prompts = _decoded(questions, prompt_starts, quoted.splits)
    masked_parts = (
        _masked(questions, prompt_starts, quoted.splits, prompts),
        _masked(questions, quoted.splits, quoted.ends, texts),
    )
    quotations = {
        "prompt": prompts,
        "text": texts,
        "masked": pc.binary_join_element_wise(*masked_parts, _strings([""])[0]),
        **_token_columns(outcome, quoted, outcome.answers.address[is_quoted], np.arange(len(quoted)), texts),
    }

    decoded = np.array(sorted(outcome.own_answers), int)
    own = {"written": _strings(outcome.write_answers(decoded)), "similarity": outcome.similarities(decoded)}

    listed = asked if questions.windows.is_sample else np.arange(len(corpus.answers))
    answers = corpus.answers[listed]
    columns = _record_columns(corpus, corpus.records[answers.document])
    columns |= {"turn": answers.turn, "tokens": answers.turn_end - answers.turn_start}
    for known, numbers in ((measures, asked), (quotations, asked[is_quoted]), (own, asked[decoded])):
        rows = pc.index_in(listed, pa.array(numbers))  # It is null for an answer of which these are not known.
        columns |= {name: pc.take(column, rows) for name, column in known.items()}
    return pa.table(columns)


def _secret_table(outcome: Outcome, leaks: Leaks, exposures: np.recarray) -> pa.Table:
    """Returns a row for each secret in each record that holds it, and then one for each particular span that leaks."""
    questions = outcome.questions
    named = _record_columns(questions.corpus, outcome.secrets.record) | {
        "kind": pa.array(questions.secrets.kinds, pa.string()),
        "text": _strings(questions.secrets.texts),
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
    particular = _record_columns(questions.corpus, found.spans.records) | {
        "kind": pa.repeat(PARTICULAR, len(found.spans)),
        "text": pc.utf8_trim_whitespace(_decoded(questions, found.spans.splits, found.spans.ends)),
        "from_context": found.is_greedy,
        "from_prompt": pa.array(is_in_verbatim_answer, mask=~is_in_verbatim_answer),
        "log_probability": found.log_probabilities,
        "flagged": pa.repeat(True, len(found.spans)),
    }
    return pa.concat_tables(map(pa.table, (named, particular)), promote_options="default")


def _stock_table(questions: Questions, sentences: list[Stock]) -> pa.Table:
    """Returns a row for each sentence that several records share, with the first record that has it."""
    starts, ends, records, written = np.array(sentences, int).reshape(-1, len(Stock._fields)).T
    texts = _decoded(questions, starts, ends)
    columns = _record_columns(questions.corpus, questions.corpus.records[questions.corpus.documents_at(starts)])
    columns |= {
        "text": texts,
        "masked": _masked(questions, starts, ends, texts),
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
    columns = _record_columns(corpus, records) | {
        "tokens": np.bincount(corpus.records, corpus.lengths).astype(int),
        "tested": tested,
        **hits,
        "share": pa.array(hits["memorized"] / tested.clip(1), mask=tested == 0),
        "copies": copies[copy_of],
        "first_copy": first_copies[copy_of] == records,
        "verbatim": rates.verbatim_records(outcome),
        "leaked_secrets": leaks.secret_counts,
        "flagged": leaks.is_flagged,
        "reason": _reasons(leaks.reasons),
        "rendering": _strings(_rendering_names(corpus)),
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
    texts = _decoded(outcome.questions, starts, starts + lengths)
    return pa.table(
        {
            "rendering": _strings(counts.keys()),
            "records": pa.array(counts.values(), pa.int64()),
            **_record_columns(corpus, examples),
            "text": texts,
            "masked": _masked(outcome.questions, starts, starts + lengths, texts),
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
    """Returns a row for each near miss, those with the most right tokens first."""
    matches = outcome.matches[outcome.near_misses]
    columns = _excerpts(outcome, outcome.near_misses, np.arange(len(matches))) | {"matches": matches}
    return pa.table(columns).sort_by([("matches", "descending")])


def _excerpts(outcome: Outcome, is_quoted: np.ndarray, firsts: np.ndarray) -> _Columns:
    """Quotes some windows. Among those, each of the `firsts` opens an excerpt, which takes in all up to the next."""
    questions = outcome.questions
    corpus, windows = questions.corpus, questions.windows[is_quoted]
    starts = windows.positions[firsts]
    ends = np.maximum.reduceat(windows.ends, firsts)
    documents = corpus.documents_at(starts)
    texts = _decoded(questions, starts, ends)
    return {
        "file": _strings(corpus.names).take(documents),
        "token_offset": starts - corpus.starts[documents],
        "offset": pa.array(_character_offsets(questions, corpus.starts[documents], starts), pa.int64()),
        "length": ends - starts,
        "text": texts,
        "masked": _masked(questions, starts, ends, texts),
        "given": pc.utf8_length(_decoded(questions, starts, windows.splits[firsts])),
        "sequence_duplicates": np.minimum.reduceat(questions.duplicates[is_quoted], firsts),
        **_token_columns(outcome, windows, outcome.windows.address[is_quoted], firsts, texts),
    }


def _token_columns(
    outcome: Outcome, spans: Spans, addresses: np.ndarray, firsts: np.ndarray, texts: pa.Array
) -> _Columns:
    """Returns three lists for each text: where its tested tokens end, their probabilities, and which are greedy.

    Each text ends with the tokens of some spans that touch, and `firsts` has the first span of each text. Where spans
    overlap, a token gets its probability from the first. `addresses` says where the examiner has each span's scores.
    Without a tokenizer there is no text, and there are no columns.
    """
    tokenizer = outcome.questions.tokenizer
    if not tokenizer:
        return {}
    new_tokens = np.diff(spans.ends, prepend=0)  # how many each span adds to its text
    new_tokens[firsts] = spans.lengths[firsts]
    trimmed = dataclasses.replace(spans, splits=spans.ends - new_tokens)
    addresses = addresses + trimmed.splits - spans.splits
    parts = [(np.empty(0, int), np.empty(0, np.float32), np.empty(0, bool))]
    for rows in blocks(np.flatnonzero(new_tokens)):
        tokens = np.concatenate(trimmed[rows].pairs()[1])
        scores = outcome.examiner.token_scores(addresses[rows], new_tokens[rows])
        parts.append((tokenizer.characters(tokens), np.exp(-scores.losses), scores.margins > 0))
    characters, probabilities, is_greedy = map(np.concatenate, zip(*parts, strict=True))

    offsets = np.r_[0, np.add.reduceat(new_tokens, firsts).cumsum()]  # where each text's tokens start among all
    # Counting from a text's end keeps us in step with a tokenizer that drops the space before it.
    characters_so_far = characters.cumsum()
    shifts = np.array(pc.utf8_length(texts)) - characters_so_far[offsets[1:] - 1]
    character_ends = characters_so_far + shifts.repeat(np.diff(offsets))
    columns = {
        "token_ends": pa.array(character_ends.clip(0), pa.int32()),
        "token_probabilities": pa.array(probabilities),
        "token_greedy": pa.array(is_greedy),
    }
    return {name: pa.LargeListArray.from_arrays(offsets, values) for name, values in columns.items()}


def membership_table(trained: Outcome, heldout: Outcome) -> pa.Table:
    """Returns a row of membership scores for each scored record, with a column `key` that its copies share.

    A held-out record that the corpus has too is a member, and so is left out.
    """
    parts, ids, texts = [], [], list[np.ndarray]()
    for outcome in (trained, heldout):
        corpus = outcome.questions.corpus
        spans, groups = _scored_spans(outcome)
        records = np.unique(spans.records)
        scored = [np.concatenate(spans[rows].pairs()[1]) for rows in groups]
        columns = {
            "file": _strings(corpus.record_names).take(records),
            "member": np.full(len(records), outcome is trained),
            "key": record_keys(corpus)[records],
            **_score_columns(outcome, scored),
        }
        parts.append(pa.table(columns))
        ids += [corpus.ids[record] for record in records]
        texts += scored
    table = pa.concat_tables(parts).add_column(1, "id", _ids(ids))
    is_member = np.array(table["member"])
    keys = np.array(table["key"])
    rows = np.flatnonzero(is_member | ~np.isin(keys, record_keys(trained.questions.corpus)))
    seed = trained.questions.options.seed
    control = membership.text_only([texts[row] for row in rows], is_member[rows], keys[rows], seed)
    return table.take(rows).append_column(membership.TEXT_ONLY, [control])


def _scored_spans(outcome: Outcome) -> tuple[Spans, list[Rows]]:
    """Returns the spans on which membership is scored, and for each record in turn the indices of its spans.

    Those spans are the answers, and the start of each plain document.
    """
    spans = outcome.questions.answers.joined(outcome.questions.openings)
    order = spans.splits.argsort()
    rows_by_record = np.split(order, np.flatnonzero(np.diff(spans.records[order])) + 1) if spans else []
    return spans, rows_by_record


def _model_scores(outcome: Outcome) -> np.ndarray:
    """Returns the scores of `membership.from_the_model`, as an array with a row for each of the three."""
    spans, groups = _scored_spans(outcome)
    lengths = spans.lengths
    scores = (outcome.examiner.token_scores(outcome.membership_addresses[rows], lengths[rows]) for rows in groups)
    return np.reshape([membership.from_the_model(one.losses, one.logprob_zscores) for one in scores], (-1, 3)).T.astype(
        float
    )


def _score_columns(outcome: Outcome, scored_tokens: list[np.ndarray]) -> _Columns:
    """Returns the membership scores that need the model. `scored_tokens` has the tokens of each scored record."""
    columns = dict(zip(membership.FROM_THE_MODEL, _model_scores(outcome), strict=True))
    tokenizer = outcome.questions.tokenizer
    if tokenizer:
        texts = (tokenizer.decode([tokens])[0] for tokens in scored_tokens)
        columns["zlib"] = columns["loss"] / [len(zlib.compress(text.encode())) for text in texts]
    if outcome.before:
        columns["reference"] = columns["loss"] - _model_scores(outcome.before)[0]
    return {name: pa.array(values, from_pandas=True) for name, values in columns.items()}


def _result_columns(results: np.recarray) -> _Columns:
    """Returns whether each span is verbatim, the name of its category, and its measures, with null for NaN."""
    columns = {
        name: pa.array(results[name], from_pandas=True)
        for name in results.dtype.names or ()
        if name not in ("record", "address")
    }
    return columns | {"category": _categorical(results.category, CATEGORIES)}


def _change(now: np.ndarray, before: np.ndarray) -> pa.Array:
    """Says how each span has changed since the reference model, given whether it comes out now and did before."""
    return _categorical(now + 2 * before, ["never memorized", *rates.changes(now, before)])


def _record_columns(corpus: Corpus, records: np.ndarray) -> _Columns:
    """Returns the columns by which a user finds these records in the corpus."""
    return {"file": _strings(corpus.record_names).take(records), "id": _ids(corpus.ids).take(records)}


def _ids(ids: list) -> pa.Array:
    """Makes a column of the records' own ids: of whole numbers if they all are such, and otherwise of text."""
    given = [id_ for id_ in ids if id_ is not None]
    if given and all(type(id_) is int and abs(id_) < 2**63 for id_ in given):
        return pa.array(ids)
    return _strings(None if id_ is None else str(id_).encode(errors="replace") for id_ in ids)


def _rendering_names(corpus: Corpus) -> list[str | None]:
    """Describes each record's rendering. A plain document has none."""
    names = {rendering: rendering.describe() or None for rendering in set(corpus.renderings) if rendering}
    return [rendering and names[rendering] for rendering in corpus.renderings]


def _decoded(questions: Questions, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Returns the corpus's text from each start to its end, or nulls if the model has no tokenizer."""
    if not questions.tokenizer:
        return _strings([None] * len(starts))
    texts = []
    for bounds in blocks(np.c_[starts, ends]):
        texts += questions.tokenizer.decode([questions.corpus.read(start, end - start) for start, end in bounds])
    return _strings(texts)


def _masked(questions: Questions, starts: np.ndarray, ends: np.ndarray, texts: pa.Array) -> pa.Array:
    """Returns the texts that `_decoded` gave for these starts and ends, with all that may be private hidden."""
    return _strings(masked_by_place(questions, starts, ends, texts.to_pylist())) if questions.tokenizer else texts


def _reasons(numbers: np.ndarray) -> pa.Array:
    """Makes a column of each `Reason` in words, with null where there is none."""
    return _strings([*map(str, Reason), None]).take(numbers).dictionary_encode()


def _character_offsets(questions: Questions, document_starts: np.ndarray, positions: np.ndarray) -> list:
    """Counts the characters between each position and the start of its document, or gives None without a tokenizer.

    The positions are in order, so each count goes on from the one before, and no text is decoded twice.
    """
    if not questions.tokenizer:
        return [None] * len(positions)
    offsets = []
    reached = characters = 0
    for start, position in zip(document_starts, positions, strict=True):
        if reached <= start:
            reached, characters = start, 0
        while reached < position:
            back = max(start, reached - _OVERLAP)
            end = min(position, reached + _DECODE_AT_ONCE)
            tokens = questions.corpus.read(back, end - back)
            text, overlap = questions.tokenizer.decode([tokens, tokens[: reached - back]])
            characters += len(text) - len(overlap)
            reached = end
        offsets.append(characters)
    return offsets


def _categorical(indices: np.ndarray, names: Any) -> pa.Array:
    """Makes a column of `names[indices]` that holds each name only once."""
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), _strings(names))


def _strings(values: Any) -> pa.Array:
    """Makes a column of text, which may be over 2 GB in all."""
    return pa.array(values, pa.large_string())
