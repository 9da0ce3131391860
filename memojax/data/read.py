"""From the user's tables to checked `Samples`."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax import progress
from memojax.data import cells, field_names, files, hub, listing
from memojax.data.table import CATEGORIES, KNOWN, LOSSES, Samples, memory_type, stamp_of, token_type
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.options import HUB_PREFIX
from memojax.shapes import PAPER, Shape, Windows

MOST_ROWS = 20_000_000
_CODE_NL_SCORE = 0.45  # At or below this `nl_scores`, EleutherAI calls a window code.
_OPENING = 2048  # characters of a text that are tokenized at first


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

    def first_blocks(spec: str) -> Iterator[pa.Table]:
        rows_left = max_rows or MOST_ROWS + 1
        if spec.startswith(HUB_PREFIX):
            blocks = hub.read_splits(spec, field)
        else:
            paths = table_files(spec)
            _require_room(spec, min(rows_left, sum(files.stated_rows(path, length) for path in paths)))
            headings = (field or "text", "text", "tokens")
            blocks = (block for path in paths for block in files.read_blocks(path, headings, length))
        for block in filter(len, blocks):
            block = block[:rows_left]
            yield _use_field(block, spec, field, optional) if field else block
            rows_left -= len(block)
            if not rows_left:
                return

    return {spec: first_blocks(spec) for spec in specs}


def table_files(spec: str) -> list[Path]:
    """Returns the file itself, or the files of a folder or a glob without those that only describe the data."""
    found = listing.find_files([Path(spec).expanduser()])
    return [
        path
        for path in found.files
        if path in found.named or not (listing.METADATA.fullmatch(path.name) or path.suffix == ".idx")
    ]


def _use_field(block: pa.Table, spec: str, field: str, optional: bool) -> pa.Table:
    """Renames `field` to `text`, or to `tokens` if it holds ids. The table's own such columns become input_NAME."""
    headings = block.column_names
    alike = [heading for heading in headings if cells.field_name(heading) == cells.field_name(field)]
    if not alike:
        if optional:
            return block
        raise UserError(f"{spec} has no `{field}` column (it has {field_names.listed(headings)})")
    chosen = field if field in headings else alike[0]
    holds_ids = cells.column_name(field) == "tokens" or pa.types.is_nested(block[headings.index(chosen)].type)
    names = {heading: f"input_{heading}" for heading in headings if cells.column_name(heading) in ("text", "tokens")}
    names[chosen] = "tokens" if holds_ids else "text"
    return block.rename_columns(names).replace_schema_metadata(block.schema.metadata)


def _require_room(spec: str, rows: int) -> None:
    if rows > MOST_ROWS:
        raise UserError(f"{spec}: more than {MOST_ROWS:,} rows; --max_rows takes the first of each input")


def read_samples(
    inputs: Mapping[str, Iterable[pa.Table]], source: Source, code_detector: str, shape: Shape = PAPER
) -> tuple[Samples, dict[str, int]]:
    """Checks the blocks of all inputs and joins them into one table. It also counts what was done to their rows."""
    counts: collections.Counter[str] = collections.Counter()
    window_blocks = []
    tables = []
    places = []
    total_rows = 0
    with progress.bar("Reading", None, "row", quiet_for=2) as bar:
        for spec, blocks in inputs.items():
            first_row = 0
            for block in blocks:
                _require_room(spec, total_rows + len(block))
                windows, table, place = _convert(
                    block, spec, first_row, total_rows, source, code_detector, shape, counts
                )
                window_blocks.append(windows)
                tables.append(table)
                places.append(place)
                first_row += len(block)
                total_rows += len(block)
                bar.update(len(block))
            if not first_row:
                raise UserError(f"{spec} has no rows")
    if not any(map(len, tables)):
        raise UserError(f"{', '.join(inputs)}: every text is shorter than a window of {shape.length} tokens")
    samples = _join(window_blocks, tables, places, shape)
    counts["rows that repeat another's id and tokens, left out"] = sum(map(len, tables)) - len(samples)
    return samples, {what: count for what, count in counts.items() if count}


