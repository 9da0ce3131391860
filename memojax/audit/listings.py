"""An audit's tables: its windows, its documents, its passages and its near misses."""

import numpy as np
import pyarrow as pa

from memojax.audit.windows import CHANGES, Tested
from memojax.lm.tokenizer import Tokenizer
from memojax.samples.corpus import Corpus
from memojax.samples.table import CATEGORIES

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


def _excerpts(corpus: Corpus, tokenizer: Tokenizer, positions: np.ndarray, lengths: np.ndarray) -> dict[str, pa.Array]:
    places = _places(corpus, positions)
    texts = [tokenizer.decode([corpus.read(*span)])[0] for span in zip(positions, lengths, strict=True)]
    return places | {
        "file": places["file"].dictionary_decode(),
        "offset": pa.array(_characters(corpus, tokenizer, positions), pa.int64()),
        "length": pa.array(lengths, pa.int64()),
        "text": pa.array(texts, pa.large_string()),
    }


def window_table(tested: Tested) -> pa.Table:
    columns = {
        "sequence_id": tested.positions,
        **_places(tested.corpus, tested.positions),
        "memorized": tested.memorized,
        "category": _named(tested.categories, CATEGORIES),
        "matches": pa.array(tested.matches, mask=tested.matches < 0),
        "sequence_duplicates": tested.duplicates,
    }
    return pa.table(columns if tested.before is None else columns | {"change": _named(tested.changes, CHANGES)})


def document_table(tested: Tested) -> pa.Table:
    """Those with the most memorized windows first. A document of which nothing was tested has no share."""
    corpus, documents = tested.corpus, tested.corpus.documents_at(tested.positions)
    kinds = {"tested": slice(None), "memorized": tested.memorized, "guess": tested.categories == 1}
    kinds |= {"recall": tested.categories == 2, "near_misses": tested.near_misses}
    counts = {name: np.bincount(documents[rows], minlength=len(corpus.names)) for name, rows in kinds.items()}  # type: ignore[call-overload]
    share = pa.array(counts["memorized"] / counts["tested"].clip(1), mask=counts["tested"] == 0)
    table = pa.table(
        {"file": pa.array(corpus.names, pa.large_string()), "tokens": corpus.lengths, **counts, "share": share}
    )
    return table.sort_by([("memorized", "descending")])


def passage_table(tested: Tested, tokenizer: Tokenizer) -> pa.Table:
    """Memorized windows are one passage while each suffix starts no later than the one before it ends."""
    hits = np.flatnonzero(tested.memorized)
    positions = tested.positions[hits]
    opens = np.diff(positions, prepend=-2 * tested.shape.length) > tested.shape.suffix
    passage, starts = opens.cumsum() - 1, positions[opens]

    def count(windows: np.ndarray) -> np.ndarray:
        return np.bincount(passage[windows[hits]], minlength=len(starts))

    windows, recalled = count(tested.memorized), count(tested.categories == 2)
    lengths = positions[windows.cumsum() - 1] + tested.shape.length - starts
    columns = _excerpts(tested.corpus, tokenizer, starts, lengths) | {
        "category": pa.array(np.where(2 * recalled >= windows, "Recall", "Guess"), pa.string()),
        "windows": windows,
        "recall_windows": recalled,
        "sequence_duplicates": np.minimum.reduceat(tested.duplicates[hits], np.flatnonzero(opens)),
    }
    if tested.before is not None:
        new = count(~tested.before)
        columns |= {
            "change": pa.array(np.where(2 * new >= windows, CHANGES[1], CHANGES[3]), pa.string()),
            "new_windows": new,
        }
    return pa.table(columns).sort_by([("length", "descending")])


def near_miss_table(tested: Tested, tokenizer: Tokenizer) -> pa.Table:
    rows = np.flatnonzero(tested.near_misses)
    columns = _excerpts(tested.corpus, tokenizer, tested.positions[rows], np.full(len(rows), tested.shape.length))
    columns |= {"matches": tested.matches[rows], "sequence_duplicates": tested.duplicates[rows]}
    return pa.table(columns).sort_by([("matches", "descending")])
