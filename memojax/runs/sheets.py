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

_TEXT = ("taxonomy", "skipped", "label", "note", "condition", "control", "target", "category", "heads_knocked_out")
_COUNTS = ("classes", "repeats", "layer", "head", "windows", "documents")


def write_csv(rows: Sequence[Mapping[str, Any]], path: Path, columns: Iterable[str] = ()) -> None:
    """Any other columns follow `columns`. Text that a spreadsheet would take for a formula gets an apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, list(dict.fromkeys([*columns, *(n for row in rows for n in row)])), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)


def read_csv(path: Path) -> pa.Table:
    """A column's type does not depend on its values."""
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        names = next(csv.reader(file), [])
        types = {n: pa.string() if n in _TEXT else pa.int64() if n in _COUNTS else pa.float64() for n in names}
        options = pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""])
        return pyarrow.csv.read_csv(path, convert_options=options)


def write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value), encoding="utf-8")


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a CSV file, or none if it is not there."""
    return read_csv(path).to_pylist() if path.exists() else []


def read_table(path: Path, columns: Sequence[str] | None = None, rows: pc.Expression | None = None) -> pa.Table:
    with reading(path):
        return pq.read_table(path, columns=columns and list(columns), filters=rows)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as stored:
        return dict(stored)
