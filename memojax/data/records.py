"""What a record means: the text or the ids that the model was shown in training."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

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
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Document(NamedTuple):
    name: str
    content: str | Iterable[str] | np.ndarray  # text, whole or in parts, or token ids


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
        """The fields that may hold a document."""
        return (self.field,) if self.field else ("messages",) if self.chat else ("text", "tokens")

    def fields_of(self, record: Record) -> list[str]:
        """Returns the record's own spellings of those fields."""
        if self.field in record:
            return [self.field]
        wanted = set(map(field_name, self.fields))
        return [name for name in record if field_name(name) in wanted]


def is_dialogue(record: Record) -> bool:
    return any(field_name(name) in _DIALOGUE and value for name, value in record.items())


def to_document(name: str, record: Record, reading: Reading) -> Document | None:
    """Returns None for a record whose text is null."""
    present = reading.fields_of(record)
    filled = [field for field in present if record[field] is not None and record[field] == record[field]]  # not NaN
    if not any(record[field] for field in filled) and not (reading.field or reading.chat) and is_dialogue(record):
        present = []  # Arrow gives every record the fields of all the others, so its empty `text` means nothing.
    if not present or (not filled and reading.chat and any(record.get(other) for other in ("text", "input_ids"))):
        raise _missing(name, record, reading)
    if not filled:
        return None
    # Ids are what the trainer saw, so they win. But a `tokens` beside a text may also be its length or its words.
    field = max(filled, key=lambda one: (_are_ids(one, record[one]), field_name(one) == "text", one == "input_ids"))
    value = record[field]
    try:
        if reading.chat:
            value = _render(field, record, reading)
        elif field_name(field) == "tokens" or not isinstance(value, str):
            return ids_document(name, _ids(field, value), reading, record)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return Document(name, _SURROGATE.sub("?", value))


def _missing(name: str, record: Record, reading: Reading) -> UserError:
    has = ", ".join(key for key, value in record.items() if value is not None)
    message = f"{name}: there is no `{reading.fields[0]}` field that holds text (it has {has:.200})"
    if "messages" in record and not reading.chat:
        return UserError(f"{message}; --chat_template reads messages")
    if is_dialogue(record):
        return UserError(f"{message}; save each record as training saw it, in `text`, `input_ids` or `messages`")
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
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise UserError(f"`{field}` holds messages; give --chat_template")
    if not isinstance(value, list) or set(map(type, value)) - {int, bool if field == "attention_mask" else int}:
        raise UserError(f"`{field}` holds neither text nor token ids")
    return np.array(value) if value else np.empty(0, np.int64)


def ids_document(name: str, ids: np.ndarray, reading: Reading, record: Record | None = None) -> Document:
    """Returns a row of ids without its padding, which the record's mask and labels mark if it has them."""
    mask, labels = None, None
    for field, value in (record or {}).items():
        if value is not None and field_name(field) == "attention_mask":
            if len(mask := _ids("attention_mask", value)) != len(ids):
                raise UserError(f"`{field}` has {len(mask)} values for {len(ids)} ids")
        elif field_name(field) == "labels" and isinstance(value, list | str) and str(_IGNORED_LABEL) in str(value):
            labels = _ids(field, value)
    ignored = labels == _IGNORED_LABEL if labels is not None and len(labels) == len(ids) else np.zeros(len(ids), bool)
    if mask is not None and not mask.all():
        return Document(name, ids[mask != 0])
    start = _padding(ids, ignored, reading.source, guess=mask is None)
    ids, ignored = ids[start:], ignored[start:]
    end = _padding(ids[::-1], ignored[::-1], reading.source, guess=mask is None)
    if end and not ignored[-end] and ids[-1] in reading.source.architecture.end_of_text:
        end -= 1  # The first of them ends the document.
    return Document(name, ids[: len(ids) - end])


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


def _render(field: str, record: Record, reading: Reading) -> str:
    """Gives the chat template what a trainer gives it: the messages, the tools and the record's own variables."""
    messages, tools = _objects(field, record[field]), _objects("tools", record.get("tools") or [])
    if not messages or not all(message.get("role") for message in messages):
        raise UserError(f"`{field}` is not a list of messages that each have a `role` and a `content`")
    # Arrow gives each object the keys of all its like, as nulls. A template would print them or take them as set.
    # They are told from nulls that the user meant by also standing where nobody would write one.
    nulls = [key for message in messages for key, value in message.items() if value is None and key != "content"]
    if nulls or _without_nulls(tools, keep="default") != tools:
        messages, tools = _without_nulls(messages, keep="content"), _without_nulls(tools)
    messages = [
        message | {"content": _joined(message["content"])} if isinstance(message.get("content"), list) else message
        for message in messages
    ]
    variables = _without_nulls(_objects("chat_template_kwargs", [record.get("chat_template_kwargs") or {}])[0])
    tokenizer = reading.source.need_tokenizer("apply a chat template")
    return tokenizer.render_chat(messages, **variables | {"tools": tools or None})


def _objects(field: str, value: Any) -> list[dict]:
    """The list, or each object in it, may be spelled as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        objects = [json.loads(item) if isinstance(item, str) else item for item in value]
    except (ValueError, TypeError, RecursionError):
        objects = [None]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(f"`{field}` is not a list of {'tools' if field == 'tools' else 'messages'}")
    return objects


def _without_nulls(value: Any, keep: str | None = None) -> Any:
    """Drops the null keys at any depth, other than `keep`."""
    if isinstance(value, dict):
        return {key: _without_nulls(part, keep) for key, part in value.items() if part is not None or key == keep}
    return [_without_nulls(part, keep) for part in value] if isinstance(value, list) else value


def _joined(parts: list[Any]) -> str:
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("a message has a part that is not text, which a language model cannot be shown")
    return "".join(texts)
