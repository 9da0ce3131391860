"""Columns of text for an audit's tables: quotations from the corpus, and the names of records."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.evidence import Reason
from memojax.audit.masking import masked_by_place, masked_like
from memojax.audit.outcome import Outcome, Questions
from memojax.audit.spans import Spans
from memojax.data.corpus import Corpus
from memojax.runs.journal import blocks

_OVERLAP = 8  # enough tokens to finish a character that began before a cut
_DECODE_AT_ONCE = 1 << 18

Columns = dict[str, Any]  # arrays of one length, by name


def decoded_column(questions: Questions, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Returns the corpus's text from each start to its end, or nulls if the model has no tokenizer."""
    if not questions.tokenizer:
        return strings([None] * len(starts))
    texts = []
    for bounds in blocks(np.c_[starts, ends]):
        texts += questions.tokenizer.decode([questions.corpus.read(start, end - start) for start, end in bounds])
    return strings(texts)


def masked_column(questions: Questions, starts: np.ndarray, ends: np.ndarray, texts: pa.Array) -> pa.Array:
    """Returns the texts that `decoded_column` gave for these starts and ends, with all that may be private hidden."""
    return strings(masked_by_place(questions, starts, ends, texts.to_pylist())) if questions.tokenizer else texts


def quotation_columns(
    outcome: Outcome, spans: Spans, addresses: np.ndarray, starts: np.ndarray, firsts: np.ndarray
) -> Columns:
    """Quotes a text from each start on. It ends with the spans from one of the `firsts` up to the next."""
    questions = outcome.questions
    ends = np.maximum.reduceat(spans.ends, firsts)
    texts = decoded_column(questions, starts, ends)
    return {
        "text": texts,
        "masked": masked_column(questions, starts, ends, texts),
        "given": pc.utf8_length(decoded_column(questions, starts, spans.splits[firsts])),
        **token_columns(outcome, spans, addresses, firsts, texts),
    }


def written_columns(questions: Questions, spans: Spans, quotations: Columns, written: list[str | None]) -> Columns:
    """Returns what the model wrote in place of each quoted span, as it is and masked."""
    masked = masked_like(questions, spans.splits, quotations["masked"].to_pylist(), written)
    return {"written": strings(written), "written_masked": strings(masked)}


def token_columns(
    outcome: Outcome, spans: Spans, addresses: np.ndarray, firsts: np.ndarray, texts: pa.Array
) -> Columns:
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


def character_offsets(questions: Questions, document_starts: np.ndarray, positions: np.ndarray) -> list:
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


def record_columns(corpus: Corpus, records: np.ndarray) -> Columns:
    """Returns the columns by which a user finds these records in the corpus."""
    return {"file": strings(corpus.record_names).take(records), "id": id_column(corpus.ids).take(records)}


def id_column(ids: list) -> pa.Array:
    """Makes a column of the records' own ids: of whole numbers if they all are such, and otherwise of text."""
    given = [id_ for id_ in ids if id_ is not None]
    if given and all(type(id_) is int and abs(id_) < 2**63 for id_ in given):
        return pa.array(ids)
    return strings(None if id_ is None else str(id_).encode(errors="replace") for id_ in ids)


def reason_column(numbers: np.ndarray) -> pa.Array:
    """Makes a column of each `Reason` in words, with null where there is none."""
    return strings([*map(str, Reason), None]).take(numbers).dictionary_encode()


def categorical(indices: np.ndarray, names: Any) -> pa.Array:
    """Makes a column of `names[indices]` that holds each name only once."""
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), strings(names))


def strings(values: Any) -> pa.Array:
    """Makes a column of text, which may be over 2 GB in all."""
    return pa.array(values, pa.large_string())
