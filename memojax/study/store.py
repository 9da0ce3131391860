"""Pooled attention on disk, in parts that are written once and never changed.

A part is a folder with `maps`, a zarr3 array [window, pooling, layer, cell] of float16, and `rows.parquet`, which says
which window each row is. The caller makes a part appear whole, by renaming it.
"""

import functools
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorstore as ts
from jaxtyping import Float16

from memojax.data.table import token_lists, token_rows
from memojax.errors import UserError, reading, tensorstore_writing
from memojax.shapes import PAPER, POOLINGS, Rows, Shape, Suffixes, Windows

Cells = Float16[np.ndarray, "window pooling layer cell"]


def window_bytes(layers: int, shape: Shape = PAPER) -> int:
    """Returns the size of one window's pooled attention, in float16."""
    return len(POOLINGS) * layers * shape.cells * 2


def part_name(number: int) -> str:
    return f"part-{number:06}"


def _spec(part: Path) -> dict:
    """Tells TensorStore where a part's array is."""
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(part.resolve() / "maps")}}


def write_part(part: Path, ids: pa.Array, windows: Windows, greedy_suffixes: Suffixes, cells: Cells) -> None:
    """Writes a part. Its maps are one file, in which each window can be read alone and has its own checksum."""
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    metadata = {
        "shape": cells.shape,
        "data_type": "float16",
        "fill_value": "NaN",
        "dimension_names": ["window", "pooling", "layer", "cell"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": cells.shape}},
        "codecs": [
            {"name": "sharding_indexed", "configuration": {"chunk_shape": [1, *cells.shape[1:]], "codecs": codecs}}
        ],
    }
    with tensorstore_writing():
        ts.open(_spec(part) | {"metadata": metadata}, create=True).result().write(cells).result()
    rows = {"sequence_id": ids, "tokens": token_lists(windows), "greedy_suffix": token_lists(greedy_suffixes)}
    pq.write_table(pa.table(rows), part / "rows.parquet")


class Store:
    """The parts that a folder holds now. Their rows are numbered through, in the order of the parts."""

    def __init__(self, folder: Path, layers: int, shape: Shape = PAPER) -> None:
        self.folder, self.layers, self.shape = folder, layers, shape
        self._parts = sorted(folder.glob("part-*"))
        self.next_part = int(self._parts[-1].name.removeprefix("part-")) + 1 if self._parts else 0
        tables = []
        for part in self._parts:
            with reading(part):
                tables.append(pq.read_table(part / "rows.parquet"))

        def joined(column: str, length: int) -> np.ndarray:
            return np.vstack([np.empty((0, length), np.int32), *(token_rows(one[column], length) for one in tables)])

        self.windows: Windows = joined("tokens", shape.length)
        self.greedy_suffixes: Suffixes = joined("greedy_suffix", shape.suffix)
        self.ids = [id_ for table in tables for id_ in table["sequence_id"].to_pylist()]
        self._row_of = {id_: row for row, id_ in enumerate(self.ids)}
        self._first_rows = np.cumsum([0, *map(len, tables)])
        self._maps = functools.cache(lambda part: ts.open(_spec(part) | {"fill_missing_data_reads": False}).result())

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: list) -> Rows:
        """Returns each id's row, or -1 if the store lacks it."""
        return np.array([self._row_of.get(id_, -1) for id_ in ids], int)

    def rows(self, ids: list) -> Rows:
        """Returns each id's row, and refuses an id that the store lacks."""
        rows = self.find(ids)
        if -1 in rows:
            raise UserError(f"{self.folder} holds no attention for the sequence_id {ids[rows.argmin()]!r}")
        return rows

    def read(self, rows: Rows, out: Cells | None = None) -> Cells:
        """Returns the rows' attention, in `out` if that is given. A damaged window is an error, never zeros."""
        if out is None:
            out = np.empty((len(rows), len(POOLINGS), self.layers, self.shape.cells), np.float16)
        part_numbers = self._first_rows.searchsorted(rows, "right") - 1
        # Each run of rows from one part goes straight into its place, and all runs are read at once.
        run_starts = np.flatnonzero(np.diff(part_numbers, prepend=-1))
        reads = []
        for start, stop in itertools.pairwise([*run_starts, len(rows)]):
            number = part_numbers[start]
            part = self._parts[number]
            with reading(part):
                source = self._maps(part)[rows[start:stop] - self._first_rows[number]]
                reads.append((part, ts.array(out[start:stop], copy=False, write=True).write(source)))
        for part, read in reads:
            with reading(part):
                read.result()
        return out