def _convert(
    block: pa.Table,
    spec: str,
    first_row: int,
    first_default_id: int,
    source: Source,
    code_detector: str,
    shape: Shape,
    counts: collections.Counter,
) -> tuple[Windows, pa.Table, cells.Place]:
    """Checks one block of a user's table, and returns its windows, its other columns, and where each row was."""

    def place(row: int) -> str:
        return f"{spec}, row {first_row + row + 1}"

    columns = named_columns(block, spec)
    stamp = stamp_of(block.schema)
    if stamp and source.tokenizer and stamp.tokenizer_sha256 not in (None, source.tokenizer.fingerprint):
        raise UserError(f"{spec} holds the ids of the tokenizer of {stamp.tokenizer}, not those of {source.name}")
    if stamp and tuple(stamp.shape) != shape:
        raise UserError(
            f"{spec} was labelled with --prefix_length={stamp.shape[0]} --suffix_length={stamp.shape[1]}; give those"
        )

    is_kept = np.ones(len(block), bool)
    if "tokens" in columns:
        tokens = cells.token_ids(columns.pop("tokens"), place, shape.length)
    elif "text" in columns:
        tokens, lengths = _tokenize_openings(columns["text"], source, spec, shape.length)
        is_kept = lengths >= shape.length
        counts[f"texts cut to their first {shape.length} tokens"] += int(np.sum(lengths > shape.length))
        counts[f"texts of fewer than {shape.length} tokens, left out"] += int(np.sum(~is_kept))
    else:
        raise UserError(f"{spec} has no `tokens` or `text` column (it has {field_names.listed(block.column_names)})")
    vocab = source.vocab_size
    if tokens.min() < 0 or tokens.max() >= vocab:
        row, position = np.argwhere((tokens < 0) | (tokens >= vocab))[0]
        raise UserError(f"{place(row)}: the id of token {position + 1} is out of the model's range 0 to {vocab - 1}")

    default_ids = pa.array(first_default_id + np.arange(len(block)))
    columns["sequence_id"] = cells.sequence_ids(columns.get("sequence_id", default_ids), place)
    _set_aside_overwritten(columns, code_detector, is_ours=bool(stamp))
    _parse_known_columns(columns, place, code_detector, is_ours=bool(stamp))
    if stamp and stamp.weights_sha256 != source.digest:
        if "claimed_memorized" in columns:
            counts["rows labelled by another model, and labelled anew"] += len(block)
        for name in ("claimed_memorized", *LOSSES):
            columns.pop(name, None)
    windows: Windows = tokens[is_kept].astype(token_type(vocab))
    return windows, pa.table(columns).filter(is_kept), lambda row: place(np.flatnonzero(is_kept)[row])


def named_columns(block: pa.Table, spec: str) -> dict[str, pa.Array]:
    """Returns the block's columns, with our names for those that we read."""
    columns = {}
    for heading, column in zip(block.column_names, block.columns, strict=True):
        name = cells.column_name(heading)
        if name in columns:
            meaning = f"`{name}`" if name in cells.READ else "the same"
            raise UserError(f"{spec} has two columns that mean {meaning}")
        array = column.combine_chunks()
        columns[name] = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    return columns


def _set_aside_overwritten(columns: dict[str, pa.Array], code_detector: str, is_ours: bool) -> None:
    """Renames each column that memojax would overwrite to input_NAME, or drops it if memojax wrote it."""
    for name in ("category", "verified", "claimed_memorized", "is_code"):
        if name not in columns or (name, code_detector) == ("is_code", "column"):
            continue
        column = columns.pop(name)
        has_our_categories = name == "category" and all(value in (*CATEGORIES, None) for value in column.to_pylist())
        if not is_ours and not has_our_categories:
            columns[f"input_{name}"] = column


def _parse_known_columns(columns: dict[str, pa.Array], place: cells.Place, code_detector: str, is_ours: bool) -> None:
    """Turns the `KNOWN` columns into floats, in place, and derives flags that are missing from EleutherAI's scores."""

    def is_between(name: str, low: float, high: float) -> np.ndarray:
        scores = cells.checked_floats(columns[name], name, place).astype(np.float32)
        return np.where(np.isnan(scores), scores, (scores >= low) & (scores <= high))

    for name in KNOWN:
        if name in columns:
            columns[name] = cells.checked_floats(columns[name], name, place).astype(memory_type(name))
    if "memorized" in columns:
        columns["claimed_memorized"] = columns.pop("memorized")
    elif "memorization_score" in columns and not is_ours:
        columns["claimed_memorized"] = is_between("memorization_score", 1, 1)
    if code_detector == "column" and "is_code" not in columns:
        if "nl_scores" not in columns:
            raise UserError(f"{place(0)}: code_detector=column needs an `is_code` or `nl_scores` column")
        columns["is_code"] = is_between("nl_scores", 0, _CODE_NL_SCORE)


