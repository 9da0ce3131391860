"""Reads the tables and corpora that are named `hf:DATASET[:CONFIG]:SPLIT[+SPLIT]`, through `datasets`."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data import cells, files
from memojax.data.table import BLOCK
from memojax.errors import UserError, first_line
from memojax.options import HUB_PREFIX, cache_folder

# Its rows are all memorized, and its `index` is the row's place in the Pile, like `sequence_id` elsewhere.
_MEMORIZED_EVALS = "pythia-memorized-evals"
# A table of windows needs only its usual columns and perhaps one more `field`. A corpus gives this as the field.
EVERY_COLUMN = "*"


def fill_size(spec: str, model: str) -> str:
    """Replaces `{size}` with the size in the model's name, such as 70m or 2.8b."""
    if "{size}" not in spec:
        return spec
    name = Path(model.partition("@")[0]).name
    size = re.search(r"(?<![a-z\d.])\d+(\.\d+)?[mb](?![a-z\d])", name.lower())
    if size is None:
        raise UserError(f"{spec} has {{size}}, but the name of the model {model} has no size such as 70m or 2.8b")
    return spec.replace("{size}", size[0])


def parse(spec: str) -> tuple[str, list[str]]:
    """Returns the data set of an `hf:` spec, with its config if it has one, and the splits."""
    dataset, _, splits = spec.removeprefix(HUB_PREFIX).rpartition(":")
    if not dataset or not all(splits.split("+")):
        raise UserError(f"{spec} is not of the form hf:DATASET[:CONFIG]:SPLIT[+SPLIT]")
    return dataset, splits.split("+")


def read_splits(spec: str, field: str | None) -> Iterator[pa.Table]:
    """Yields the splits that the spec names, a block at a time. A fetched copy comes before the Hub."""
    dataset, splits = parse(spec)
    for split in splits:
        copy = _copy_path(dataset, split, field)
        if copy.exists():
            yield from files.arrow_blocks(copy, "parquet", files.RECORDS_AT_ONCE if field == EVERY_COLUMN else BLOCK)
        else:
            yield from _stream(dataset, split, field)


def fetch_corpus(spec: str) -> None:
    fetch_table(spec, EVERY_COLUMN)


def fetch_table(spec: str, field: str | None) -> None:
    """Keeps a copy of what `read_splits` reads, in place of any older one. Only its owner may read the copy."""
    dataset, splits = parse(spec)
    if Path(dataset.split(":")[0]).is_dir():  # It is on this machine already.
        return
    for split in splits:
        copy = _copy_path(dataset, split, field)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.parent.chmod(0o700)
        blocks = _stream(dataset, split, field)
        first = next(blocks, None)
        if first is None:
            raise UserError(f"the split {split} of {dataset} has no rows")
        with tempfile.TemporaryDirectory(dir=copy.parent) as folder:
            draft = Path(folder, "draft")
            with pq.ParquetWriter(draft, first.schema, compression="zstd") as writer:
                for block in itertools.chain([first], blocks):
                    writer.write_table(block)
            draft.chmod(0o600)
            draft.replace(copy)


def _copy_path(dataset: str, split: str, field: str | None) -> Path:
    """Returns where the fetched copy of a split is kept."""
    name = ":".join(filter(None, (dataset, split, field)))
    return cache_folder() / f"datasets/{quote(name, safe='')}.parquet"


def _stream(dataset: str, split: str, field: str | None) -> Iterator[pa.Table]:
    """Yields a split from the Hub. Without streaming, `datasets` would download and convert every split."""
    try:
        import datasets

        name_and_config = dataset.split(":", 1)
        rows = datasets.load_dataset(*name_and_config, split=split, streaming=True)
        if field == EVERY_COLUMN:
            yield from rows.with_format("arrow").iter(files.RECORDS_AT_ONCE)
            return
        is_memorized_evals = Path(dataset).name.endswith(_MEMORIZED_EVALS)
        names = _table_columns(rows.column_names or next(iter(rows), ()), field, is_memorized_evals)
        if datasets.load_dataset_builder(*name_and_config).name == "parquet":  # Only these columns are downloaded.
            rows = datasets.load_dataset(*name_and_config, split=split, streaming=True, columns=list(names))
        for block in rows.with_format("arrow").iter(BLOCK):
            block = block.select(list(names)).rename_columns(names)
            yield block.append_column("memorized", pa.repeat(True, len(block))) if is_memorized_evals else block
    except Exception as error:  # `datasets` passes on those of its file systems and HTTP libraries.
        raise UserError(
            f"cannot read the split {split} of {dataset} (to work offline, first run `memojax fetch`): {_cause(error)}"
        ) from None


def _cause(error: Exception) -> str:
    """Passes on why a split was not found or reached. Any other error of `datasets` may quote its rows."""
    is_from_hub = type(error).__module__.startswith(("huggingface_hub", "httpx", "requests"))
    is_about_name = str(error).startswith(("Bad split", "Config name", "BuilderConfig", "Dataset scripts"))
    if is_from_hub or is_about_name or isinstance(error, FileNotFoundError | ConnectionError | ImportError):
        return first_line(error)
    return f"its files are damaged, or do not have the same columns ({type(error).__name__})"


def _table_columns(headings: Iterable[str], field: str | None, index_is_id: bool) -> dict[str, str]:
    """Returns our name for each heading that a table of windows needs. It needs no text if it has tokens."""
    names = {heading: cells.column_name(heading) for heading in headings}
    if index_is_id and "index" in names:
        names["index"] = "sequence_id"
    usual = cells.READ - {"text"} if "tokens" in names.values() else cells.READ
    needed = {*usual, field and cells.field_name(field)}
    return {heading: name for heading, name in names.items() if cells.field_name(name) in needed}
