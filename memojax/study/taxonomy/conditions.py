"""Conditions on a table's own columns, such as `suffix_loss<0.1`. They are parsed, never evaluated as code."""

import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.data import cells
from memojax.data.table import Samples
from memojax.errors import UserError

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_FORM = re.compile(r"([^<>=!]+)(?:(<=|>=|==|!=|<|>|=)([^<>=!].*))?")


class Condition(NamedTuple):
    """With no sign, the column must be a flag."""

    column: str
    sign: str = ""
    value: str = ""

    def __str__(self) -> str:
        return "".join(self)

    @property
    def key(self) -> str:
        return f"[{self}]"


def parse_condition(text: str) -> Condition:
    match = _FORM.fullmatch(text.strip())
    if not match or not text.isprintable():
        raise UserError(
            f"cannot read the condition {text!r}; write COLUMN, or COLUMN and one of {' '.join(_OPERATORS)} and a value"
        )
    condition = Condition(match[1].strip(), {None: "", "=": "=="}.get(match[2], match[2]), (match[3] or "").strip())
    if condition.sign[:1] in ("<", ">") and not np.isfinite(_threshold(condition)):
        raise UserError(f"in {condition}, {condition.value!r} is not a number")
    return condition


def _threshold(condition: Condition) -> float:
    """Not finite unless the value is a number or a flag. 1,000 could be either of two numbers, so it is none."""
    return np.inf if "," in condition.value else float(cells.as_floats(pa.array([condition.value]))[0])


def _outcome(condition: Condition, column: pa.Array) -> np.ndarray:
    """Returns 1, 0, or NaN for a blank. A column is read as numbers if it can be, so that CSV and Parquet agree."""
    values, threshold = cells.as_floats(column), _threshold(condition)
    wordy = np.isinf(values) & (not pa.types.is_floating(column.type))
    if condition.sign in ("==", "!=") and cells.is_text(column) and (wordy.any() or not np.isfinite(threshold)):
        equal = pc.equal(column.cast(pa.large_string()), re.sub(r"""^(["'])(.*)\1$""", r"\2", condition.value))
        outcome = np.array(equal.cast(pa.float32()))
        return outcome if condition.sign == "==" else 1 - outcome
    bad = wordy if condition.sign else ~np.isin(values, (0, 1)) & ~np.isnan(values)
    if bad.any():
        needed = "a number" if condition.sign else "true or false"
        raise UserError(
            f"`{condition.column}` holds {column[int(bad.argmax())].as_py()!r:.60}, and {condition.key} needs {needed}"
        )
    if not condition.sign:
        return values
    if column.type == pa.float32():  # Its 0.1 is not float64's.
        threshold = float(np.float32(threshold))
    return np.where(np.isnan(values), np.nan, _OPERATORS[condition.sign](values, threshold))


def bind(samples: Samples, conditions: Iterable[Condition]) -> None:
    """Puts each condition's outcome among the table's columns. Every row that may be memorized needs a value."""
    for condition in set(conditions):
        outcome = _outcome(condition, samples.column(condition.column))
        samples.require_values(condition.column, np.isnan(outcome) & (samples.columns["memorized"] != 0))
        if condition.sign in ("==", "!=") and not (outcome == (condition.sign == "==")).any():
            raise UserError(f"no row has the value {condition.value!r} in `{condition.column}`")
        samples.columns[condition.key] = outcome.astype(np.float32)
