"""Conditions on a table's own columns, such as `suffix_loss<0.1`. They are parsed, never evaluated as code."""

import re
from collections.abc import Iterable
from operator import eq, ge, gt, le, lt, ne
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data import cells
from memojax.data.table import Samples
from memojax.errors import UserError

_OPERATORS = {"<=": le, ">=": ge, "==": eq, "!=": ne, "<": lt, ">": gt}
_FORM = re.compile(r"([^<>=!]+)(?:(<=|>=|==|!=|<|>|=)([^<>=!].*))?")


class Condition(NamedTuple):
    """A comparison of a column with a value. With no sign, the column must be a flag."""

    column: str
    sign: str
    value: str

    @property
    def key(self) -> str:
        """How it is spelled in a node's name, and the name of its outcome among the columns."""
        return f"[{self.column}{self.sign}{self.value}]"


def parse_condition(text: str) -> Condition:
    match = _FORM.fullmatch(text.strip())
    if not match or not text.isprintable():
        raise UserError(
            f"cannot read the condition {text!r}; write COLUMN, or COLUMN and one of {' '.join(_OPERATORS)} and a value"
        )
    column, sign, value = map(str.strip, match.groups(""))
    if sign.startswith(("<", ">")) and not np.isfinite(_as_number(value)):
        raise UserError(f"in {column}{sign}{value}, {value!r} is not a number")
    return Condition(column, "==" if sign == "=" else sign, value)


def _as_number(value: str) -> float:
    """Reads a number or a flag, and gives infinity for other text. That includes 1,000, which is ambiguous."""
    return np.inf if "," in value else cells.as_floats(pa.array([value]))[0]


def _outcome(condition: Condition, column: pa.Array) -> np.ndarray:
    """Returns 1, 0, or NaN for a blank. A column is read as numbers if it can be, so that CSV and Parquet agree."""
    name, sign, value = condition
    numbers = cells.as_floats(column)
    threshold = _as_number(value)
    is_word = np.isinf(numbers) & (not pa.types.is_floating(column.type))
    if sign in ("==", "!=") and cells.is_text(column) and (is_word.any() or not np.isfinite(threshold)):
        unquoted = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
        equal = np.array(pc.equal(column.cast("large_string"), unquoted).cast("float32"))
        return equal if sign == "==" else 1 - equal
    unreadable = is_word if sign else ~np.isin(numbers, (0, 1)) & ~np.isnan(numbers)
    if unreadable.any():
        needed = "a number" if sign else "true or false"
        raise UserError(f"{condition.key} needs {needed}, and `{name}` has none in row {unreadable.argmax() + 1}")
    if not sign:
        return numbers
    if column.type == "float32":  # Its 0.1 is not float64's.
        threshold = float(np.float32(threshold))
    return np.where(np.isnan(numbers), np.nan, _OPERATORS[sign](numbers, threshold))


def bind(samples: Samples, conditions: Iterable[Condition]) -> None:
    """Puts each condition's outcome among the table's columns. Every row that may be memorized needs a value."""
    for condition in set(conditions):
        outcome = _outcome(condition, samples.column(condition.column))
        samples.require_values(condition.column, np.isnan(outcome) & (samples.columns["memorized"] != 0))
        if condition.sign in ("==", "!=") and not (outcome == (condition.sign == "==")).any():
            raise UserError(f"no row has the value {condition.value!r} in `{condition.column}`")
        samples.columns[condition.key] = outcome.astype(np.float32)
