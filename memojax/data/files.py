"""Reads the containers: a file becomes records for a corpus, or Arrow tables for a table of windows.

Nothing here knows what a record means, and no cell is checked yet.
"""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data import arrays
from memojax.data.cells import field_name
from memojax.data.formats import Kind, Unreadable, identify, open_text, opening, shown, suffix, unpacked
from memojax.data.table import BLOCK
from memojax.errors import first_line
from memojax.shapes import PAPER

Record = dict[str, Any]

LONGEST_LINE = 1 << 28
_HEADER_WITHIN = 20  # lines
_ROWS = 256  # rows of an Arrow table that become records at once
_SPACE = re.compile(r"\s*")


def read_records(path: Path, kind: Kind, wanted: tuple[str, ...]) -> Iterator[tuple[int, Record]]:
    """Yields each record with its number, which in JSON Lines is its line. A CSV's header has a `wanted` field."""
    with opening(path):
        if kind is Kind.JSON:
            yield from _json_records(path)
        elif kind is Kind.CSV:
            rows = _csv_rows(path, wanted)
            header = next(rows, [])
            if twice := next((name for name in header if field_name(name) in wanted and header.count(name) > 1), None):
                raise Unreadable(f"{shown(path)} has two columns named `{twice}`")
            yield from enumerate((dict(zip(header, row, strict=True)) for row in rows), 1)
        else:
            yield from enumerate(as_records(_arrow_blocks(path, kind, _ROWS)), 1)


