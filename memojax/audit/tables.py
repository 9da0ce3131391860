"""An audit's tables."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit import membership, rates
from memojax.audit.outcome import CHANGES, GUESS, RECALL, Measures, Outcome, changes
from memojax.audit.shading import token_columns
from memojax.audit.spans import Spans, Windows
from memojax.data.corpus import Corpus
from memojax.data.table import CATEGORIES
from memojax.model.tokenizer import Tokenizer
from memojax.runs.journal import blocks
from memojax.shapes import Mask

_PROMPT_QUOTED = 512  # tokens at the end of a prompt
_RENDERING_QUOTED = 2048
# Enough tokens to finish a character that began before a cut.
_OVERLAP = 8
_DECODE_AT_ONCE = 1 << 18


def _named(indices: np.ndarray, names: tuple[str, ...] | list[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(names, pa.large_string()))


def _characters(corpus: Corpus, tokenizer: Tokenizer, positions: np.ndarray) -> list[int]:
    """Counts the characters of its document that come before each of the positions, which are in order."""
    offsets, reached, count = [], 0, 0
    for position, start in zip(positions.tolist(), corpus.starts[corpus.documents_at(positions)].tolist(), strict=True):
        if reached <= start:
            reached, count = start, 0
        while reached < position:
            back, end = max(start, reached - _OVERLAP), min(position, reached + _DECODE_AT_ONCE)
            tokens = corpus.read(back, end - back)
            more, known = tokenizer.decode([tokens, tokens[: reached - back]])
            reached, count = end, count + len(more) - len(known)
        offsets.append(count)
    return offsets


def _ids(ids: Sequence[Any]) -> pa.Array:
    """Records' own ids stay whole numbers if they all are, and are text otherwise."""
    if all(id_ is None or (type(id_) is int and abs(id_) < 2**63) for id_ in ids) and any(
        id_ is not None for id_ in ids
    ):
        return pa.array(ids, pa.int64())
    return pa.array(
        [None if id_ is None else str(id_).encode(errors="replace").decode() for id_ in ids], pa.large_string()
    )


def _records(corpus: Corpus) -> dict[str, pa.Array]:
    return {"file": pa.array(corpus.record_names, pa.large_string()), "id": _ids(corpus.ids)}


def _renderings(corpus: Corpus) -> list[str | None]:
    """Describes each record's rendering. A plain document has none."""
    described = {one: one.describe() or None for one in set(corpus.renderings) if one}
    return [one and described[one] for one in corpus.renderings]


def _owners(corpus: Corpus, records: np.ndarray) -> dict[str, pa.Array]:
    return {name: column.take(records) for name, column in _records(corpus).items()}


def _places(corpus: Corpus, positions: np.ndarray) -> dict[str, pa.Array]:
    documents = corpus.documents_at(positions)
    return {"file": _named(documents, corpus.names), "token_offset": pa.array(positions - corpus.starts[documents])}


