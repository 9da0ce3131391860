"""The study of a chat audit. Its windows end in answers, and its classes are held-out, private and stock text."""

from typing import Any

import numpy as np
import pyarrow.parquet as pq

from memojax.ablation.cases import NON_MEMO, PRIVATE, STOCK
from memojax.data.table import Samples, stamp_of
from memojax.errors import UserError, reading
from memojax.runs.folder import RunFolder
from memojax.study.taxonomy.selector import SMALLEST_SIZES, Selector, Shortfall
from memojax.study.taxonomy.taxonomy import PRIVATE_STOCK

KIND = "answers"  # of such a study's input
COLUMN = "audit_class"  # Only a table of answers has it.
_AS_ONE_CLASS = '--taxonomies="Non-Memo, Others" studies all that the model writes as one class'
_ADVICE = {
    NON_MEMO: "scan again with --heldout=FILE, a file with more chats of the same kind that the model never saw",
    PRIVATE: f"the model leaks too little for such a study, unless you can audit more chats; {_AS_ONE_CLASS}",
    STOCK: "audit more chats with different stock answers, or let training and evaluation share them with "
    f"--split=rows, which flatters that class's score; {_AS_ONE_CLASS}",
}


def defaults(folder: RunFolder) -> dict[str, Any]:
    """Returns the options that suit the table of answers that an audit has left, or none if it has left none."""
    for model in folder.models:
        with reading(model.table):
            schema = pq.read_schema(model.table) if model.table.exists() else None
        stamp = schema and COLUMN in schema.names and stamp_of(schema)
        if stamp:
            prefix, suffix = stamp.shape
            return {
                "prefix_length": prefix,
                "suffix_length": suffix,
                "split": "suffixes",
                "taxonomies": (PRIVATE_STOCK.name,),
            }
    return {}


def confirmed(samples: Samples) -> tuple[Samples, dict[str, int]]:
    """Keeps the labelled rows in which the model, given only the window, does as in the audit, and counts them."""
    classes = np.array(samples.column(COLUMN))
    keep = (classes != NON_MEMO) == samples.columns["memorized"]
    counts = {f"{name} answers": int(sum(classes[keep] == name)) for name in _ADVICE}
    counts["answers left out, since the model writes them otherwise without the start of their chat"] = int(sum(~keep))
    columns = {name: column[keep] for name, column in samples.columns.items()}
    columns[PRIVATE_STOCK.conditions[0].key] = classes[keep] == PRIVATE
    carried = {name: column.filter(keep) for name, column in samples.carried.items()}
    return Samples(samples.ids.filter(keep), samples.tokens[keep], samples.shape, columns, carried), counts


def require_classes(model: str, samples: Samples, seed: int, split: str) -> None:
    """Refuses confirmed answers that cannot fill the three classes, and says what to do about it."""
    choice = Selector(samples, seed, split, label=lambda _: None).select(PRIVATE_STOCK, SMALLEST_SIZES)
    if isinstance(choice, Shortfall):
        advice = next(text for name, text in _ADVICE.items() if f"class {name} " in choice.reason)
        raise UserError(
            f"{model}: among the audit's answers, {choice.reason}. What to do: {advice}. "
            "`memojax ablate` works with classes of any size"
        )
