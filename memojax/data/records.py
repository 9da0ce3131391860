"""What a record means: the text or the ids that the model was shown in training."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from memojax.data import chats
from memojax.data.cells import field_name, token_list
from memojax.data.files import Record
from memojax.data.formats import Unreadable
from memojax.errors import UserError
from memojax.model.source import Source

# These fields mark a chat or an instruction, whose text depends on how the trainer put the fields together.
_DIALOGUE = {"messages", "conversation", "conversations", "prompt", "completion", "instruction", "chosen", "response"}
_IGNORED_LABEL = -100
# Without a mask, a run of end-of-text or of id 0 at a row's edge is padding if it is at least this long.
_PADDING_RUN = 16
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_IDS = ("id", "_id", "uid", "uuid", "record_id")


class Document(NamedTuple):
    name: str
    content: str | Iterable[str] | np.ndarray  # text, whole or in parts, or token ids
    answers: Sequence[chats.Answer] = ()  # what the model was trained to write, if that is not the whole document
    id: Any = None  # the record's own
    continues: bool = False  # It belongs to the same record as the document before it.


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a corpus for one model."""

    source: Source
    field: str | None = None
    chat: bool = False
    bin_type: str | None = None
    skip_unreadable: bool = False

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that may hold a plain document."""
        return (self.field,) if self.field else ("text", "tokens")

    @property
    def headings(self) -> tuple[str, ...]:
        """The fields by which a CSV file's header is found."""
        return self.fields if self.field else (*self.fields, *chats.MESSAGES, "prompt", "instruction")

    def fields_of(self, record: Record) -> list[str]:
        """Returns the record's own spellings of the `fields`."""
        if self.field in record:
            return [self.field]
        wanted = set(map(field_name, self.fields))
        return [name for name in record if field_name(name) in wanted]


def is_dialogue(record: Record) -> bool:
    return any(field_name(name) in _DIALOGUE and value for name, value in record.items())


def to_documents(name: str, record: Record, reading: Reading) -> list[Document]:
    """Returns none for a record whose text is null, and several for a chat whose template rewrites earlier turns."""
    try:
        documents = _documents(name, record, reading)
    except UserError as error:
        raise type(error)(f"{name}: {error}") from error
    own = next((record[key] for key in record if field_name(key) in _IDS and record[key] is not None), None)
    return [one._replace(id=own, continues=number > 0) for number, one in enumerate(documents)]


def _documents(name: str, record: Record, reading: Reading) -> list[Document]:
    """The fields win in the order in which trainers take them: ids, a chat or a completion, text, an instruction."""
    present, tokenizer = reading.fields_of(record), reading.source.tokenizer
    filled = [field for field in present if record[field] is not None and record[field] == record[field]]  # not NaN
    # A `tokens` beside a text may also be its length or its words.
    field = max(filled, key=lambda f: (_are_ids(f, record[f]), field_name(f) == "text", f == "input_ids"), default="")
    value, form = record.get(field) if field else None, None if reading.field else chats.form_of(record)
    if reading.field and field and (reading.chat or (isinstance(value, list) and value and isinstance(value[0], dict))):
        form = field
    elif form and value and not reading.chat:
        renders = not chats.needs_template(record, form) or (tokenizer and tokenizer.has_chat_template)
        form = form if renders and form != "output" and not _are_ids(field, value) else None
    if form:
        return [Document(name, *exchange) for exchange in chats.exchanges(record, form, reading.source)]
    # Arrow gives every record the fields of all the others, so an empty `text` beside a dialogue means nothing.
    null_chat = not value and any(field_name(key) in chats.MESSAGES and one is None for key, one in record.items())
    if (
        (reading.chat and value)
        or not (present or null_chat)
        or (not value and not reading.field and is_dialogue(record))
    ):
        raise _missing(record, reading)
    if not field:
        return []
    if field_name(field) == "tokens" or not isinstance(value, str):
        return [ids_document(name, _ids(field, value), reading, record)]
    return [Document(name, chats.readable(value))]


