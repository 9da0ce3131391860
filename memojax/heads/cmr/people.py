"""The conditional response probability of people's free recall, as research on human memory computes it."""

import collections
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from memojax.data.cells import field_name
from memojax.data.files import read_blocks
from memojax.errors import UserError
from memojax.heads.cmr.recall import LAGS

_COLUMNS = ("item", "subject", "list", "trial_type", "position")

Events = dict[str, dict[float, Any]]  # of one list: for study and for recall, the item at each position


def lag_crp(table: Any) -> Float[np.ndarray, " lag"]:
    """Returns the mean over subjects at `LAGS`, which is NaN at 0 and wherever no subject could make a transition.

    A subject's CRP at a lag is how often they went on to the item at that lag, over how often it was still unrecalled.
    Transitions from or to an intrusion or a repeat are left out. `table` is a file, a pandas DataFrame or an Arrow
    table with a row for each study and recall event: `subject`, `list`, `trial_type`, `position` and `item`.
    """
    counts: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros((2, len(LAGS))))
    for (subject, name), events in _lists(table).items():
        studied = {item: position for position, item in events["study"].items()}
        if not studied or len(studied) < len(events["study"]):
            raise UserError(f"list {name} of subject {subject} {'repeats an item' if studied else 'has no study rows'}")
        left, last = set(studied.values()), None
        for _, item in sorted(events["recall"].items()):
            position = studied[item] if studied.get(item) in left else None
            if last is not None and position is not None:
                counts[subject] += [position - last == LAGS, [last + lag in left for lag in LAGS]]
            left.discard(last := position)  # type: ignore[arg-type]
    if not counts:
        raise UserError("the table has no two correct recalls in a row, so it has no CRP")
    made, possible = np.stack(list(counts.values()), axis=1)
    return np.ma.divide(made, possible).mean(0).filled(np.nan)


def _lists(table: Any) -> dict[tuple, Events]:
    is_file = isinstance(table, str | os.PathLike)
    lists: dict[tuple, Events] = collections.defaultdict(lambda: {"study": {}, "recall": {}})
    for block in read_blocks(Path(table).expanduser(), _COLUMNS) if is_file else [pa.table(table)]:
        columns = dict(zip(map(field_name, block.column_names), block.columns, strict=True))
        if lacking := [name for name in _COLUMNS if name not in columns]:
            raise UserError(f"a table of free recall needs the column `{lacking[0]}`; it has {', '.join(columns)}")
        cells = ([str(cell).strip() for cell in columns[name].to_pylist()] for name in _COLUMNS)
        for item, subject, name, kind, position in zip(*cells, strict=True):
            where = f"list {name} of subject {subject}"
            if (events := lists[subject, name].get(kind.lower())) is None:
                raise UserError(f"{where} has the trial_type {kind!r}, which must be study or recall")
            if not position.removesuffix(".0").isdecimal():
                raise UserError(f"{where} has the position {position!r}, which must be a whole number")
            if float(position) in events:
                raise UserError(f"{where} has two {kind} rows at position {position}; give each list its own number")
            events[float(position)] = item
    return lists
