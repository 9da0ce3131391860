"""The cells of a user's table, as the values that they stand for."""

import functools
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data.table import KNOWN
from memojax.errors import UserError
from memojax.shapes import Windows

# Says where a row of the block is, for a message.
Place = Callable[[int], str]

READ = {*KNOWN, "sequence_id", "tokens", "text", "memorization_score", "nl_scores"}
_ALIASES = {"input_ids": "tokens", "token_ids": "tokens"}
_WORDS = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0}
_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
# [1, 2] and 1 2, but also array([1, 2], dtype=int32), tensor([1, 2]) and [np.int64(1), np.int64(2)].
_WRAPPING = re.compile(r"dtype=[\w.]+|array|tensor|np\.u?int\d+|[\[\](){},;]")


@functools.lru_cache(maxsize=4096)
def column_name(heading: str) -> str:
    """Returns our name for a column that we read, whatever its case and spaces. Other headings stay as they are."""
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    name = _ALIASES.get(name, name)
    return name if name in READ else heading


@functools.lru_cache(maxsize=4096)
def field_name(heading: str) -> str:
    """Returns a spelling in which two headings are equal if they differ only in case and spaces."""
    return re.sub(r"[\s-]+", "_", column_name(heading).strip().lower())


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def as_floats(column: pa.Array, counts: bool = False) -> np.ndarray:
    """NaN for a blank, 0 and 1 for flags, and infinity for what is not a number."""
    if is_text(column):
        distinct = column.cast(pa.large_string()).fill_null("").dictionary_encode()
        parsed = np.array([_number(cell, counts) for cell in distinct.dictionary.to_pylist()])
        return parsed[np.array(distinct.indices)]
    try:
        return np.array(column.cast(pa.float64(), safe=False))
    except pa.ArrowException:
        return np.full(len(column), np.inf)


def numbers(column: pa.Array, name: str, place: Place) -> np.ndarray:
    """`as_floats`, checked against what the column of that name may hold."""
    counts = name == "sequence_duplicates"
    values = as_floats(column, counts)
    if counts:
        values = np.where(values == -1, np.nan, values)  # EleutherAI's mark for "not counted"
        valid, expected = (values >= 0) & (values < 2**53) & (values == np.floor(values)), "a count, in plain digits"
    elif KNOWN.get(name) == pa.bool_():
        valid, expected = (values == 0) | (values == 1), "true or false"
    else:
        valid, expected = (values >= 0) & (values <= 1), "a number from 0 to 1"
    if (bad := np.flatnonzero(~valid & ~np.isnan(values))).size:
        raise UserError(f"{place(bad[0])}: `{name}` is {column[bad[0]].as_py()!r:.60}; it must be {expected}")
    return values


def _number(cell: str, count: bool) -> float:
    """Infinity if the cell is not a number."""
    cell = cell.strip().lower()
    if cell in _BLANKS:
        return np.nan
    if count and re.search(r"[.,]\d{3}$", cell):
        return np.inf  # 1.000 is one in some countries and a thousand in others.
    try:
        return _WORDS[cell] if cell in _WORDS and not count else float(cell.replace(",", "."))
    except ValueError:
        return np.inf


def token_ids(column: pa.Array, place: Place, length: int) -> Windows:
    if is_text(column):
        column = pa.array([token_list(cell, f"{place(row)}: `tokens`") for row, cell in enumerate(column.to_pylist())])
    if pa.types.is_null(column.type):
        raise UserError(f"{place(0)}: `tokens` is empty")
    if not hasattr(column.type, "value_type"):
        raise UserError(f"{place(0)}: `tokens` must be a list of {length} token ids, not {column.type}")
    lengths = np.array(pc.list_value_length(column).fill_null(0))
    if (bad := np.flatnonzero(lengths != length)).size:
        raise UserError(f"{place(bad[0])}: the window has {lengths[bad[0]]} tokens; it must have {length}")
    tokens = np.asarray(pc.list_flatten(column)).reshape(-1, length)
    if tokens.dtype.kind not in "iuf":
        raise UserError(f"{place(0)}: `tokens` must hold integer ids, not {column.type.value_type}")
    if tokens.dtype.kind == "f" and (odd := np.argwhere(tokens != np.floor(tokens))).size:
        raise UserError(f"{place(odd[0, 0])}: `tokens` holds {tokens[tuple(odd[0])]}, which is not a token id")
    return tokens


def token_list(cell: str | None, what: str) -> np.ndarray:
    """Parses a list of ids that is spelled as text. `what` names the cell in a message."""
    try:
        return np.array(_WRAPPING.sub(" ", cell or "").split(), np.float64)
    except ValueError as error:
        raise UserError(f"{what} is not a whole list of token ids: {cell!r:.60}") from error


def sequence_ids(column: pa.Array, place: Place) -> pa.Array:
    """Returns the ids as int64 or text. Whether ids in text are integers is decided later, over the whole table."""
    if column.null_count:
        raise UserError(f"{place(np.flatnonzero(column.is_null())[0])}: `sequence_id` is empty")
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.string())) if is_text(column) else column.cast(pa.int64())
    except pa.ArrowException as error:
        raise UserError(f"{place(0)}: `sequence_id` must hold text or 64-bit integers, not {column.type}") from error
