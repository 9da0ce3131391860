"""A table of windows in memory, and as samples.parquet."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memojax.errors import UserError, reading
from memojax.shapes import PAPER, Shape, Windows

# The columns that memojax reads or computes. In memory each is a float array, with NaN where a value is not known.
KNOWN = {
    "memorized": pa.bool_(),  # the model's verdict where `verified`, else the input's
    "verified": pa.bool_(),
    "claimed_memorized": pa.bool_(),  # the input's
    "rouge_l": pa.float64(),
    "rouge_3": pa.float64(),
    "is_incrementing": pa.bool_(),
    "is_repeating": pa.bool_(),
    "is_code": pa.bool_(),
    "sequence_duplicates": pa.int64(),
}
CATEGORIES = ("Non-Memo", "Guess", "Recall")
# The model's mean loss over each part of a window. They are among the carried columns, once computed.
LOSSES = ("prefix_loss", "suffix_loss")
BLOCK = 1 << 16

Columns = dict[str, np.ndarray]


@dataclasses.dataclass
class Samples:
    ids: pa.Array  # int64 or string, each once
    tokens: Windows
    shape: Shape
    columns: Columns = dataclasses.field(default_factory=dict)
    carried: dict[str, pa.ChunkedArray] = dataclasses.field(default_factory=dict)  # the user's other columns

    def __post_init__(self) -> None:
        for name in KNOWN:
            if name not in self.columns:
                self.columns[name] = np.full(len(self), 0.0 if name == "verified" else np.nan, memory_type(name))

    def __len__(self) -> int:
        return len(self.tokens)

    def rows_of(self, named: list) -> np.ndarray:
        ids = pa.array(named, self.ids.type)
        # The hash table is built on the few ids asked for, not on the millions that the table may have.
        wanted = pc.unique(ids)
        place = pc.index_in(self.ids, wanted)
        rows = np.empty(len(wanted), np.int64)
        rows[np.array(place.drop_null(), np.int64)] = np.flatnonzero(place.is_valid())
        return rows[np.array(pc.index_in(ids, wanted), np.int64)]

    def arrow(self, rows: slice | np.ndarray) -> dict[str, pa.Array | pa.ChunkedArray]:
        """Returns those rows of every column but the tokens."""
        known = {name: pa.array(self.columns[name][rows], from_pandas=True).cast(KNOWN[name]) for name in KNOWN}
        others = {"sequence_id": self.ids, **self.carried}
        others = {name: part[rows] if isinstance(rows, slice) else part.take(rows) for name, part in others.items()}
        return {"sequence_id": others.pop("sequence_id"), **known, **others}

    def column(self, name: str) -> pa.Array:
        """One column that the user has named."""
        if name in KNOWN:
            return pa.array(self.columns[name], from_pandas=True)
        if name not in ("sequence_id", *self.carried):
            advice = "`memojax label` computes it" if name in LOSSES else f"it has {', '.join([*KNOWN, *self.carried])}"
            raise UserError(f"the table has no `{name}` column; {advice:.400}")
        return self.ids if name == "sequence_id" else self.carried[name].combine_chunks()

    def require_values(self, name: str, missing: np.ndarray) -> None:
        if missing.any():
            raise UserError(
                f"`{name}` has no value in {missing.sum():,} rows that need one, "
                f"such as the sequence_id {self.ids[int(missing.argmax())].as_py()!r}"
            )

    def record_verdicts(self, rows: np.ndarray, memorized: np.ndarray) -> None:
        self.columns["memorized"][rows] = memorized
        self.columns["verified"][rows] = 1

    def digest(self) -> str:
        """A hash of all that a result can depend on."""
        digest = hashlib.sha256(np.ascontiguousarray(self.tokens).data)
        for start in range(0, len(self), BLOCK):
            digest.update(json.dumps(self.ids[start : start + BLOCK].to_pylist()).encode())
        for name in KNOWN:
            digest.update(np.nan_to_num(self.columns[name], nan=-1).data)
        return digest.hexdigest()


def memory_type(name: str) -> type:
    return np.float32 if KNOWN[name] == pa.bool_() else np.float64


def token_type(vocab: int) -> type:
    return np.uint16 if vocab <= 1 << 16 else np.int32


def token_lists(tokens: np.ndarray) -> pa.Array:
    """Turns rows of ids into an Arrow column."""
    offsets = np.arange(len(tokens) + 1, dtype=np.int32) * tokens.shape[1]
    return pa.ListArray.from_arrays(offsets, tokens.astype(np.int32).ravel())


def token_rows(column: pa.Array | pa.ChunkedArray, length: int = PAPER.length) -> np.ndarray:
    return np.array(pc.list_flatten(column)).reshape(-1, length)


class Stamp(NamedTuple):
    """What a samples.parquet says of itself, so that it can be another run's input."""

    model: str
    tokenizer: str
    weights_sha256: str
    tokenizer_sha256: str | None
    shape: Sequence[int] = PAPER
    corpus_sha256: str | None = None  # An audit's table names the corpus that its windows are from.


def stamp_of(schema: pa.Schema) -> Stamp | None:
    with contextlib.suppress(ValueError, TypeError):
        return Stamp(**json.loads((schema.metadata or {}).get(b"memojax", "")))
    return None


def write_samples(path: Path, samples: Samples, categories: np.ndarray, stamp: Stamp) -> None:
    """`categories` indexes `CATEGORIES`, or is negative where unknown."""

    def block(start: int) -> pa.Table:
        rows = slice(start, start + BLOCK)
        known = samples.arrow(rows)
        columns = {
            "sequence_id": known.pop("sequence_id"),
            "tokens": token_lists(samples.tokens[rows]),
            "memorized": known.pop("memorized"),
            "category": pa.array(CATEGORIES).take(pa.array(categories[rows], mask=categories[rows] < 0)),
            **known,
        }
        return pa.table(columns, metadata={"memojax": json.dumps(stamp._asdict())})

    with pq.ParquetWriter(path, block(len(samples)).schema, compression="zstd") as writer:
        for start in range(0, len(samples), BLOCK):
            writer.write_table(block(start))


def read_stored_samples(path: Path, vocab: int, shape: Shape) -> Samples:
    """Reads what `write_samples` wrote."""
    with reading(path), pq.ParquetFile(path) as file:
        tokens = np.empty((file.metadata.num_rows, shape.length), token_type(vocab))
        start = 0
        for batch in file.iter_batches(BLOCK, columns=["tokens"]):
            tokens[start : start + len(batch)] = token_rows(batch["tokens"], shape.length)
            start += len(batch)
        rest = file.read([name for name in file.schema_arrow.names if name not in ("tokens", "category")])
    columns: Columns = {name: np.array(rest[name].cast(pa.float64())).astype(memory_type(name)) for name in KNOWN}
    carried = {name: rest[name] for name in rest.column_names if name not in (*KNOWN, "sequence_id")}
    return Samples(rest["sequence_id"].combine_chunks(), tokens, shape, columns, carried)