def _missing(record: Record, reading: Reading) -> UserError:
    has = ", ".join(key for key, value in record.items() if value is not None)
    wanted = reading.field or ("messages" if reading.chat else "text")
    message = f"there is no `{wanted}` field that holds text (it has {has:.200})"
    if is_dialogue(record):
        return UserError(f"{message}; save it as `text`, `input_ids`, `messages`, or `prompt` and `completion`")
    return Unreadable(f"{message}; --text_field names another")


def _are_ids(field: str, value: Any) -> bool:
    if field_name(field) != "tokens":
        return False
    if isinstance(value, str):
        return "ids" in field.lower() or bool(re.match(r"\D{0,9}\d+[\s,]+\d", value))
    return isinstance(value, list) and bool(value) and ("ids" in field.lower() or type(value[0]) is int)


def _ids(field: str, value: Any) -> np.ndarray:
    """A CSV spells the list as text, and a tokenizer that was asked for tensors wraps it in another list."""
    if isinstance(value, str):
        if (ids := token_list(value, f"`{field}`")).size and (ids != np.floor(ids)).any():
            raise UserError(f"`{field}` holds numbers that are not token ids")
        return ids.astype(np.int64)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    if not isinstance(value, list) or set(map(type, value)) - {int, bool if field in _MASKS else int}:
        raise UserError(f"`{field}` holds neither text nor token ids")
    return np.array(value) if value else np.empty(0, np.int64)


def ids_document(name: str, ids: np.ndarray, reading: Reading, record: Record | None = None) -> Document:
    """Returns a row of ids without its padding. If only some tokens have labels, each run of those is an answer."""
    marks: dict[str, np.ndarray] = {}
    for field, value in (record or {}).items():
        is_labels = (
            field_name(field) == "labels" and isinstance(value, list | str) and str(_IGNORED_LABEL) in str(value)
        )
        if is_labels or (value is not None and field_name(field) in _MASKS):
            marks[field_name(field)] = values = _ids(field_name(field), value)
            if len(values) != len(ids):
                raise UserError(f"`{field}` has {len(values)} values for {len(ids)} ids")
    mask, kept = marks.pop("attention_mask", None), np.arange(len(ids))
    ignored = np.any([kept < 0, *(one == (_IGNORED_LABEL if key == "labels" else 0) for key, one in marks.items())], 0)
    if mask is not None and not mask.all():
        kept = kept[mask != 0]
    else:
        kept = kept[_padding(ids, ignored, reading.source, guess=mask is None) :]
        end = _padding(ids[kept][::-1], ignored[kept][::-1], reading.source, guess=mask is None)
        if end and not ignored[-end] and ids[-1] in reading.source.architecture.end_of_text:
            end -= 1  # The first of them ends the document.
        kept = kept[: len(kept) - end]
    ids, ignored = ids[kept], ignored[kept]
    # Collators also take the labels from a text's first token, and from end-of-text if they pad with it.
    if not (ignored & ~np.isin(ids, reading.source.architecture.end_of_text))[1:].any():
        return Document(name, ids)
    runs = np.flatnonzero(np.diff(np.r_[False, False, ~ignored[1:], False])).reshape(-1, 2)
    return Document(name, ids, [(start, end, turn) for turn, (start, end) in enumerate(runs.tolist(), 1)])


def _padding(ids: np.ndarray, ignored: np.ndarray, source: Source, guess: bool) -> int:
    """Returns how many of the first ids are padding. `ignored` marks those without a label."""
    if not len(ids):
        return 0
    same, ends = ids == ids[0], source.architecture.end_of_text
    run, unlabelled = (int(np.argmin(np.append(marks, False))) for marks in (same, same & ignored))
    is_pad = source.tokenizer is not None and ids[0] == source.tokenizer.pad_id
    if is_pad and ids[0] not in (*ends, *source.lead):
        return run if guess else unlabelled
    if not (is_pad or ids[0] in (0, *ends)):
        return unlabelled if unlabelled >= _PADDING_RUN else 0
    return unlabelled if unlabelled > 1 else run if guess and run >= _PADDING_RUN else 0