def texts_of(column: pa.Array, spec: str) -> list[str]:
    """Returns the cells of a `text` column. A null is an empty text, and any other type is refused."""
    if not cells.is_text(column) and column.type != "null":
        raise UserError(f"{spec}: `text` must hold text, not {cells.type_name(column.type)}")
    return [text or "" for text in column.to_pylist()]


def _tokenize_openings(column: pa.Array, source: Source, spec: str, length: int) -> tuple[Windows, np.ndarray]:
    """Returns the first `length` tokens of each text, padded with zeros, and how many tokens were seen of it.

    Only each text's opening is tokenized, since a tokenizer takes about 100 bytes of memory for a byte of text.
    """
    tokenizer = source.need_tokenizer(f"read the text of {spec}")
    tokens = np.zeros((len(column), length), np.int32)
    lengths = []
    for start in range(0, len(column), files.RECORDS_AT_ONCE):
        texts = texts_of(column.slice(start, files.RECORDS_AT_ONCE), spec)
        for row, ids in enumerate(tokenizer.encode([text[:_OPENING] for text in texts])):
            # The tokens just before the cut may not be the whole text's, so the window must end well before it.
            cut = _OPENING
            while cut < len(texts[row]) and len(ids) < 2 * length:
                cut *= 4
                ids = tokenizer.encode(texts[row][:cut])
            tokens[start + row, : len(ids)] = ids[:length]
            lengths.append(len(ids))
    return tokens, np.array(lengths)


def _join(window_blocks: list[Windows], tables: list[pa.Table], places: list[cells.Place], shape: Shape) -> Samples:
    """Joins the blocks, and keeps only the first row of each id. `window_blocks` is emptied, to save memory."""
    names = dict.fromkeys(name for table in tables for name in table.column_names)
    columns = {name: _join_column(name, tables) for name in names}
    ids = columns.pop("sequence_id").combine_chunks()
    if cells.is_text(ids) and pc.all(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,17})(\.0)?$")).as_py():
        ids = pc.replace_substring(ids, ".0", "").cast("int64")

    # Arrow numbers the ids in the order of their first appearance, which gives each its row in the result.
    new_rows = np.array(ids.dictionary_encode().indices)
    is_first = np.diff(np.maximum.accumulate(new_rows), prepend=-1) > 0
    ids = ids.filter(is_first)
    tokens = np.empty((len(ids), shape.length), window_blocks[0].dtype)
    start = 0
    for place in places:
        windows = window_blocks.pop(0)
        own = slice(start, start + len(windows))
        rows = new_rows[own]
        tokens[rows[is_first[own]]] = windows[is_first[own]]
        differs = (tokens[rows] != windows).any(1)
        if differs.any():
            raise UserError(f"{place(differs.argmax())}: an earlier row has the same `sequence_id` and another window")
        start = own.stop

    known = {name: columns.pop(name).to_numpy()[is_first] for name in KNOWN if name in columns}
    if "claimed_memorized" in known:
        known["memorized"] = known["claimed_memorized"].copy()
    return Samples(ids, tokens, shape, known, {name: column.filter(is_first) for name, column in columns.items()})


def _join_column(name: str, tables: list[pa.Table]) -> pa.ChunkedArray:
    """Joins one column of all tables, with nulls for those that lack it. If its types don't mix, it becomes text."""
    parts = [table[name] if name in table.column_names else pa.nulls(len(table)) for table in tables]
    try:
        return pa.concat_tables([pa.table({name: part}) for part in parts], promote_options="permissive")[name]
    except pa.ArrowException:
        return pa.chunked_array([cells.as_text(part.to_pylist()) for part in parts], "string")
