"""Reads JSON, CSV, Parquet and Arrow files: a record at a time for a corpus, and a block of rows at a time for a table.

Nothing here knows what a record means, and no cell is checked yet.
"""

import contextlib
import csv
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data import arrays, cells
from memojax.data.formats import FileKind, Malformed, has_heading, identify, open_text, opening, suffix, unpacked
from memojax.data.table import BLOCK
from memojax.shapes import PAPER

Record = dict[str, Any]
NumberedRecords = Iterator[tuple[int, Record]]

LONGEST_LINE = 268_435_456  # 2^28 characters
RECORDS_AT_ONCE = 256  # A corpus's records may be whole books.
_PARSED_ROWS_AT_ONCE = 8192
_HEADER_WITHIN_LINES = 20


def read_records(path: Path, kind: FileKind, headings: Iterable[str] = ()) -> NumberedRecords:
    """Yields each record with its number, which in JSON Lines is its line. A CSV's header has one of `headings`."""
    with opening(path):
        if kind == "json":
            yield from _json_records(path)
        elif kind == "csv":
            yield from _csv_records(path, headings)
        else:
            yield from as_records(arrow_blocks(path, kind, RECORDS_AT_ONCE))


def read_blocks(
    path: Path, headings: tuple[str, ...] = ("text", "tokens"), length: int = PAPER.length
) -> Iterator[pa.Table]:
    """Yields the rows of a table, a block at a time. The first of `headings` is the column that may hold text.

    `length` is that of the windows which a .npy or .bin file gives.
    """
    kind = identify(path)
    with opening(path):
        if kind in ("parquet", "arrow"):
            yield from arrow_blocks(path, kind, BLOCK)
        elif kind in ("json", "csv"):
            records = read_records(path, kind, headings)
            while numbered := dict(itertools.islice(records, _PARSED_ROWS_AT_ONCE)):
                yield _as_block(numbered, headings[0])
        elif kind in ("npy", "bin"):
            windows = arrays.read_windows(path, kind, length)
            for start in range(0, len(windows), BLOCK):
                ids = windows[start : start + BLOCK].astype(windows.dtype.newbyteorder("="))
                yield pa.table({"tokens": pa.FixedSizeListArray.from_arrays(ids.ravel(), length)})
        else:
            raise Malformed("unknown kind of table; use Parquet, Arrow, JSON, CSV, TSV, .npy or .bin")


def stated_rows(path: Path, length: int) -> int:
    """Returns the number of rows that a file's header or size gives, or else 0. Reading it will name any fault."""
    with contextlib.suppress(Exception):
        if path.suffix == ".parquet":
            return pq.read_metadata(path).num_rows
        if path.suffix in (".npy", ".bin"):
            return len(arrays.read_windows(path, identify(path), length))
    return 0


def arrow_blocks(path: Path, kind: FileKind, rows: int) -> Iterator[pa.Table]:
    """Yields a Parquet file in blocks of so many rows, or an Arrow file in the blocks that it was saved in."""
    with opening(path), unpacked(path) as plain, plain.open("rb") as file:
        if kind == "parquet":
            batches = pq.ParquetFile(file).iter_batches(rows)
        elif file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        first_row = 0
        for batch in batches:
            batch.validate(full=kind == "arrow")  # Arrow trusts the offsets in such a file, and could crash on them.
            yield _with_pandas_index(pa.table(batch), first_row)
            first_row += len(batch)


def _with_pandas_index(block: pa.Table, first_row: int) -> pa.Table:
    """Adds as a column a named index of evenly spaced numbers, which pandas keeps only in the file's metadata."""
    for index in (block.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *block.column_names):
            rows = first_row + np.arange(len(block))
            block = block.append_column(index["name"], [index["start"] + index["step"] * rows])
    return block


def as_records(blocks: Iterable[pa.Table]) -> NumberedRecords:
    """Yields each row of the blocks as a record, with its number from 1."""
    numbers = itertools.count(1)
    for block in blocks:
        json_fields = [field for field in block.schema if "arrow.json" in str(field.type)]
        for batch in block.to_batches(RECORDS_AT_ONCE):
            for record in batch.to_pylist():
                for field in json_fields:
                    record[field.name] = _parse_json_cells(record[field.name], field.type)
                yield next(numbers), record


def _parse_json_cells(value: Any, type_: pa.DataType) -> Any:
    """Parses the JSON text in which `datasets` stores values of mixed shapes, at any depth of a column."""
    if isinstance(value, dict):
        return {name: _parse_json_cells(part, type_[name].type) for name, part in value.items()}
    if isinstance(value, list):
        return [_parse_json_cells(part, type_.value_type) for part in value]
    return json.loads(value) if value and isinstance(type_, pa.JsonType) else value


def _as_block(records: dict[int, Record], text_heading: str) -> pa.Table:
    """Turns numbered records into a table. A column of several types becomes text, unless it is the one of text."""
    columns = {}
    for name in dict.fromkeys(itertools.chain(*records.values())):
        values = [record.get(name) for record in records.values()]
        # Parquet can hold neither values of several types nor empty objects.
        with contextlib.suppress(pa.ArrowException, OverflowError):
            columns[name] = pa.array(values)
            if "struct<>" not in str(columns[name].type):
                continue
        if cells.field_name(name) == cells.field_name(text_heading):
            number = next(number for number in records if not isinstance(records[number].get(name), str | None))
            raise Malformed(f"record {number}: `{name}` must hold text")
        columns[name] = cells.as_text(values)
    return pa.table(columns)


