"""From the user's tables to checked `Samples`."""

import collections
import functools
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax import progress
from memojax.data import cells, files, hub, listing
from memojax.data.table import CATEGORIES, KNOWN, LOSSES, Samples, Stamp, memory_type, stamp_of, token_type
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.options import HUB_PREFIX
from memojax.shapes import PAPER, Shape, Windows

MOST_ROWS = 20_000_000
# At or below this `nl_scores`, EleutherAI calls a window code.
_CODE_BELOW = 0.45
_OPENING = 2048  # characters


def read_samples(
    inputs: Mapping[str, Iterable[pa.Table]], source: Source, code_detector: str, shape: Shape = PAPER
) -> tuple[Samples, dict[str, int]]:
    """Joins all inputs into one table, and counts each thing that was done to its rows."""
    counts: collections.Counter[str] = collections.Counter()
    tokens, tables, total = [], [], 0
    with progress.bar("Reading", None, "row", quiet_for=2) as bar:
        for name, blocks in inputs.items():
            start = 0
            for block in blocks:
                _require_room(name, total + len(block))
                windows, table = _convert(block, name, start, total, source, code_detector, shape, counts)
                tokens.append(windows)
                tables.append(table)
                start, total = start + len(block), total + len(block)
                bar.update(len(block))
            if not start:
                raise UserError(f"{name} has no rows")
    if not any(map(len, tokens)):
        raise UserError(f"{', '.join(inputs)}: every text is shorter than a window of {shape.length} tokens")
    samples = _join(tokens, tables, shape, counts)
    return samples, {what: count for what, count in counts.items() if count}


def open_tables(
    specs: Iterable[str],
    max_rows: int | None,
    field: str | None = None,
    optional: bool = False,
    length: int = PAPER.length,
) -> dict[str, Iterator[pa.Table]]:
    """Opens the first rows of each file, folder, glob or `hf:` table. What is known to be too long is refused unread.

    The column `field` takes the place of `text` and `tokens`. A table may lack it only if it is `optional`.
    """
    tables, total = {}, 0
    for spec in specs:
        if spec.startswith(HUB_PREFIX):
            blocks = hub.read_table(spec, field)
        else:
            paths = table_files(spec)
            stated = sum(files.stated_rows(path, length) for path in paths)
            _require_room(spec, total := total + min(stated, max_rows or sys.maxsize))
            read = functools.partial(
                files.read_blocks, wanted=(*filter(None, [field]), "text", "tokens"), length=length
            )
            blocks = itertools.chain.from_iterable(map(read, paths))
        blocks = _first_rows(blocks, max_rows)
        tables[spec] = map(functools.partial(_use_field, spec, field, optional), blocks) if field else blocks
    return tables


def table_files(spec: str) -> list[Path]:
    """Returns the file itself, or the files of a folder or a glob without those that only describe the data."""
    found = listing.find_files([Path(spec).expanduser()])
    data = [path for path in found.files if not listing.METADATA.fullmatch(path.name) and path.suffix != ".idx"]
    return [path for path in found.files if path in found.named] or data


def _use_field(name: str, field: str, optional: bool, block: pa.Table) -> pa.Table:
    """Renames `field` to `text`, or to `tokens` if it holds ids. The table's own such columns become input_NAME."""
    headings = block.column_names
    alike = [heading for heading in headings if cells.field_name(heading) == cells.field_name(field)]
    if not alike and optional:
        return block
    if not alike:
        raise UserError(f"{name} has no `{field}` column (it has {', '.join(headings):.200})")
    chosen = headings.index(field if field in headings else alike[0])
    holds_ids = cells.column_name(field) == "tokens" or pa.types.is_nested(block.schema[chosen].type)
    names = [f"input_{one}" if cells.column_name(one) in ("text", "tokens") else one for one in headings]
    names[chosen] = "tokens" if holds_ids else "text"
    return block.rename_columns(names).replace_schema_metadata(block.schema.metadata)


def _require_room(name: str, rows: int) -> None:
    if rows > MOST_ROWS:
        raise UserError(f"{name}: more than {MOST_ROWS:,} rows; --max_rows takes the first of each input")