def _texts(corpus: Corpus, tokenizer: Tokenizer | None, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Without a tokenizer, the text is null."""
    parts = [pa.nulls(0 if tokenizer else len(starts), pa.large_string())]
    for rows in blocks(np.arange(len(starts))) if tokenizer else ():
        assert tokenizer
        parts.append(
            pa.array(tokenizer.decode([corpus.read(starts[i], ends[i] - starts[i]) for i in rows]), pa.large_string())
        )
    return pa.concat_arrays(parts)


def _excerpts(firsts: Windows, ends: np.ndarray, tokenizer: Tokenizer | None) -> dict[str, pa.Array]:
    """Each runs from the start of a window to an end. Its first `given` characters were given to the model."""
    corpus, positions, places = firsts.corpus, firsts.positions, _places(firsts.corpus, firsts.positions)
    return places | {
        "file": places["file"].dictionary_decode(),
        "offset": pa.array(_characters(corpus, tokenizer, positions) if tokenizer else [None] * len(ends), pa.int64()),
        "length": pa.array(ends - positions, pa.int64()),
        "text": _texts(corpus, tokenizer, positions, ends),
        "given": pc.utf8_length(_texts(corpus, tokenizer, positions, firsts.splits)),
    }


def _measures(measures: Measures) -> dict[str, pa.Array]:
    return {name: pa.array(values, from_pandas=True) for name, values in list(measures._asdict().items())[1:]}


def _change(now: Mask, before: Mask | None) -> dict[str, pa.Array]:
    return {} if before is None else {"change": _named(changes(now, before), CHANGES)}


def window_table(outcome: Outcome, duplicates: np.ndarray) -> pa.Table:
    windows, before = outcome.questions.windows, outcome.before
    columns = {
        "sequence_id": np.where(windows.answers < 0, windows.positions, windows.splits),
        **_places(windows.corpus, windows.positions),
        "memorized": outcome.windows.verbatim,
        "category": _named(outcome.window_categories, CATEGORIES),
        "matches": pa.array(outcome.matches, mask=outcome.matches < 0),
        "sequence_duplicates": duplicates,
        **_change(outcome.windows.verbatim, before.windows.verbatim if before else None),
        "prefix_length": windows.splits - windows.positions,
        "suffix_length": windows.lengths,
        "context_length": windows.splits - windows.origins,
        **_measures(outcome.windows),
    }
    return pa.table(columns)


def answer_table(outcome: Outcome) -> pa.Table:
    """An answer that does not fit the model has no measures. Text is quoted only if some of the answer comes out."""
    questions, before = outcome.questions, outcome.before
    corpus, answers, windows = questions.corpus, questions.answers, questions.windows
    numbers = np.union1d(
        questions.answer_numbers, np.flatnonzero(~questions.layout.fits() & (not questions.windows.is_sample))
    )
    listed = corpus.answers[numbers]
    measured = pa.table(
        {
            "verbatim": outcome.answers.verbatim,
            "category": _named(outcome.answer_categories, CATEGORIES),
            **_measures(outcome.answers._replace(log_probability=outcome.turn_log_probabilities)),
            **_change(outcome.answers.verbatim, before.answers.verbatim if before else None),
        }
    )
    hits = np.union1d(windows.answers[outcome.windows.verbatim], questions.secrets.answers[outcome.leaked])
    quoted = answers[shown := np.isin(questions.answer_numbers, hits)]
    prompts = _texts(
        corpus, questions.tokenizer, np.maximum(quoted.origins, quoted.splits - _PROMPT_QUOTED), quoted.splits
    )
    written = _texts(corpus, questions.tokenizer, quoted.splits, quoted.ends)
    shading = token_columns(outcome, quoted, np.ones(len(quoted), bool), written)
    texts = pa.table({"prompt": prompts, "text": written, **shading})
    columns = _owners(corpus, corpus.records[listed.document])
    columns |= {"turn": np.array(listed.turn), "tokens": listed.turn_end - listed.turn_start}
    for table, own in ((measured, questions.answer_numbers), (texts, questions.answer_numbers[shown])):
        spread = table.take(pc.index_in(pa.array(numbers), pa.array(own)))
        columns |= dict(zip(spread.column_names, spread.columns, strict=True))
    return pa.table(columns)


def secret_table(outcome: Outcome) -> pa.Table:
    secrets, before = outcome.questions.secrets, outcome.before
    columns = {
        **_owners(outcome.questions.corpus, secrets.spans.records),
        "kind": pa.array(secrets.kinds, pa.string()),
        "text": pa.array(secrets.texts, pa.large_string()),
        "from_context": outcome.secrets.verbatim,
        "from_prompt": pa.array(outcome.from_prompt, from_pandas=True).cast(pa.bool_()),
        "log_probability": outcome.secrets.log_probability,
        **_change(outcome.leaked, before.leaked if before else None),
    }
    return pa.table(columns)


def document_table(outcome: Outcome) -> pa.Table:
    """There is a row for each record, and those with the most memorized windows come first."""
    questions, categories = outcome.questions, outcome.window_categories
    corpus, kinds = questions.corpus, {"tested": categories >= 0, "memorized": outcome.windows.verbatim}
    kinds |= {"guess": categories == GUESS, "recall": categories == RECALL, "near_misses": outcome.near_misses}
    counts = {name: rates.per_record(questions.windows, marks) for name, marks in kinds.items()}
    _, first, copy_of, copies = np.unique(rates.record_keys(corpus), True, True, True)
    columns = {
        "file": (records := _records(corpus))["file"],
        "tokens": np.bincount(corpus.records, corpus.lengths).astype(np.int64),
        **counts,
        "share": pa.array(counts["memorized"] / counts["tested"].clip(1), mask=counts["tested"] == 0),
        "id": records["id"],
        "copies": copies[copy_of],
        "first_copy": first[copy_of] == np.arange(len(copy_of)),
        "verbatim": rates.verbatim_records(outcome),
        "leaked_secrets": rates.per_record(questions.secrets.spans, outcome.leaked),
        "flagged": rates.flagged_records(outcome),
        "rendering": pa.array(_renderings(corpus), pa.string()),
    }
    return pa.table(columns).sort_by([("memorized", "descending")])


def rendering_table(outcome: Outcome) -> pa.Table:
    """Has a row for each rendering, with the start of its first tested record as the model saw it.

    Only a tested record was searched for secrets, and so no other could be masked.
    """
    corpus, renderings = outcome.questions.corpus, _renderings(outcome.questions.corpus)
    counts = collections.Counter(filter(None, renderings)).most_common()
    is_tested, names = rates.tested_records(outcome), np.array(renderings, object)
    records = np.array([((names == name) * (1 + is_tested)).argmax() for name, _ in counts], int)
    documents = np.searchsorted(corpus.records, records)
    starts, lengths = (
        corpus.starts[documents],
        np.minimum(corpus.lengths[documents], _RENDERING_QUOTED * is_tested[records]),
    )
    return pa.table(
        {
            "rendering": pa.array([name for name, _ in counts], pa.string()),
            "records": pa.array([count for _, count in counts], pa.int64()),
            **_owners(corpus, records),
            "text": _texts(corpus, outcome.questions.tokenizer, starts, starts + lengths),
        }
    )


def passage_table(outcome: Outcome, duplicates: np.ndarray) -> pa.Table:
    """Memorized windows are one passage as long as each suffix starts no later than the one before it ends."""
    rows = np.flatnonzero(outcome.windows.verbatim)
    hits = outcome.questions.windows[rows]
    opens = hits.splits > np.r_[-1, hits.ends][:-1]

    def count(windows: np.ndarray) -> np.ndarray:
        return np.bincount((opens.cumsum() - 1)[windows[rows]], minlength=opens.sum())

    windows, recalled = count(outcome.windows.verbatim), count(outcome.window_categories == RECALL)
    columns = _excerpts(hits[opens], hits.ends[windows.cumsum() - 1], outcome.questions.tokenizer) | {
        "category": pa.array(np.where(2 * recalled >= windows, "Recall", "Guess"), pa.string()),
        "windows": windows,
        "recall_windows": recalled,
        "sequence_duplicates": np.minimum.reduceat(duplicates[rows], np.flatnonzero(opens)),
    }
    if outcome.before:
        new = count(~outcome.before.windows.verbatim)
        columns["change"] = pa.array(np.where(2 * new >= windows, CHANGES[1], CHANGES[3]), pa.string())
        columns["new_windows"] = new
    columns |= token_columns(outcome, hits, opens, columns["text"])
    return pa.table(columns).sort_by([("length", "descending")])


def near_miss_table(outcome: Outcome, duplicates: np.ndarray) -> pa.Table:
    near = outcome.questions.windows[rows := np.flatnonzero(outcome.near_misses)]
    columns = _excerpts(near, near.ends, outcome.questions.tokenizer)
    columns |= {"matches": outcome.matches[rows], "sequence_duplicates": duplicates[rows]}
    columns |= token_columns(outcome, near, np.ones(len(near), bool), columns["text"])
    return pa.table(columns).sort_by([("matches", "descending")])


def membership_table(trained: Outcome, heldout: Outcome) -> tuple[pa.Table, np.ndarray]:
    """Also returns each row's hash. A held-out record that the corpus has too is a member, and so is left out."""
    tables, texts, ids, hashes = [], list[np.ndarray](), list[Any](), []
    for outcome in (trained, heldout):
        questions, loss = outcome.questions, outcome.scores.loss
        records, firsts = np.unique(questions.scored.records, return_index=True)
        own = [_tokens(questions.scored[rows]) for rows in np.split(np.arange(len(questions.scored)), firsts)[1:]]
        columns = {
            "file": _records(questions.corpus)["file"].take(records),
            "member": np.full(len(own), outcome is trained),
        }
        if tokenizer := questions.tokenizer:
            columns["zlib"] = loss / [membership.zlib_length(tokenizer.decode([tokens])[0]) for tokens in own]
        columns |= {"reference": loss - outcome.before.scores.loss} if outcome.before else {}
        columns |= {name: outcome.scores[name] for name in membership.FROM_THE_MODEL}
        tables.append(pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()}))
        texts, ids = texts + own, ids + [questions.corpus.ids[record] for record in records]
        hashes.append(rates.record_keys(questions.corpus)[records])
    table, keys = pa.concat_tables(tables).add_column(1, "id", _ids(ids)), np.concatenate(hashes)
    members = np.array(table["member"], bool)
    rows = np.flatnonzero(members | ~np.isin(keys, rates.record_keys(trained.questions.corpus)))
    control = membership.text_only(
        [texts[row] for row in rows], members[rows], keys[rows], trained.questions.options.seed
    )
    table = table.take(rows).append_column(membership.TEXT_ONLY, [control])
    return table.select(["file", "id", "member", *(n for n in membership.SCORES if n in table.column_names)]), keys[
        rows
    ]


def _tokens(spans: Spans) -> np.ndarray:
    return np.concatenate([spans.corpus.read(*span) for span in zip(spans.splits, spans.lengths, strict=True)])
