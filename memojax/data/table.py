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

from memojax.data import field_names
from memojax.errors import UserError, reading
from memojax.shapes import PAPER, Shape, Windows

# The columns that memojax reads or computes, with their types in Arrow.
# In memory each is a float array, with NaN where a value is not known.
KNOWN = {
    "memorized": "bool",  # the model's verdict where `verified`, else the input's
    "verified": "bool",
    "claimed_memorized": "bool",  # the input's
    "rouge_l": "float64",
    "rouge_3": "float64",
    "is_incrementing": "bool",
    "is_repeating": "bool",
    "is_code": "bool",
    "sequence_duplicates": "int64",
}
CATEGORIES = ("Non-Memo", "Guess", "Recall")
# The model's mean loss over each part of a window. They are among the carried columns, once computed.
LOSSES = ("prefix_loss", "suffix_loss")
BLOCK = 65_536  # rows that are read or written at once

Columns = dict[str, np.ndarray]


@dataclasses.dataclass
class Samples:
    """A table with a window in each row. `columns` has every one of `KNOWN`."""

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

    def rows_of(self, sequence_ids: list) -> np.ndarray:
        """Returns the row of each id. The table must have them all."""
        wanted = pa.array(sequence_ids, self.ids.type)
        # The hash tables are built on the few ids asked for, not on the millions that the table may have.
        rows = np.flatnonzero(pc.is_in(self.ids, wanted))
        return rows[pc.index_in(wanted, self.ids.take(rows)).to_numpy()]

    def arrow(self, rows: slice | np.ndarray) -> dict[str, pa.Array]:
        """Returns those rows of every column but the tokens."""

        def select(column: pa.Array) -> pa.Array:
            return column[rows] if isinstance(rows, slice) else column.take(rows)

        known = {name: pa.array(self.columns[name][rows], from_pandas=True).cast(KNOWN[name]) for name in KNOWN}
        carried = {name: select(column) for name, column in self.carried.items()}
        return {"sequence_id": select(self.ids)} | known | carried

    def column(self, name: str) -> pa.Array:
        """Returns a column that the user has named, or says which there are."""
        if name in KNOWN:
            return pa.array(self.columns[name], from_pandas=True)
        if name not in ("sequence_id", *self.carried):
            has = f"it has {', '.join(KNOWN)}, and of its own {field_names.listed(self.carried)}"
            advice = "`memojax label` computes it" if name in LOSSES else has
            raise UserError(f"the table has no `{name}` column; {advice}")
        return self.ids if name == "sequence_id" else self.carried[name].combine_chunks()

    def require_values(self, name: str, missing: np.ndarray) -> None:
        """Refuses the table if any row is `missing` a value in this column."""
        if missing.any():
            raise UserError(
                f"`{name}` has no value in {missing.sum():,} rows that need one, "
                f"such as row {missing.argmax() + 1} of those that were kept"
            )

    def record_verdicts(self, rows: np.ndarray, memorized: np.ndarray) -> None:
        """Stores whether the model itself reproduced each of these rows, in place of what the input claimed."""
        self.columns["memorized"][rows] = memorized
        self.columns["verified"][rows] = 1

    def digest(self) -> str:
        """Returns a hash of all that a result can depend on."""
        digest = hashlib.sha256(np.ascontiguousarray(self.tokens).data)
        for start in range(0, len(self), BLOCK):
            digest.update(json.dumps(self.ids[start : start + BLOCK].to_pylist()).encode())
        for name in KNOWN:
            digest.update(np.nan_to_num(self.columns[name], nan=-1).data)
        return digest.hexdigest()


def memory_type(name: str) -> type:
    """Returns the type of float that holds a `KNOWN` column in memory."""
    return np.float32 if KNOWN[name] == "bool" else np.float64


def token_type(vocab: int) -> type:
    """Returns the narrowest type that holds the ids of a vocabulary of this size."""
    return np.uint16 if vocab <= 65_536 else np.int32


def token_lists(tokens: np.ndarray) -> pa.Array:
    """Turns rows of ids into an Arrow column."""
    offsets = np.arange(len(tokens) + 1, dtype=np.int32) * tokens.shape[1]
    return pa.ListArray.from_arrays(offsets, tokens.astype(np.int32).ravel())


def token_rows(column: pa.Array, length: int = PAPER.length) -> np.ndarray:
    """Turns an Arrow column of lists, each of `length` ids, into rows."""
    return np.array(pc.list_flatten(column)).reshape(-1, length)


class TableStamp(NamedTuple):
    """What a samples.parquet says of itself, so that it can be another run's input."""

    model: str
    tokenizer: str
    weights_sha256: str
    tokenizer_sha256: str | None
    shape: Sequence[int] = PAPER
    corpus_sha256: str | None = None  # An audit's table names the corpus that its windows are from.


def stamp_of(schema: pa.Schema) -> TableStamp | None:
    """Returns the stamp of a table that memojax wrote, and None for any other."""
    with contextlib.suppress(ValueError, TypeError):
        return TableStamp(**json.loads((schema.metadata or {}).get(b"memojax", "")))
    return None


def write_samples(path: Path, samples: Samples, categories: np.ndarray, stamp: TableStamp) -> None:
    """Writes samples.parquet. `categories` indexes `CATEGORIES`, or is negative where unknown."""

    def block(start: int) -> pa.Table:
        rows = slice(start, start + BLOCK)
        columns = samples.arrow(rows)
        first_columns = {
            "sequence_id": columns["sequence_id"],
            "tokens": token_lists(samples.tokens[rows]),
            "memorized": columns["memorized"],
            "category": pa.array(CATEGORIES).take(pa.array(categories[rows], mask=categories[rows] < 0)),
        }
        return pa.table(first_columns | columns, metadata={"memojax": json.dumps(stamp._asdict())})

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
    columns: Columns = {name: np.array(rest[name].cast("float64"), memory_type(name)) for name in KNOWN}
    carried = {name: rest[name] for name in rest.column_names if name not in (*KNOWN, "sequence_id")}
    return Samples(rest["sequence_id"].combine_chunks(), tokens, shape, columns, carried)
