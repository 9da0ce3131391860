"""Table files, as Arrow tables whose cells are not yet checked."""

import contextlib
import csv
import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.errors import UserError, first_line
from memojax.samples.cells import column_name
from memojax.samples.table import BLOCK
from memojax.shapes import WINDOW

PYTHIA_ROW = 2049
LONGEST_LINE = 1 << 28
_ONE_A_LINE = "each line must be one object, as pandas writes with lines=True and Polars with write_ndjson"
_HEADER_WITHIN = 20  # lines


def file_kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stated_rows(path: Path) -> int:
    """What the file's header or size says, or else 0. It is for `read_file` to name a fault."""
    with contextlib.suppress(pa.ArrowException, ValueError, OSError, TypeError):
        if file_kind(path) == ".parquet":
            return int(pq.read_metadata(path).num_rows)
        if file_kind(path) == ".npy":
            return len(np.lib.format.open_memmap(path, mode="r"))
    return path.stat().st_size // (2 * PYTHIA_ROW) if file_kind(path) == ".bin" else 0


def read_file(path: Path) -> Iterator[pa.Table]:
    """The file's rows, a block at a time."""
    if (kind := file_kind(path)) not in _READERS:
        raise UserError(f"{path}: unknown kind of table; use one of {', '.join(_READERS)}")
    try:
        yield from _READERS[kind](path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (pa.ArrowException, csv.Error, zlib.error, ValueError, EOFError, OverflowError, OSError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from error


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline=newline)


def _lines(path: Path) -> Iterator[str]:
    with open_text(path, newline="") as file:
        while line := file.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise UserError(f"{path} has a line of more than {LONGEST_LINE:,} characters")
            yield line


def json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number."""
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number}: not JSON Lines ({first_line(error)}); {_ONE_A_LINE}"
                ) from error
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number}: not JSON Lines; {_ONE_A_LINE}")
            yield number, record


def _json_lines(path: Path) -> Iterator[pa.Table]:
    def column(values: list[Any]) -> pa.Array:
        """Values of several types, and empty objects, are kept as their JSON: Parquet holds neither."""
        with contextlib.suppress(pa.ArrowException, OverflowError):
            if "struct<>" not in str((array := pa.array(values)).type):
                return array
        return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])

    records = (record for _, record in json_records(path))
    while block := list(itertools.islice(records, BLOCK // 8)):
        names = dict.fromkeys(name for record in block for name in record)
        yield pa.table({name: column([record.get(name) for record in block]) for name in names})


def _parquet(path: Path) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        # pandas keeps an index of evenly spaced numbers in the metadata, and not as a column.
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        ranges, done = [index for index in indices if isinstance(index, dict) and index["name"]], 0
        for batch in file.iter_batches(BLOCK):
            block = pa.Table.from_batches([batch]).replace_schema_metadata(file.schema_arrow.metadata)
            for index in ranges:
                values = index["start"] + index["step"] * np.arange(done, done + len(block))
                block = block if index["name"] in block.column_names else block.append_column(index["name"], [values])
            done += len(block)
            yield block


def csv_blocks(path: Path, wanted: tuple[str, ...] = ("tokens", "text")) -> Iterator[pa.Table]:
    """Every cell stays text, so that nothing is guessed about ids such as 007."""
    csv.field_size_limit(LONGEST_LINE)
    lines = _lines(path)
    header, delimiter = _find_header(lines, path, wanted)
    rows = (row for row in csv.reader(lines, delimiter=delimiter, strict=True) if any(cell.strip() for cell in row))
    for start in itertools.count(0, BLOCK // 8):
        if not (block := list(itertools.islice(rows, BLOCK // 8))):
            return
        for number, row in enumerate(block, start + 1):
            if any(row[len(header) :]):
                raise UserError(
                    f"{path}, row {number}: {len(row)} cells under {len(header)} headings; check its quotes"
                )
        columns = [[(row[i] or None) if i < len(row) else None for row in block] for i in range(len(header))]
        yield pa.table([pa.array(column, pa.string()) for column in columns], names=header)


def _find_header(lines: Iterator[str], path: Path, wanted: tuple[str, ...]) -> tuple[list[str], str]:
    """The first line with one of those headings, and its delimiter. A title may stand above it."""
    for line in itertools.islice(lines, _HEADER_WITHIN):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter))
            if set(map(column_name, wanted)) & set(map(column_name, header)):
                return header, delimiter
    raise UserError(f"{path} has no `{'` or `'.join(wanted)}` column")


def _array_blocks(tokens: np.ndarray) -> Iterator[pa.Table]:
    for start in range(0, len(tokens), BLOCK):
        block = tokens[start : start + BLOCK].astype(tokens.dtype.newbyteorder("="))
        yield pa.table({"tokens": pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])})


def _npy(path: Path) -> Iterator[pa.Table]:
    tokens = np.lib.format.open_memmap(path, mode="r")
    if tokens.ndim != 2 or tokens.shape[1] != WINDOW:
        raise UserError(f"{path} has shape {tokens.shape}; windows must have {WINDOW} tokens: shape (rows, {WINDOW})")
    return _array_blocks(tokens)


def _pythia_bin(path: Path) -> Iterator[pa.Table]:
    if path.stat().st_size % (2 * PYTHIA_ROW):
        raise UserError(f"{path} is not whole rows of {PYTHIA_ROW:,} uint16 tokens; if it is a shard, join the shards")
    return _array_blocks(np.memmap(path, "<u2", mode="r").reshape(-1, PYTHIA_ROW)[:, :WINDOW])


_READERS = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_lines,
    ".csv": csv_blocks,
    ".tsv": csv_blocks,
    ".npy": _npy,
    ".bin": _pythia_bin,
}