def _first_rows(blocks: Iterable[pa.Table], limit: int | None) -> Iterator[pa.Table]:
    for block in blocks:
        if len(block):
            yield block[:limit]
        if limit is not None and (limit := limit - len(block)) <= 0:
            return


def _convert(
    block: pa.Table,
    name: str,
    start: int,
    first_id: int,
    source: Source,
    detector: str,
    shape: Shape,
    counts: collections.Counter,
) -> tuple[Windows, pa.Table]:
    def place(row: int) -> str:
        return f"{name}, row {start + row + 1}"

    given = named_columns(block, name)
    stamp = stamp_of(block.schema)
    kept = np.ones(len(block), bool)
    if "tokens" in given:
        _check_stamp(stamp, source, shape, name)
        tokens = cells.token_ids(given.pop("tokens"), place, shape.length)
    elif "text" in given:
        tokens, kept = _tokenize(given["text"], source, name, shape.length, counts)
    else:
        raise UserError(f"{name} has no `tokens` or `text` column (it has {', '.join(block.column_names)!s:.200})")
    vocab = source.vocab_size
    if tokens.min() < 0 or tokens.max() >= vocab:
        row, position = np.argwhere((tokens < 0) | (tokens >= vocab))[0]
        raise UserError(
            f"{place(row)}: token id {tokens[row, position]:.0f} is out of the model's range 0 to {vocab - 1}"
        )

    ids = given.pop("sequence_id", pa.array(np.arange(first_id, first_id + len(block))))
    known = _known_columns(given, name, place, detector, ours=bool(stamp))
    if stamp and stamp.weights_sha256 != source.digest:
        given = {name: column for name, column in given.items() if name not in LOSSES}
        if known.pop("claimed_memorized", None) is not None:
            counts["rows labelled by another model, and labelled anew"] += len(block)
    table = pa.table({"sequence_id": cells.sequence_ids(ids, place), **known, **given})
    return tokens[kept].astype(token_type(vocab)), table.filter(kept)


def named_columns(block: pa.Table, name: str) -> dict[str, pa.Array]:
    """Returns the block's columns, with our names for those that we read."""
    given: dict[str, pa.Array] = {}
    for index, (heading, column) in enumerate(zip(block.column_names, block.columns, strict=True)):
        ours = cells.column_name(heading) or f"column_{index + 1}"
        if ours in given and ours in cells.READ:
            raise UserError(f"{name} has two columns that mean `{ours}`")
        array = column.combine_chunks()
        given[f"{ours}_{index + 1}" if ours in given else ours] = (
            array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        )
    return given


def _known_columns(
    given: dict[str, pa.Array], name: str, place: cells.Place, detector: str, ours: bool
) -> dict[str, np.ndarray]:
    """Takes from `given` the columns that we use. One that we would overwrite stays there, as input_NAME."""
    for column in ("category", "verified", "claimed_memorized", *(() if detector == "column" else ("is_code",))):
        if column in given:
            values = given.pop(column)
            if not ours and not (column == "category" and all(v in (*CATEGORIES, None) for v in values.to_pylist())):
                given[f"input_{column}"] = values
    known = {column: cells.numbers(given.pop(column), column, place) for column in KNOWN if column in given}

    def score(column: str, low: float, high: float) -> np.ndarray:
        values = cells.numbers(given[column], column, place).astype(np.float32)
        return np.where(np.isnan(values), np.nan, (values >= low) & (values <= high))

    if "memorized" in known:
        known["claimed_memorized"] = known.pop("memorized")
    elif "memorization_score" in given and not ours:
        known["claimed_memorized"] = score("memorization_score", 1, 1)
    if detector == "column" and "is_code" not in known:
        if "nl_scores" not in given:
            raise UserError(f"code_detector=column needs an `is_code` or `nl_scores` column, and {name} has neither")
        known["is_code"] = score("nl_scores", 0, _CODE_BELOW)
    return {column: values.astype(memory_type(column)) for column, values in known.items()}


