"""An audit's tables: its windows, its documents, its passages and its near misses."""

import numpy as np
import pyarrow as pa

from memojax.audit.outcome import CHANGES, Outcome
from memojax.data.corpus import Corpus
from memojax.data.table import CATEGORIES
from memojax.model.tokenizer import Tokenizer

# Enough tokens to finish a character that began before a cut.
_OVERLAP = 8
_DECODE_AT_ONCE = 1 << 18


def _named(indices: np.ndarray, names: tuple[str, ...] | list[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(names, pa.large_string()))


def _characters(corpus: Corpus, tokenizer: Tokenizer, positions: np.ndarray) -> list[int]:
    """How many characters of its document come before each of the positions, which are in order."""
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


def _places(corpus: Corpus, positions: np.ndarray) -> dict[str, pa.Array]:
    documents = corpus.documents_at(positions)
    return {"file": _named(documents, corpus.names), "token_offset": pa.array(positions - corpus.starts[documents])}


def _excerpts(
    corpus: Corpus, tokenizer: Tokenizer | None, positions: np.ndarray, lengths: np.ndarray
) -> dict[str, pa.Array]:
    """Without a tokenizer, the text and its offset in characters are null."""
    places, spans, unknown = _places(corpus, positions), zip(positions, lengths, strict=True), [None] * len(positions)
    texts = [tokenizer.decode([corpus.read(*span)])[0] for span in spans] if tokenizer else unknown
    return places | {
        "file": places["file"].dictionary_decode(),
        "offset": pa.array(_characters(corpus, tokenizer, positions) if tokenizer else unknown, pa.int64()),
        "length": pa.array(lengths, pa.int64()),
        "text": pa.array(texts, pa.large_string()),
    }


def window_table(outcome: Outcome) -> pa.Table:
    windows = outcome.windows
    columns = {
        "sequence_id": windows.positions,
        **_places(windows.corpus, windows.positions),
        "memorized": outcome.memorized,
        "category": _named(outcome.categories, CATEGORIES),
        "matches": pa.array(outcome.matches, mask=outcome.matches < 0),
        "sequence_duplicates": outcome.duplicates,
        **({} if outcome.before is None else {"change": _named(outcome.changes, CHANGES)}),
        "prefix_length": windows.prefixes,
        "suffix_length": windows.suffixes,
    }
    return pa.table(columns)


def document_table(outcome: Outcome) -> pa.Table:
    """Documents with the most memorized windows come first. One of which nothing was tested has no share."""
    corpus = outcome.windows.corpus
    documents = corpus.documents_at(outcome.windows.positions)
    kinds = {"tested": documents >= 0, "memorized": outcome.memorized, "guess": outcome.categories == 1}
    kinds |= {"recall": outcome.categories == 2, "near_misses": outcome.near_misses}
    counts = {name: np.bincount(documents[rows], minlength=len(corpus.names)) for name, rows in kinds.items()}
    share = pa.array(counts["memorized"] / counts["tested"].clip(1), mask=counts["tested"] == 0)
    table = pa.table(
        {"file": pa.array(corpus.names, pa.large_string()), "tokens": corpus.lengths, **counts, "share": share}
    )
    return table.sort_by([("memorized", "descending")])


def passage_table(outcome: Outcome, tokenizer: Tokenizer | None) -> pa.Table:
    """Memorized windows are one passage as long as each suffix starts no later than the one before it ends."""
    rows = np.flatnonzero(outcome.memorized)
    hits = outcome.windows[rows]
    opens = hits.splits > np.r_[-1, hits.ends][:-1]
    passage, starts = opens.cumsum() - 1, hits.positions[opens]

    def count(windows: np.ndarray) -> np.ndarray:
        return np.bincount(passage[windows[rows]], minlength=len(starts))

    windows, recalled = count(outcome.memorized), count(outcome.categories == 2)
    columns = _excerpts(hits.corpus, tokenizer, starts, hits.ends[windows.cumsum() - 1] - starts) | {
        "category": pa.array(np.where(2 * recalled >= windows, "Recall", "Guess"), pa.string()),
        "windows": windows,
        "recall_windows": recalled,
        "sequence_duplicates": np.minimum.reduceat(outcome.duplicates[rows], np.flatnonzero(opens)),
    }
    if outcome.before is not None:
        new = count(~outcome.before)
        columns |= {
            "change": pa.array(np.where(2 * new >= windows, CHANGES[1], CHANGES[3]), pa.string()),
            "new_windows": new,
        }
    return pa.table(columns).sort_by([("length", "descending")])


def near_miss_table(outcome: Outcome, tokenizer: Tokenizer | None) -> pa.Table:
    rows = np.flatnonzero(outcome.near_misses)
    near = outcome.windows[rows]
    columns = _excerpts(near.corpus, tokenizer, near.positions, near.ends - near.positions)
    columns |= {"matches": outcome.matches[rows], "sequence_duplicates": outcome.duplicates[rows]}
    return pa.table(columns).sort_by([("matches", "descending")])
