"""Reads the tables and corpora that are named `hf:DATASET[:CONFIG]:SPLIT[+SPLIT]`, through `datasets`."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data.cells import READ, column_name, field_name
from memojax.data.files import read_blocks
from memojax.data.table import BLOCK
from memojax.errors import UserError, first_line
from memojax.options import HUB_PREFIX, cache_folder

# Its rows are all memorized, and its `index` is the row's place in the Pile, like `sequence_id` elsewhere.
_MEMORIZED_EVALS = "pythia-memorized-evals"
_EVERY_COLUMN = "*"


def fill_size(spec: str, model: str) -> str:
    """Replaces `{size}` with the size in the model's name, such as 70m or 2.8b."""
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


def local_folder(spec: str) -> Path | None:
    """Returns the folder that an `hf:` spec names, if it is on this machine."""
    folder = Path(parse(spec)[0].split(":")[0])
    return folder if folder.is_dir() else None


def read_table(spec: str, field: str | None = None) -> Iterator[pa.Table]:
    """Yields the splits named, with only the columns that a table of windows uses, and `field`."""
    return _read(spec, field or "")


def read_corpus(spec: str) -> Iterator[pa.Table]:
    """Yields the splits named, with all their columns."""
    return _read(spec, _EVERY_COLUMN)


def fetch_table(spec: str, field: str | None = None) -> None:
    _fetch(spec, field or "")


def fetch_corpus(spec: str) -> None:
    _fetch(spec, _EVERY_COLUMN)


def _read(spec: str, extra: str) -> Iterator[pa.Table]:
    """A fetched copy comes before the Hub. `extra` names what to read beside a table's usual columns."""
    dataset, splits = parse(spec)
    for split in splits:
        copy = _copy_path(dataset, split, extra)
        yield from read_blocks(copy, size=_block(extra)) if copy.exists() else _stream(dataset, split, extra)


def _fetch(spec: str, extra: str) -> None:
    """Keeps a copy of what `_read` reads, in place of any older one. The data may be private, and so the copy is."""
    dataset, splits = parse(spec)
    for split in () if local_folder(spec) else splits:
        copy = _copy_path(dataset, split, extra)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.parent.chmod(0o700)
        blocks = _stream(dataset, split, extra)
        if (first := next(blocks, None)) is None:
            raise UserError(f"the split {split} of {dataset} has no rows")
        with tempfile.TemporaryDirectory(dir=copy.parent) as work:
            with pq.ParquetWriter(Path(work, copy.name), first.schema, compression="zstd") as writer:
                for block in itertools.chain([first], blocks):
                    writer.write_table(block)
            Path(work, copy.name).chmod(0o600)
            Path(work, copy.name).replace(copy)


def _block(extra: str) -> int:
    """A corpus's rows may be whole books, so fewer of them are read at once."""
    return 256 if extra == _EVERY_COLUMN else BLOCK


def _copy_path(dataset: str, split: str, extra: str) -> Path:
    name = ":".join(filter(None, (dataset, split, extra)))
    return cache_folder() / "datasets" / f"{quote(name, safe='')}.parquet"


def _stream(dataset: str, split: str, extra: str) -> Iterator[pa.Table]:
    try:
        yield from _read_split(dataset, split, extra)
    except Exception as error:  # `datasets` passes on those of its file systems and HTTP libraries.
        raise UserError(
            f"cannot read the split {split} of {dataset} (to work offline, first run `memojax fetch`): "
            f"{first_line(error)}"
        ) from error


def _read_split(dataset: str, split: str, extra: str) -> Iterator[pa.Table]:
    import datasets

    # Without streaming, `datasets` downloads and converts every split, whichever is asked for.
    path = dataset.split(":", 1)  # with the name of one of its configs, if that was given
    rows = datasets.load_dataset(*path, split=split, streaming=True)
    if extra == _EVERY_COLUMN:
        yield from rows.with_format("arrow").iter(_block(extra))
        return
    evals = dataset.rstrip("/").endswith(_MEMORIZED_EVALS)
    present = rows.column_names or list(next(iter(rows), ()))
    names = {name: "sequence_id" if evals and name == "index" else column_name(name) for name in present}
    unused = {"text"} if "tokens" in names.values() else set()
    needed = [name for name in present if names[name] in READ - unused or field_name(name) == field_name(extra)]
    if datasets.load_dataset_builder(*path).name == "parquet":
        rows = datasets.load_dataset(*path, split=split, streaming=True, columns=needed)
    for block in rows.with_format("arrow").iter(BLOCK):
        block = block.select(needed).rename_columns([names[name] for name in needed])
        yield block.append_column("memorized", pa.repeat(True, len(block))) if evals else block
