"""The cells of a user's table, as the values that they stand for."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data.table import KNOWN
from memojax.errors import UserError
from memojax.shapes import Windows

# Says where a row of the block is, for a message.
Place = Callable[[int], str]

# The columns of a user's table that memojax reads.
READ = {*KNOWN, "sequence_id", "tokens", "text", "memorization_score", "nl_scores"}
_TRUE = ("true", "yes", "t", "y")
_FALSE = ("false", "no", "f", "n")
_BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
# [1, 2] and 1 2, but also array([1, 2], dtype=int32), tensor([1, 2]) and [np.int64(1), np.int64(2)].
_WRAPPING = re.compile(r"dtype=[\w.]+|array|tensor|np\.u?int\d+|[\[\](){},;]")


@functools.lru_cache(4096)
def field_name(heading: str) -> str:
    """Returns a spelling in which two headings are equal if they differ only in case and spaces, or both mean ids."""
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    return "tokens" if name in ("input_ids", "token_ids") else name


def column_name(heading: str) -> str:
    """Returns our name for a column that we read, whatever its case and spaces. Other headings stay as they are."""
    return field_name(heading) if field_name(heading) in READ else heading


def is_text(column: pa.Array) -> bool:
    return column.type in ("string", "large_string", "string_view")


def type_name(type_: pa.DataType) -> str:
    """Names a type for a message, without its parts: the fields of a struct may be keys that are data."""
    return str(type_).partition("<")[0]


def is_id_list(value: Any) -> bool:
    """Tells whether a value of JSON is a list of integers, by its first item."""
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def as_text(values: Iterable[Any]) -> pa.Array:
    """Returns values of several types as one column of text, in which all but strings are spelled as JSON."""
    texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pa.array(texts, "string")


def as_floats(column: pa.Array, are_counts: bool = False) -> np.ndarray:
    """Returns the cells as floats: NaN for a blank, 0 or 1 for a flag, and infinity for what is not a number."""
    if is_text(column):
        distinct = column.cast("large_string").fill_null("").dictionary_encode()
        return np.take([_as_float(cell, are_counts) for cell in distinct.dictionary.to_pylist()], distinct.indices)
    try:
        return np.array(column.cast("float64", safe=False))
    except pa.ArrowException:
        return np.full(len(column), np.inf)


def _as_float(cell: str, is_count: bool) -> float:
    """Returns the number that a cell spells, NaN if it is blank, and infinity if it is not a number."""
    cell = cell.strip().lower()
    if cell in _BLANKS:
        return np.nan
    if cell in _TRUE + _FALSE and not is_count:
        return float(cell in _TRUE)
    if is_count and re.search(r"[.,]\d{3}$", cell):
        return np.inf  # 1.000 is one in some countries and a thousand in others.
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.inf


def checked_floats(column: pa.Array, name: str, place: Place) -> np.ndarray:
    """Returns the cells as floats, and refuses any that the column of this name may not hold."""
    are_counts = name == "sequence_duplicates"
    values = as_floats(column, are_counts)
    if are_counts:
        values[values == -1] = np.nan  # EleutherAI's mark for "not counted"
        expected = "a count, in plain digits"
        is_valid = (values >= 0) & (values < 2**53) & (values == np.floor(values))
    elif KNOWN.get(name) == "bool":
        expected = "true or false"
        is_valid = np.isin(values, (0, 1))
    else:
        expected = "a number from 0 to 1"
        is_valid = (values >= 0) & (values <= 1)
    is_valid |= np.isnan(values)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise UserError(f"{place(row)}: `{name}` must be {expected}")
    return values


def token_ids(column: pa.Array, place: Place, length: int) -> Windows:
    """Returns a `tokens` column as windows, and refuses a cell that is not a list of `length` numbers."""
    if is_text(column):
        column = pa.array([token_list(cell, f"{place(row)}: `tokens`") for row, cell in enumerate(column.to_pylist())])
    if not hasattr(column.type, "value_type"):
        raise UserError(f"{place(0)}: `tokens` must be a list of {length} token ids, not {type_name(column.type)}")
    lengths = np.array(pc.list_value_length(column).fill_null(0))
    row = int(np.argmax(lengths != length))  # the first of another length, if there is one
    if lengths[row] != length:
        raise UserError(f"{place(row)}: the window has {lengths[row]} tokens; it must have {length}")
    tokens = np.asarray(column.flatten()).reshape(-1, length)
    if tokens.dtype.kind not in "iuf":
        raise UserError(f"{place(0)}: `tokens` must hold integer ids, not {type_name(column.type.value_type)}")
    if tokens.dtype.kind == "f" and (tokens != np.floor(tokens)).any():
        row, position = np.argwhere(tokens != np.floor(tokens))[0]
        raise UserError(f"{place(row)}: item {position + 1} of `tokens` is not a token id")
    return tokens


def token_list(cell: str | None, what: str) -> np.ndarray:
    """Parses a list of ids that is spelled as text. `what` names the cell in a message."""
    try:
        return np.array(_WRAPPING.sub(" ", cell or "").split(), float)
    except ValueError:
        raise UserError(f"{what} is not a whole list of token ids") from None


def sequence_ids(column: pa.Array, place: Place) -> pa.Array:
    """Returns the ids as int64 or text. Whether ids in text are integers is decided later, over the whole table."""
    if column.null_count:
        raise UserError(f"{place(np.flatnonzero(column.is_null())[0])}: `sequence_id` is empty")
    try:
        return pc.utf8_trim_whitespace(column.cast("string")) if is_text(column) else column.cast("int64")
    except pa.ArrowException:
        raise UserError(
            f"{place(0)}: `sequence_id` must hold text or 64-bit integers, not {type_name(column.type)}"
        ) from None
