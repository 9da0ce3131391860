"""Tables named `hf:DATASET[:CONFIG]:SPLIT[+SPLIT]`, read through `datasets`."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from memojax.config import HUB_PREFIX, cache_folder
from memojax.errors import UserError, first_line
from memojax.samples.cells import READ, column_name
from memojax.samples.files import read_file
from memojax.samples.table import BLOCK

# Its rows are all memorized, and its `index` is the row's place in the Pile, like `sequence_id` elsewhere.
_MEMORIZED_EVALS = "pythia-memorized-evals"


def fill_size(spec: str, model: str) -> str:
    """`{size}` becomes the size in the model's name: 70m, 2.8b, ..."""
    if "{size}" not in spec:
        return spec
    size = re.search(r"(?<![a-z\d.])\d+(\.\d+)?[mb](?![a-z\d])", model.partition("@")[0].rpartition("/")[2].lower())
    if size is None:
        raise UserError(f"{spec} has {{size}}, but the name of the model {model} has no size such as 70m or 2.8b")
    return spec.replace("{size}", size[0])


def parse(spec: str) -> tuple[str, list[str]]:
    dataset, _, splits = spec.removeprefix(HUB_PREFIX).rpartition(":")
    if not dataset or not all(splits.split("+")):
        raise UserError(f"{spec} is not of the form hf:DATASET[:CONFIG]:SPLIT[+SPLIT]")
    return dataset, splits.split("+")


def read_dataset(spec: str, block: int = BLOCK) -> Iterator[pa.Table]:
    """Only the splits named, and of them only the columns that we use. A fetched copy comes before the Hub."""
    dataset, splits = parse(spec)
    for split in splits:
        copy = _copy_path(dataset, split)
        yield from read_file(copy) if copy.exists() else _stream(dataset, split, block)


def fetch_dataset(spec: str) -> None:
    """Keep a copy of what `read_dataset` reads, in place of any older one."""
    dataset, splits = parse(spec)
    for split in () if Path(dataset).exists() else splits:
        copy = _copy_path(dataset, split)
        copy.parent.mkdir(parents=True, exist_ok=True)
        blocks = _stream(dataset, split)
        if (first := next(blocks, None)) is None:
            raise UserError(f"the split {split} of {dataset} has no rows")
        with tempfile.TemporaryDirectory(dir=copy.parent) as work:
            with pq.ParquetWriter(Path(work, copy.name), first.schema, compression="zstd") as writer:
                for block in itertools.chain([first], blocks):
                    writer.write_table(block)
            Path(work, copy.name).replace(copy)


def _copy_path(dataset: str, split: str) -> Path:
    return cache_folder() / "datasets" / f"{quote(f'{dataset}:{split}', safe='')}.parquet"


def _stream(dataset: str, split: str, block: int = BLOCK) -> Iterator[pa.Table]:
    try:
        yield from _read_split(dataset, split, block)
    except Exception as error:  # It passes on those of its file systems and HTTP libraries.
        raise UserError(
            f"cannot read the split {split} of {dataset} (to work offline, first run `memojax fetch`): "
            f"{first_line(error)}"
        ) from error


def _read_split(dataset: str, split: str, size: int) -> Iterator[pa.Table]:
    import datasets

    # Without streaming, `datasets` downloads and converts every split, whichever is asked for.
    path = dataset.split(":", 1)  # with the name of one of its configs, if that was given
    rows = datasets.load_dataset(*path, split=split, streaming=True)
    evals = dataset.rstrip("/").endswith(_MEMORIZED_EVALS)
    present = rows.column_names or list(next(iter(rows), ()))
    names = {name: "sequence_id" if evals and name == "index" else column_name(name) for name in present}
    unused = {"text"} if "tokens" in names.values() else set()
    needed = [name for name in present if names[name] in READ - unused]
    if datasets.load_dataset_builder(*path).name == "parquet":
        rows = datasets.load_dataset(*path, split=split, streaming=True, columns=needed)
    for block in rows.with_format("arrow").iter(size):
        block = block.select(needed).rename_columns([names[name] for name in needed])
        yield block.append_column("memorized", pa.repeat(True, len(block))) if evals else block
