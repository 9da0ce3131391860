"""The documents in a corpus's files."""

import collections
import csv
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.errors import UserError, first_line
from memojax.samples.cells import column_name
from memojax.samples.files import PYTHIA_ROW, csv_blocks, file_kind, json_records, open_text

UNREADABLE = "corpus files that are binary or not UTF-8, left out"
_TABULAR = (".json", ".csv", ".tsv")
_RAW = "JSON or CSV files in a folder, read as plain text (--text_field reads their records)"
_PART = 1 << 20  # characters


class Document(NamedTuple):
    name: str
    content: str | Iterable[str] | np.ndarray  # text, whole or in parts, or token ids


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a corpus for one model."""

    vocab: int
    field: str | None = None
    render_chat: Callable[[list[dict]], str] | None = None
    named: frozenset[Path] = frozenset()  # files that the user gave, as against those found in a folder

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if self.field else ("messages",) if self.render_chat else ("text", "tokens")

    def find_field(self, names: Iterable[str]) -> str | None:
        spellings = {column_name(name): name for name in names} | {name: name for name in names}
        return next((spellings[field] for field in self.fields if field in spellings), None)


def read_documents(files: Iterable[Path], reading: Reading, counts: collections.Counter[str]) -> Iterator[Document]:
    """JSON Lines and Parquet have a document a record, and arrays one a row. What is passed over is counted."""
    for path in files:
        kind = file_kind(path)
        try:
            # In a folder, JSON and CSV may as well be source code, so they are records only if fields are asked for.
            tabular = kind in _TABULAR and bool(path in reading.named or reading.field or reading.render_chat)
            if kind in (".jsonl", ".ndjson") or (tabular and kind == ".json"):
                yield from (_from_record(f"{path}:{n}", record, reading) for n, record in json_records(path))
            elif tabular:
                yield from from_blocks(path, csv_blocks(path, reading.fields), reading)
            elif kind == ".parquet":
                yield from _parquet(path, reading, counts)
            elif kind in (".npy", ".bin") and path in reading.named:
                yield from _arrays(path, reading)
            elif not _is_text(path):
                counts[UNREADABLE] += 1
            elif reading.field or reading.render_chat:
                counts["corpus files that have no fields, left out"] += 1
            else:
                counts.update([_RAW] if kind in _TABULAR else [])
                yield Document(str(path), _parts(path))
        except (OSError, EOFError, csv.Error, ValueError, zlib.error, pa.ArrowException) as error:
            raise UserError(f"cannot read {path}: {first_line(error)}") from error


def _from_record(name: str, record: Mapping[str, Any], reading: Reading) -> Document:
    if (field := reading.find_field(record)) is None or record[field] is None:
        has = ", ".join(key for key, value in record.items() if value is not None)
        advice = "--chat_template reads messages" if "messages" in record else "--text_field names another"
        raise UserError(
            f"{name}: there is no `{reading.fields[0]}` field that holds text (it has {has:.200}); {advice}"
        )
    value = record[field]
    is_chat = isinstance(value, list) and bool(value) and all(isinstance(message, dict) for message in value)
    if is_chat != (reading.render_chat is not None):
        fault = "holds messages; give --chat_template" if is_chat else "is not a list of messages"
        raise UserError(f"{name}: `{field}` {fault}")
    if reading.render_chat:
        try:
            value = reading.render_chat(value)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
    if isinstance(value, str) and column_name(field) == "tokens":
        raise UserError(f"{name}: `{field}` holds text, and not a list of ids; save ids as JSON Lines or Parquet")
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return Document(name, value.encode(errors="replace").decode())
    if not isinstance(value, list) or any(type(id_) is not int for id_ in value):
        raise UserError(f"{name}: `{field}` holds neither text nor token ids")
    return _ids(name, np.array(value), reading)


def _ids(name: str, ids: np.ndarray, reading: Reading) -> Document:
    if ids.size and not 0 <= ids.min() <= ids.max() < reading.vocab:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise UserError(f"{name}: token id {bad} is out of the model's range 0 to {reading.vocab - 1}")
    return Document(name, ids)


def _parquet(path: Path, reading: Reading, counts: collections.Counter[str]) -> Iterator[Document]:
    with pq.ParquetFile(path) as file:
        field = reading.find_field(file.schema_arrow.names)
        if field is None and path not in reading.named:
            counts[f"Parquet files without a `{reading.fields[0]}` column, left out"] += 1
            return
        yield from from_blocks(path, file.iter_batches(256, columns=field and [field]), reading)


def from_blocks(name: object, blocks: Iterable[pa.Table | pa.RecordBatch], reading: Reading) -> Iterator[Document]:
    for number, record in enumerate((record for block in blocks for record in block.to_pylist()), 1):
        yield _from_record(f"{name}:{number}", record, reading)


def _arrays(path: Path, reading: Reading) -> Iterator[Document]:
    if path.suffix.lower() == ".npy":
        ids: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    elif reading.vocab > 1 << 16:
        raise UserError(f"{path}: a .bin corpus holds uint16 ids, too small for this model; save it as .npy")
    else:
        ids = np.memmap(path, "<u2", mode="r")
        ids = ids if len(ids) % PYTHIA_ROW else ids.reshape(-1, PYTHIA_ROW)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise UserError(f"{path} must hold integer token ids in one or two dimensions, not {ids.dtype} {ids.shape}")
    if ids.ndim == 1:
        yield _ids(str(path), ids, reading)
    else:
        yield from (_ids(f"{path}:{number}", row, reading) for number, row in enumerate(ids, 1))


def _parts(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while part := file.read(_PART):
            yield part


def _is_text(path: Path) -> bool:
    try:
        return not any("\0" in part for part in _parts(path))
    except UnicodeDecodeError:
        return False
