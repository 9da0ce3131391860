"""What a record means: which of its fields hold the examples that the model was trained on."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from memojax.data import chats
from memojax.data.cells import field_name
from memojax.data.examples import Dialogue, Document, Example, Templates, Text
from memojax.data.files import Record
from memojax.data.formats import Unreadable
from memojax.data.leftovers import is_prose, texts_by_field
from memojax.data.messages import are_messages
from memojax.data.rendering import SAVED, Renderer, Rendering, readable
from memojax.data.token_rows import read_ids, token_rows
from memojax.errors import UserError

_IDS = ("id", "_id", "uid", "uuid", "record_id")
# A record with one of these is a dialogue even if we cannot read it, and never settings that may be passed over.
_DIALOGUE = {"messages", "conversation", "conversations", "prompt", "completion", "instruction", "chosen", "response"}

Choice = Callable[[Example], Sequence[Rendering | None]]  # None stands for the example's most usual rendering.


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a corpus for one model. An example becomes one record for each rendering that `choose` gives."""

    renderer: Renderer
    field: str | None = None
    chat: bool = False
    bin_type: str | None = None
    skip_unreadable: bool = False
    form: chats.Form | None = None  # the fields of the prompt and the answer, if the user has named them
    templates: Templates = dataclasses.field(default_factory=Templates)
    choose: Choice = lambda _: [None]
    accounts: bool = False  # Any text of a record that its documents lack is counted.

    @property
    def named_fields(self) -> tuple[str, ...]:
        return (*self.form.prompt, *self.form.answers) if self.form else (self.field,) if self.field else ()

    @property
    def headings(self) -> tuple[str, ...]:
        """The fields by which a CSV file's header is found."""
        return self.named_fields or ("text", "tokens", *chats.FIELDS)

    def fields_of(self, record: Record) -> list[str]:
        """Returns the record's own spellings of the fields that may hold a plain document."""
        if self.field in record:
            return [self.field]
        wanted = {field_name(self.field)} if self.field else {"text", "tokens"}
        return [name for name in record if field_name(name) in wanted]

    def is_dialogue(self, record: Record, strictly: bool = False) -> bool:
        """If it is asked `strictly`, fields that settings have too, such as `input` and `output`, are not enough."""
        values = chats.by_field_name(record)
        if self.form:
            return self.form.answers[0] in values
        return any(values.get(name) for name in _DIALOGUE) or (not strictly and bool(chats.form_of(values)))


def to_documents(example: Example, reading: Reading, id_: Any = None) -> Iterator[Document]:
    for rendering in reading.choose(example):
        for number, document in enumerate(example.documents(rendering)):
            yield document._replace(id=id_, continues=number > 0)


def id_of(record: Record) -> Any:
    return next((record[key] for key in record if field_name(key) in _IDS and record[key] is not None), None)


def read_examples(name: str, record: Record, reading: Reading) -> Sequence[Example]:
    """Returns none for a record whose text is null, and several for a pack.

    The fields win in the order in which trainers take them: ids, then a dialogue, and then text.
    """
    present = reading.fields_of(record)
    filled = [field for field in present if record[field] is not None and record[field] == record[field]]  # not NaN
    # A `tokens` beside a text may also be its length or its words.
    field = max(filled, key=lambda f: (_are_ids(f, record[f]), field_name(f) == "text", f == "input_ids"), default="")
    value = record.get(field) if field else None
    if _are_ids(field, value) and not (reading.chat or reading.form):
        return id_examples(name, read_ids(field, value), reading, record)

    values = chats.by_field_name(record)
    form = _form(values, field_name(field), reading)
    others = _other_fields(values, form, reading)
    if form:
        templates = reading.templates._replace(named=reading.templates.named or (SAVED if reading.chat else None))
        return [Dialogue(name, reading.renderer, templates, form, chats.read_chats(values, form), values, others)]
    if value:
        is_refused = reading.chat
    elif present:  # Arrow gives every record the fields of all the others, so this empty one may mean nothing.
        is_refused = not reading.field and reading.is_dialogue(record)
    else:
        is_null_chat = not values.keys().isdisjoint(chats.FIELDS) and not any(map(values.get, chats.FIELDS))
        is_refused = not is_null_chat
    if is_refused:
        raise _missing(record, reading)
    if not field:  # Any prose in its other fields is counted as that of an empty text.
        return [Text(name, reading.renderer, "", other_fields=others)] if _has_prose(others) else []
    if field_name(field) == "tokens" or not isinstance(value, str):
        return id_examples(name, read_ids(field, value), reading, record)
    return [Text(name, reading.renderer, readable(value), other_fields=others)]


def id_examples(name: str, ids: np.ndarray, reading: Reading, record: Record) -> list[Text]:
    """If only some tokens have labels, each run of those is an answer."""
    rows, markup, examples = token_rows(ids, reading.renderer.source, record), reading.renderer.markup, []
    for number, row in enumerate(rows, 1):
        answers = [
            answer
            for turn, (start, end) in enumerate(row.labelled, 1)
            for answer in markup.answer(row.ids, start, end, turn, start, end)
        ]
        examples.append(Text(f"{name}#{number}" if len(rows) > 1 else name, reading.renderer, row.ids, answers))
    return examples


def _form(values: Record, text_field: str, reading: Reading) -> chats.Form | None:
    if reading.form:
        if reading.form.answers[0] not in values or values.keys().isdisjoint(reading.form.prompt):
            fields = " and ".join(f"`{name}`" for name in reading.named_fields)
            raise UserError(f"it does not have the fields {fields} (it has {', '.join(values):.200})")
        return reading.form
    if reading.field:
        is_chat = text_field and (reading.chat or are_messages(values[text_field]))
        return chats.Form((text_field,)) if is_chat else None
    form = chats.form_of(values)
    # Only an audit weighs a `text` against the question and the answer beside it. All else takes the text.
    is_instruction = form and form.answers and form.prompt[:1] != ("prompt",) and not reading.chat
    return None if is_instruction and values.get("text") and not reading.accounts else form


def _other_fields(values: Record, form: chats.Form | None, reading: Reading) -> Record:
    """Returns the fields that a trainer may have shown too. There are none if the user has said what it showed."""
    has_named = reading.named_fields and all(field_name(name) in values for name in reading.named_fields)
    if has_named or (form and reading.templates.named) or not reading.accounts:
        return {}
    used = {*(form.fields if form else ["text"]), *_IDS, "tokens"}
    return {name: value for name, value in values.items() if name not in used}


def _has_prose(fields: Record) -> bool:
    return any(is_prose(text) for _, text in texts_by_field(fields))


def _missing(record: Record, reading: Reading) -> UserError:
    has = ", ".join(key for key, value in record.items() if value is not None)
    wanted = reading.field or ("messages" if reading.chat else "text")
    message = (
        f"there is no `{wanted}` field that holds text (it has {has:.200}); for a prompt and its answer, give scan "
        "--prompt_field and --answer_field, and for a whole document or chat, --text_field names another"
    )
    return UserError(message) if reading.is_dialogue(record) else Unreadable(message)


def _are_ids(field: str, value: Any) -> bool:
    if field_name(field) != "tokens":
        return False
    if isinstance(value, str):
        return "ids" in field.lower() or bool(re.match(r"\D{0,9}\d+[\s,]+\d", value))
    return isinstance(value, list) and bool(value) and ("ids" in field.lower() or type(value[0]) is int)
