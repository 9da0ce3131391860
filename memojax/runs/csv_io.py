"""The run folder's tables, arrays and JSON files."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from memojax.errors import reading


def write_csv(rows: Sequence[Mapping[str, Any]], path: Path, columns: Iterable[str] = ()) -> None:
    """Writes the `columns`, and then any others that the rows have."""
    header = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([_escape_formula(row.get(name)) for name in header] for row in rows)


def _escape_formula(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def read_csv(path: Path, text_columns: Iterable[str] = ()) -> pa.Table:
    """Reads a CSV file of ours. A column that has no value holds floats, unless it is one of the `text_columns`."""
    types = dict.fromkeys(text_columns, "string")
    options = pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""])
    with reading(path):
        table = pyarrow.csv.read_csv(path, convert_options=options)
    return table.cast(pa.schema((one.name, "float64") if one.type == "null" else one for one in table.schema))


def write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value))


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a CSV file, or none if it is not there."""
    return read_csv(path).to_pylist() if path.exists() else []


def read_table(path: Path, columns: Sequence[str] | None = None, rows: pc.Expression | None = None) -> pa.Table:
    """Reads a Parquet file, or only some columns and the rows that pass a filter."""
    with reading(path):
        return pq.read_table(path, columns=columns and list(columns), filters=rows)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as stored:
        return dict(stored)