def read_blocks(
    path: Path, wanted: tuple[str, ...] = ("text", "tokens"), size: int | None = None, length: int = PAPER.length
) -> Iterator[pa.Table]:
    """Yields the rows of a table, a block at a time. The first `wanted` column is the one that may hold text.

    `length` is that of the windows which a .npy or .bin file gives.
    """
    kind = identify(path)
    with opening(path):
        if kind is Kind.JSON:
            yield from _json_blocks(path, field_name(wanted[0]))
        elif kind is Kind.CSV:
            # Every cell stays text, so that nothing is guessed about ids such as 007.
            rows = _csv_rows(path, wanted)
            header = next(rows, [])
            while block := list(itertools.islice(rows, BLOCK // 8)):
                yield pa.table([pa.array(cells, pa.string()) for cells in zip(*block, strict=True)], names=header)
        elif kind in (Kind.PARQUET, Kind.ARROW):
            yield from _arrow_blocks(path, kind, size or BLOCK)
        elif kind in (Kind.NPY, Kind.BIN):
            windows = arrays.read_windows(path, kind, length)
            for start in range(0, len(windows), BLOCK):
                ids = windows[start : start + BLOCK].astype(windows.dtype.newbyteorder("="))
                yield pa.table({"tokens": pa.FixedSizeListArray.from_arrays(ids.ravel(), ids.shape[1])})
        else:
            raise Unreadable(f"{shown(path)}: unknown kind of table; use Parquet, Arrow, JSON, CSV, TSV, .npy or .bin")


def stated_rows(path: Path, length: int) -> int:
    """Returns the number of rows that a file's header or size gives, or else 0. Reading it will name any fault."""
    with contextlib.suppress(Unreadable), opening(path):
        if path.suffix.lower() == ".parquet":
            with path.open("rb") as file:
                return int(pq.read_metadata(file).num_rows)
        if path.suffix.lower() in (".npy", ".bin") and (kind := identify(path)) in (Kind.NPY, Kind.BIN):
            return len(arrays.read_windows(path, kind, length))
    return 0


def as_records(blocks: Iterable[pa.Table]) -> Iterator[Record]:
    for block in blocks:
        for start in range(0, len(block), _ROWS):
            records = block[start : start + _ROWS].to_pylist()
            for field in (field for field in block.schema if "arrow.json" in str(field.type)):
                for record in records:
                    record[field.name] = _parse_json_cells(record[field.name], field.type)
            yield from records


def _parse_json_cells(value: Any, type_: pa.DataType) -> Any:
    """`datasets` stores values of mixed shapes as JSON text, at any depth of a column."""
    if isinstance(value, dict):
        return {name: _parse_json_cells(part, type_.field(name).type) for name, part in value.items()}
    if isinstance(value, list):
        return [_parse_json_cells(part, type_.value_type) for part in value]
    return json.loads(value) if isinstance(type_, pa.JsonType) and value is not None else value


def _arrow_blocks(path: Path, kind: Kind, size: int) -> Iterator[pa.Table]:
    with unpacked(path) as plain, plain.open("rb") as file:
        if kind is Kind.PARQUET:
            parquet = pq.ParquetFile(file)
            schema, batches = parquet.schema_arrow, parquet.iter_batches(size)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        # pandas keeps an index of evenly spaced numbers in the metadata, and not as a column.
        indices = (schema.pandas_metadata or {}).get("index_columns", ())
        ranges, done = [index for index in indices if isinstance(index, dict) and index["name"]], 0
        for batch in batches:
            if kind is Kind.ARROW:
                batch.validate(full=True)  # Arrow trusts the offsets in such a file, and a damaged one could crash us.
            block = pa.Table.from_batches([batch]).replace_schema_metadata(schema.metadata)
            for index in ranges:
                values = index["start"] + index["step"] * np.arange(done, done + len(block))
                block = block if index["name"] in block.column_names else block.append_column(index["name"], [values])
            done += len(block)
            yield block


def _lines(path: Path) -> Iterator[str]:
    with open_text(path, newline="") as file:
        while line := file.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise Unreadable(f"{shown(path)} has a line of more than {LONGEST_LINE:,} characters")
            yield line


def _json_records(path: Path) -> Iterator[tuple[int, Record]]:
    """An array stands for its items. A bare string is a record's `text`, and a bare list of integers its `tokens`."""
    number = 0
    for line, value in _json_values(path):
        number = max(number, line - 1)
        for item in value if isinstance(value, list) and not (value and type(value[0]) is int) else [value]:
            number += 1
            yield number, item if isinstance(item, dict) else {"tokens" if isinstance(item, list) else "text": item}


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """JSON Lines is streamed. If the first line is not a whole value, the file is parsed in one piece."""
    first = True
    for number, line in enumerate(_lines(path), 1):
        if line.isspace():
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"))  # Files that were joined keep their byte-order marks.
        except (ValueError, RecursionError) as error:
            if not first:
                raise Unreadable(f"{shown(path)}, line {number}: not JSON Lines ({first_line(error)})") from error
            yield from _whole_json(path)
            return
        first = False
        yield number, value


def _whole_json(path: Path) -> Iterator[tuple[int, Any]]:
    with open_text(path) as file:
        if len(text := file.read(LONGEST_LINE)) == LONGEST_LINE:
            raise Unreadable(f"{shown(path)} has more than {LONGEST_LINE:,} characters; save it as JSON Lines")
    end, decoder = 0, json.JSONDecoder()
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"{shown(path)} is neither JSON nor JSON Lines ({first_line(error)})") from error
        yield 1, value


def _json_blocks(path: Path, text: str) -> Iterator[pa.Table]:
    def column(values: list[Any]) -> pa.Array:
        """Values of several types, and empty objects, are kept as their JSON, since Parquet holds neither."""
        with contextlib.suppress(pa.ArrowException, OverflowError):
            if "struct<>" not in str((array := pa.array(values)).type):
                return array
        return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])

    records = _json_records(path)
    while numbered := list(itertools.islice(records, BLOCK // 8)):
        block = [record for _, record in numbered]
        for name in {name for record in block for name in record if field_name(name) == text}:
            if len(types := {type(record.get(name)) for record in block} - {type(None)}) > 1 and str in types:
                number = next(number for number, one in numbered if not isinstance(one.get(name), str | None))
                raise Unreadable(f"{shown(path)}, record {number}: `{name}` must hold text")
        names = dict.fromkeys(name for record in block for name in record)
        yield pa.table({name: column([record.get(name) for record in block]) for name in names})


def _csv_rows(path: Path, wanted: tuple[str, ...]) -> Iterator[list[Any]]:
    """Yields the header and then each row, with as many cells as the header and None for an empty cell."""
    csv.field_size_limit(LONGEST_LINE)
    above, header, delimiter = _find_header(path, wanted)

    def parse(literal: bool) -> Iterator[list[str]]:
        lines = itertools.islice(_lines(path), above + 1, None)
        rows = csv.reader(lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_NONE if literal else 0)
        return (row for row in rows if any(cell.strip() for cell in row))

    yield header
    literal = delimiter == "\t" and _quotes_are_text(parse(literal=True), parse(literal=False), len(header))
    for number, row in enumerate(parse(literal), 1):
        if any(row[len(header) :]):
            raise Unreadable(
                f"{shown(path)}, row {number}: {len(row)} cells under {len(header)} headings; check its quotes"
            )
        yield [(row[i] or None) if i < len(row) else None for i in range(len(header))]


def _quotes_are_text(literal: Iterator[list[str]], quoted: Iterator[list[str]], columns: int) -> bool:
    """Some programs quote a TSV's cells as in a CSV, and others write quotation marks as the text that they are.

    They are text if every line is then a whole row, while reading them as quoting fails or swallows rows.
    """
    lines = 0
    for row in literal:
        if len(row) != columns:
            return False
        lines += 1
    try:
        return sum(1 for _ in quoted) < lines and columns > 1
    except csv.Error:
        return True


def _find_header(path: Path, wanted: tuple[str, ...]) -> tuple[int, list[str], str]:
    """Returns the number of lines above the header, its headings and its delimiter.

    The header is the first line with a wanted heading, if only a narrower title is above it, or else the first line.
    """
    lines = [line[:100_000] for line in itertools.islice(_lines(path), _HEADER_WITHIN)] or [""]
    delimiters = "\t,;|" if suffix(path) == "tsv" else ",;\t|"
    rows = {delimiter: [next(csv.reader([line], delimiter=delimiter)) for line in lines] for delimiter in delimiters}
    for number, delimiter in itertools.product(range(len(lines)), delimiters):
        header = rows[delimiter][number]
        title = max((sum(map(bool, row)) for row in rows[delimiter][:number]), default=0)
        if set(map(field_name, wanted)) & set(map(field_name, header)) and title < max(2, len(header)):
            return number, header, delimiter
    delimiter = max(delimiters, key=lambda one: len(rows[one][0]))
    return 0, rows[delimiter][0] or [""], delimiter
