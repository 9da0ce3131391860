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
    """Returns a record's list of integers as an array. With `allow_flags`, it may be a mask of Booleans or floats.

    A CSV spells the list as text, and a tokenizer that was asked for tensors wraps it in another list.
    """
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

    def per_token(name: str) -> np.ndarray:
        column = read_ids(name, values[name], allow_flags=True)
        if len(column) != len(ids):
            raise UserError(f"`{name}` has {len(column)} values for {len(ids)} ids")
        return column

    unlabelled = np.zeros(len(ids), bool)
    for name in values.keys() & _LOSS_MASKS:
        unlabelled |= per_token(name) == 0
    if isinstance(values.get("labels"), list | str) and str(_IGNORED_LABEL) in str(values["labels"]):
        unlabelled |= _unshifted(per_token("labels"), ids) == _IGNORED_LABEL
    has_mask = "attention_mask" in values
    mask = per_token("attention_mask") if has_mask else np.ones(len(ids))
    kept = _without_padding(ids, unlabelled, source, may_guess=not has_mask) if mask.all() else np.flatnonzero(mask)

    # Each token gets the number of its example.
    examples = mask
    if isinstance(values.get("seq_lengths"), list | str):
        ends = read_ids("seq_lengths", values["seq_lengths"]).cumsum()
        examples = ends.searchsorted(np.arange(len(ids)), "right")
    elif "position_ids" in values:
        examples = np.cumsum(np.diff(per_token("position_ids"), prepend=0) <= 0)
    cuts = np.flatnonzero(np.diff(examples[kept])) + 1
    return [TokenRow(ids[own], _labelled_runs(ids[own], unlabelled[own], source)) for own in np.split(kept, cuts)]


def _unshifted(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns each token's own label. Some trainers store with each token the label of the next one."""
    shifted = np.append(_IGNORED_LABEL, labels[:-1])
    return shifted if (shifted == ids).sum() > (labels == ids).sum() else labels


def _labelled_runs(ids: np.ndarray, unlabelled: np.ndarray, source: Source) -> list[list[int]]:
    """Returns the start and the end of each run of tokens with labels, or none if the whole example has them."""
    # Collators also take the labels from a text's first token, and from end-of-text if they pad with it.
    if not (unlabelled & ~np.isin(ids, source.config_end_ids))[1:].any():
        return []
    return np.flatnonzero(np.diff(np.r_[False, False, ~unlabelled[1:], False])).reshape(-1, 2).tolist()


def _without_padding(ids: np.ndarray, unlabelled: np.ndarray, source: Source, may_guess: bool) -> np.ndarray:
    """Returns the places of the tokens that are no padding, for a row in which no attention mask marks any."""
    left = _leading_padding(ids, unlabelled, source, may_guess)
    right = _leading_padding(np.flip(ids[left:]), np.flip(unlabelled[left:]), source, may_guess)
    if right and not unlabelled[-right] and ids[-1] in source.config_end_ids:
        right -= 1  # The first of them ends the document.
    return np.arange(left, len(ids) - right)


def _leading_padding(ids: np.ndarray, unlabelled: np.ndarray, source: Source, may_guess: bool) -> int:
    """Returns how many of the first ids are padding: a run of one id, which has no labels unless we `may_guess`.

    The surer it is that the id is only used for padding, the shorter the run may be.
    """
    if not len(ids):
        return 0
    first = ids[0]
    run = _leading_trues(ids == first)
    unlabelled_run = _leading_trues(unlabelled[:run])
    is_pad = source.tokenizer and first == source.tokenizer.pad_id
    if is_pad and first not in (*source.config_end_ids, *source.bos_ids):
        return run if may_guess else unlabelled_run
    if not is_pad and first not in (0, *source.config_end_ids):
        return unlabelled_run if unlabelled_run >= _PADDING_RUN else 0
    if unlabelled_run > 1:
        return unlabelled_run
    return run if may_guess and run >= _PADDING_RUN else 0


def _leading_trues(marks: np.ndarray) -> int:
    return int(np.append(marks, False).argmin())