def _check_stamp(stamp: Stamp | None, source: Source, shape: Shape, name: str) -> None:
    if stamp and source.tokenizer and stamp.tokenizer_sha256 not in (None, source.tokenizer.fingerprint):
        raise UserError(f"{name} holds the ids of the tokenizer of {stamp.tokenizer}, not those of {source.name}")
    if stamp and tuple(stamp.shape) != shape:
        raise UserError(
            "{} was labelled with --prefix_length={} --suffix_length={}; give those".format(name, *stamp.shape)
        )


def texts_of(column: pa.Array, name: str) -> Iterator[str]:
    """Yields each cell of a `text` column. A null is an empty text, and any other type is refused."""
    if not cells.is_text(column) and not pa.types.is_null(column.type):
        raise UserError(f"{name}: `text` must hold text, not {column.type}")
    return (cell.as_py() or "" for cell in column)


def _tokenize(
    texts: pa.Array, source: Source, name: str, length: int, counts: collections.Counter
) -> tuple[Windows, np.ndarray]:
    """Only each text's opening is tokenized, since a tokenizer takes about 100 bytes of memory for a byte of text."""
    openings = (text[:_OPENING] for text in texts_of(texts, name))
    tokenizer = source.need_tokenizer(f"read the text of {name}")
    tokens, lengths = np.zeros((len(texts), length), np.int32), np.zeros(len(texts), int)
    for start in range(0, len(texts), 256):
        for row, ids in enumerate(tokenizer.encode(batch := list(itertools.islice(openings, 256))), start):
            # The tokens just before the cut may not be the whole text's, so the window must end well before it.
            opening, size = batch[row - start], _OPENING
            while len(opening) == size and len(ids) < 2 * length:
                ids = tokenizer.encode(opening := texts[row].as_py()[: (size := 4 * size)])
            tokens[row, : len(ids)], lengths[row] = ids[:length], len(ids)
    counts[f"texts cut to their first {length} tokens"] += int((lengths > length).sum())
    counts[f"texts of fewer than {length} tokens, left out"] += int((lengths < length).sum())
    return tokens, lengths >= length


def _join(blocks: list[Windows], tables: list[pa.Table], shape: Shape, counts: collections.Counter) -> Samples:
    """Rows with one id and the same tokens are one row, the first. `blocks` is emptied, to save memory."""
    table = _concatenate(tables)
    ids = table["sequence_id"].combine_chunks()
    if cells.is_text(ids) and pc.all(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,17})(\.0)?$")).as_py():
        ids = pc.replace_substring(ids, ".0", "").cast(pa.int64())
    code = np.array(ids.dictionary_encode().indices)  # numbered in order of first appearance
    first = np.r_[True, code[1:] > np.maximum.accumulate(code)[:-1]]
    tokens, start = np.empty((first.sum(), shape.length), blocks[0].dtype), 0
    while blocks:
        block = blocks.pop(0)
        rows, new = code[start : start + len(block)], first[start : start + len(block)]
        tokens[rows[new]] = block[new]
        if (differing := np.flatnonzero(~new)[(tokens[rows[~new]] != block[~new]).any(1)]).size:
            raise UserError(f"two different windows have the sequence_id {ids[start + differing[0]].as_py()!r}")
        start += len(block)
    counts["rows that repeat another's id and tokens, left out"] += int((~first).sum())
    table = table.drop_columns("sequence_id").filter(first)
    columns = {name: table[name].to_numpy().copy() for name in KNOWN if name in table.column_names}
    if "claimed_memorized" in columns:
        columns["memorized"] = columns["claimed_memorized"].copy()
    carried = {name: table[name] for name in table.column_names if name not in KNOWN}
    return Samples(ids.filter(first), tokens, shape, columns, carried)


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """A column whose blocks have types that don't mix becomes text."""
    for name in {name for table in tables for name in table.column_names}:
        holders = [index for index, table in enumerate(tables) if name in table.column_names]
        try:
            pa.unify_schemas([tables[index].select([name]).schema for index in holders], promote_options="permissive")
        except pa.ArrowException:
            for index in holders:
                text = [
                    v if isinstance(v, str | None) else json.dumps(v, default=str)
                    for v in tables[index][name].to_pylist()
                ]
                place = tables[index].column_names.index(name)
                tables[index] = tables[index].set_column(place, name, pa.array(text, pa.string()))
    return pa.concat_tables(tables, promote_options="permissive")