def _lines(path: Path) -> Iterator[str]:
    """Yields each line with its own line end, and refuses one that is too long to hold in memory."""
    with open_text(path, newline="") as file:
        for line in iter(functools.partial(file.readline, LONGEST_LINE), ""):
            if len(line) == LONGEST_LINE:
                raise Malformed(f"it has a line of more than {LONGEST_LINE:,} characters")
            yield line


def _json_records(path: Path) -> NumberedRecords:
    """Yields the records of a JSON or JSON Lines file.

    An array stands for its items. A bare string is a record's `text`, and a bare list of integers its `tokens`.
    """
    number = 0
    for line, value in _json_values(path):
        is_array = isinstance(value, list) and not cells.is_id_list(value)
        for item in value if is_array else [value]:
            number = max(number + 1, line)
            bare_field = "tokens" if isinstance(item, list) else "text"
            yield number, item if isinstance(item, dict) else {bare_field: item}


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each line's number and value. If the first line is not a whole value, the file is parsed in one piece."""
    is_json_lines = False
    for number, line in enumerate(_lines(path), 1):
        if line.isspace():
            continue
        try:
            yield number, json.loads(line.lstrip("\ufeff"))  # Files that were joined keep their byte-order marks.
        except ValueError as error:
            if is_json_lines:
                raise Malformed(f"line {number}: not JSON Lines ({error})") from error
            yield from enumerate(_whole_json(path), 1)
            return
        is_json_lines = True


def _whole_json(path: Path) -> list[Any]:
    """Returns the file's one value, or each of several indented ones that follow each other, as jq prints them."""
    with open_text(path) as file:
        text = file.read(LONGEST_LINE)
    if len(text) == LONGEST_LINE:
        raise Malformed(f"it has more than {LONGEST_LINE:,} characters; save it as JSON Lines")
    text = re.sub(r"([}\]])(?=\s*\n[{\[])", r"\1,", text)  # A comma between the values makes them one array's items.
    try:
        return json.loads(f"[{text}]")
    except ValueError as error:
        raise Malformed(f"it is neither JSON nor JSON Lines ({error})") from error


def _csv_records(path: Path, headings: Iterable[str]) -> NumberedRecords:
    """Yields the rows of a CSV or TSV file. A cell is None or text, so nothing is guessed about ids such as 007."""
    csv.field_size_limit(LONGEST_LINE)
    title_lines, delimiter = _find_header(path, headings)

    def parse(quoting: Any) -> Iterator[list[str]]:
        lines = itertools.islice(_lines(path), title_lines, None)
        rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
        return (row for row in rows if any(map(str.strip, row)))

    rows = parse(csv.QUOTE_MINIMAL)
    if delimiter == "\t" and _quotes_are_text(parse(csv.QUOTE_NONE), parse(csv.QUOTE_MINIMAL)):
        rows = parse(csv.QUOTE_NONE)
    header: list[str] = []
    for place, heading in enumerate(next(rows, []), 1):
        if heading in header and has_heading([heading], cells.READ.union(headings)):
            raise Malformed(f"it has two columns named `{heading}`")
        header.append(f"{heading}_{place}" if heading in header else heading or f"column_{place}")
    for number, row in enumerate(rows, 1):
        if any(row[len(header) :]):
            raise Malformed(f"row {number}: {len(row)} cells under {len(header)} headings; check its quotes")
        yield number, {name: cell or None for name, cell in itertools.zip_longest(header, row) if name}


def _quotes_are_text(literal_rows: Iterator[list[str]], quoted_rows: Iterator[list[str]]) -> bool:
    """Tells whether a TSV's quotation marks are part of its text, given its rows as read in both ways.

    Some programs quote a TSV's cells as in a CSV, and others do not. The marks are text if every line is then a whole
    row, while reading them as quoting fails or swallows rows.
    """
    widths = list(map(len, literal_rows))
    if len(set(widths)) != 1:
        return False
    try:
        return sum(1 for _ in quoted_rows) < len(widths) and widths[0] > 1
    except csv.Error:
        return True


def _find_header(path: Path, headings: Iterable[str]) -> tuple[int, str]:
    """Returns the number of lines above a CSV file's header, and the file's delimiter.

    The header is the first line with one of `headings`, if only a narrower title is above it, or else the first line.
    """
    lines = [line[:100_000] for line in itertools.islice(_lines(path), _HEADER_WITHIN_LINES)] or [""]
    delimiters = "\t,;|" if suffix(path) == "tsv" else ",;\t|"
    for number, delimiter in itertools.product(range(len(lines)), delimiters):
        *title, header = (next(csv.reader([line], delimiter=delimiter)) for line in lines[: number + 1])
        if has_heading(header, headings) and all(sum(map(bool, row)) < max(2, len(header)) for row in title):
            return number, delimiter
    return 0, max(delimiters, key=lines[0].count)
