"""Reads a record of token ids: cuts a pack into its examples, drops padding, and finds the tokens that have labels."""

from typing import Any, NamedTuple

import numpy as np

from memojax.data.cells import field_name, token_list
from memojax.data.files import Record
from memojax.errors import UserError
from memojax.model.source import Source

_IGNORED_LABEL = -100
# Without a mask, a run of end-of-text or of id 0 at a row's edge is padding if it is at least this long.
_PADDING_RUN = 16
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class TokenRow(NamedTuple):
    ids: np.ndarray
    labelled: list[list[int]]  # the start and the end of each run with labels, unless all tokens have one


def read_ids(field: str, value: Any, allow_flags: bool = False) -> np.ndarray:
    """A CSV spells the list as text, and a tokenizer that was asked for tensors wraps it in another list."""
    if isinstance(value, str):
        ids = token_list(value, f"`{field}`")
        if (ids != np.floor(ids)).any():
            raise UserError(f"`{field}` holds numbers that are not token ids")
        return ids.astype(np.int64)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    if not isinstance(value, list) or set(map(type, value)) - ({int, bool, float} if allow_flags else {int}):
        raise UserError(f"`{field}` holds neither text nor token ids")
    return np.array(value) if value else np.empty(0, np.int64)


def token_rows(ids: np.ndarray, source: Source, record: Record) -> list[TokenRow]:
    """Returns each example of the row. The record's other fields say where they start and what has a label."""
    values = {field_name(name): value for name, value in record.items() if value is not None}

    def by_token(name: str) -> np.ndarray | None:
        column = read_ids(name, values[name], allow_flags=True) if name in values else None
        if column is not None and len(column) != len(ids):
            raise UserError(f"`{name}` has {len(column)} values for {len(ids)} ids")
        return column

    ignored = np.zeros(len(ids), bool)
    for name in values.keys() & _LOSS_MASKS:
        ignored |= by_token(name) == 0
    if isinstance(values.get("labels"), list | str) and str(_IGNORED_LABEL) in str(values["labels"]):
        ignored |= _unshifted(by_token("labels"), ids) == _IGNORED_LABEL
    mask = by_token("attention_mask")
    kept = np.flatnonzero(mask) if mask is not None and not mask.all() else _without_padding(ids, ignored, source, mask)

    # Each token gets the number of its example.
    positions, examples = by_token("position_ids"), np.zeros(len(ids), int) if mask is None else mask.astype(int)
    if isinstance(values.get("seq_lengths"), list | str):
        lengths = read_ids("seq_lengths", values["seq_lengths"])
        examples = np.searchsorted(lengths.cumsum(), np.arange(len(ids)), side="right")
    elif positions is not None:
        examples = np.cumsum(np.diff(positions, prepend=0) <= 0)
    cuts = np.flatnonzero(np.diff(examples[kept])) + 1
    return [TokenRow(ids[own], _labelled_runs(ids[own], ignored[own], source)) for own in np.split(kept, cuts)]


def _unshifted(labels: Any, ids: np.ndarray) -> np.ndarray:
    """Some trainers store with each token the label of the next one."""
    shifted = np.r_[_IGNORED_LABEL, labels[:-1]]
    return shifted if (shifted == ids).sum() > (labels == ids).sum() else labels


def _labelled_runs(ids: np.ndarray, ignored: np.ndarray, source: Source) -> list[list[int]]:
    # Collators also take the labels from a text's first token, and from end-of-text if they pad with it.
    if not (ignored & ~np.isin(ids, source.config_end_ids))[1:].any():
        return []
    return np.flatnonzero(np.diff(np.r_[False, False, ~ignored[1:], False])).reshape(-1, 2).tolist()


def _without_padding(ids: np.ndarray, ignored: np.ndarray, source: Source, mask: np.ndarray | None) -> np.ndarray:
    """Returns the places of the tokens that are no padding, where no mask marks any."""
    kept = np.arange(_padding(ids, ignored, source, guess=mask is None), len(ids))
    end = _padding(ids[kept][::-1], ignored[kept][::-1], source, guess=mask is None)
    if end and not ignored[-end] and ids[-1] in source.config_end_ids:
        end -= 1  # The first of them ends the document.
    return kept[: len(kept) - end]


def _padding(ids: np.ndarray, ignored: np.ndarray, source: Source, guess: bool) -> int:
    """Returns how many of the first ids are padding. `ignored` marks those without a label."""
    if not len(ids):
        return 0
    same, ends = ids == ids[0], source.config_end_ids
    run, unlabelled = (int(np.argmin(np.append(marks, False))) for marks in (same, same & ignored))
    is_pad = source.tokenizer is not None and ids[0] == source.tokenizer.pad_id
    if is_pad and ids[0] not in (*ends, *source.lead):
        return run if guess else unlabelled
    if not (is_pad or ids[0] in (0, *ends)):
        return unlabelled if unlabelled >= _PADDING_RUN else 0
    return unlabelled if unlabelled > 1 else run if guess and run >= _PADDING_RUN else 0
