"""Writes a file of a corpus again in its own form, with each record changed, kept or dropped."""

import csv
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data import files
from memojax.data.cells import is_id_list
from memojax.data.formats import FileKind, open_text, opening, shown, unpacked

KINDS = ("json", "csv", "parquet", "text")

Change = Callable[[str, Any], Any]  # takes a record's name and its value, and returns None to drop it


def rewrite(path: Path, kind: FileKind, headings: Iterable[str], out: Path, change: Change) -> None:
    """Records are named as the audit names them. Text is written in UTF-8, and compressed as the name of `out` says."""
    from xopen import xopen

    name = shown(path)
    if kind == "parquet":
        _rewrite_parquet(path, out, lambda number, record: change(f"{name}:{number}", record))
        return
    with opening(path), open_text(path, newline="") as original:
        first_line = next((line for line in original if not line.isspace()), "")
    with (
        open_text(path, newline="") as original,
        xopen(out, "wt", threads=0, encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if kind == "text":
            file.write(change(name, original.read()) or "")
        elif kind == "json" and _is_record(first_line):
            for number, line in enumerate(original, 1):
                file.write(line if line.isspace() else _changed_line(f"{name}:{number}", line, change))
        else:
            changed = (change(f"{name}:{number}", one) for number, one in files.read_records(path, kind, headings))
            records = [record for record in changed if record is not None]
            if kind == "json":
                json.dump(records, file, ensure_ascii=False, indent=2)
            elif records:
                _write_csv(records, max(",;\t|", key=first_line.count), file)


def _is_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except ValueError:
        return False
    return not isinstance(value, list) or is_id_list(value)


def _changed_line(name: str, line: str, change: Change) -> str:
    """Returns a line of JSON Lines after the change. One that needs none stays as it is spelled."""
    record = json.loads(line.lstrip("\ufeff"))
    changed = change(name, record)
    if changed is None:
        return ""
    return line if changed == record else json.dumps(changed, ensure_ascii=False) + line[len(line.rstrip("\r\n")) :]


def _write_csv(records: list[files.Record], delimiter: str, file: IO[str]) -> None:
    writer = csv.DictWriter(file, records[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)


def _rewrite_parquet(path: Path, out: Path, change: Callable[[int, Any], Any]) -> None:
    with unpacked(path) as plain, pq.ParquetFile(plain) as table, pq.ParquetWriter(out, table.schema_arrow) as writer:
        first = 1
        for batch in table.iter_batches():
            changed = (change(number, record) for number, record in enumerate(batch.to_pylist(), first))
            writer.write_table(pa.Table.from_pylist(list(filter(None, changed)), batch.schema))
            first += len(batch)
