"""The conditional response probability of people's free recall, as research on human memory computes it."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from memojax.data.cells import field_name
from memojax.data.files import read_blocks
from memojax.errors import UserError
from memojax.heads.cmr.recall import LAGS, ByLag

_COLUMNS = ("item", "subject", "list", "trial_type", "position")


def lag_crp(table: Any) -> ByLag:
    """Returns the mean over subjects at `LAGS`, which is NaN at 0 and wherever no subject could make a transition.

    A subject's CRP at a lag is how often they went on to the item at that lag, over how often it was still unrecalled.
    Transitions from or to an intrusion or a repeat are left out. `table` is a file, a pandas DataFrame or an Arrow
    table with a row for each study and recall event: `subject`, `list`, `trial_type`, `position` and `item`.
    """
    counts: dict[str, Any] = defaultdict(int)  # for each subject, the transitions made and those possible, by lag
    for (subject, name), events in _read_lists(table).items():
        unrecalled = {item: position for position, item in events["study"].items()}
        if not unrecalled or len(unrecalled) < len(events["study"]):
            raise UserError(f"list {name} of subject {subject} repeats an item in its study rows, or has none")
        previous = None
        for _, item in sorted(events["recall"].items()):
            position = unrecalled.get(item)
            if previous is not None and position is not None:
                possible = np.equal.outer(previous + LAGS, [*unrecalled.values()]).sum(1)
                counts[subject] += np.array([position - previous == LAGS, possible])
            previous = unrecalled.pop(item, None)
    if not counts:
        raise UserError("the table has no two correct recalls in a row, so it has no CRP")
    made, possible = np.stack([*counts.values()], axis=1)
    return np.ma.divide(made, possible).mean(0).filled(np.nan)


def _read_lists(table: Any) -> dict[tuple, dict[str, dict[float, str]]]:
    """Returns the item at each position, by subject and list and then by `study` or `recall`."""
    lists: dict = defaultdict(lambda: {"study": {}, "recall": {}})
    is_file = isinstance(table, str | os.PathLike)
    for block in read_blocks(Path(table).expanduser(), _COLUMNS) if is_file else [pa.table(table)]:
        columns = {field_name(name): block[index] for index, name in enumerate(block.column_names)}
        if set(_COLUMNS) - set(columns):
            raise UserError(f"a table of free recall needs the columns {_COLUMNS}; it has {tuple(columns)}")
        cells = ([str(cell).strip() for cell in columns[name].to_pylist()] for name in _COLUMNS)
        for item, subject, name, kind, position in zip(*cells, strict=True):
            where = f"list {name} of subject {subject}"
            items = lists[subject, name].get(kind.lower())
            if items is None:
                raise UserError(f"{where} has the trial_type {kind!r}, which must be study or recall")
            if not position.removesuffix(".0").isdecimal():
                raise UserError(f"{where} has the position {position!r}, which must be a whole number")
            if float(position) in items:
                raise UserError(f"{where} has two {kind} rows at position {position}; give each list its own number")
            items[float(position)] = item
    return lists
