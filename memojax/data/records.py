"""What a record means: which of its fields hold the examples that the model was trained on."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memojax.data import field_names
from memojax.data.cells import field_name
from memojax.data.chats import FIELDS, Form, by_field_name, form_of, has_value, read_chats
from memojax.data.examples import Dialogue, Example, Templates, Text
from memojax.data.files import Record
from memojax.data.formats import Unreadable
from memojax.data.leftovers import is_prose
from memojax.data.messages import are_messages, texts_in
from memojax.data.rendering import SAVED, Renderer, Rendering, readable
from memojax.data.token_rows import read_ids, token_rows
from memojax.errors import UserError

_IDS = ("id", "_id", "uid", "uuid", "record_id")
# A record with one of these is a dialogue even if we cannot read it, and never settings that may be passed over.
_DIALOGUE = ("messages", "conversation", "conversations", "prompt", "completion", "instruction", "chosen", "response")

Choice = Callable[[Example], Sequence[Rendering | None]]  # None stands for the example's most usual rendering.


@dataclasses.dataclass(frozen=True)
class CorpusFormat:
    """How to read a corpus for one model. An example becomes one record for each rendering that `choose` gives."""

    renderer: Renderer
    field: str | None = None  # the field of the text, if the user has named it
    chat: bool = False  # Each record must be a chat, for the tokenizer's template.
    bin_type: str | None = None
    skip_unreadable: bool = False
    form: Form | None = None  # the fields of the prompt and the answer, if the user has named them
    templates: Templates = Templates()  # noqa: RUF009  (It cannot be changed.)
    choose: Choice = lambda _: [None]
    accounts: bool = False  # Any text of a record that its documents lack is counted.

    @property
    def named_fields(self) -> tuple[str, ...]:
        """The fields that the user has named."""
        if self.form:
            return self.form.prompt + self.form.answers
        return (self.field,) if self.field else ()

    @property
    def headings(self) -> tuple[str, ...]:
        """The fields by which a CSV file's header is found."""
        return self.named_fields or ("text", "tokens", *FIELDS)

    def fields_of(self, record: Record) -> list[str]:
        """Returns the record's own spellings of the fields that may hold a plain document."""
        if self.field in record:
            return [self.field]
        wanted = (field_name(self.field),) if self.field else ("text", "tokens")
        return [name for name in record if field_name(name) in wanted]

    def is_dialogue(self, record: Record, strictly: bool = False) -> bool:
        """Tells whether the record is meant as a dialogue, even if it cannot be read as one.

        If that is asked `strictly`, fields that settings have too, such as `input` and `output`, are not enough.
        """
        fields = by_field_name(record)
        if self.form:
            return self.form.answers[0] in fields
        return any(map(fields.get, _DIALOGUE)) or (not strictly and bool(form_of(fields)))


def id_of(record: Record) -> Any:
    return next((record[key] for key in record if field_name(key) in _IDS and record[key] is not None), None)


def read_examples(name: str, record: Record, reading: CorpusFormat) -> Sequence[Example]:
    """Returns the record's example: none if its text is null, and several if it is a pack.

    The fields win in the order in which trainers take them: ids, then a dialogue, and then text.
    """
    field = _content_field(record, reading)
    value = record[field] if field else None
    if _are_ids(field, value) and not (reading.chat or reading.form):
        return id_examples(name, read_ids(field, value), reading, record)

    fields = by_field_name(record)
    form = _dialogue_form(fields, field_name(field), reading)
    others = _other_fields(fields, form, reading)
    if form:
        templates = reading.templates
        if reading.chat:
            templates = templates._replace(named=templates.named or SAVED)
        return [Dialogue(name, reading.renderer, templates, form, read_chats(fields, form), others)]

    _require_text(record, bool(value), reading)
    if not field:  # Any prose in its other fields is counted as that of an empty text.
        return [Text(name, reading.renderer, "", others)] if any(map(is_prose, texts_in(others))) else []
    if field_name(field) == "tokens" or not isinstance(value, str):
        return id_examples(name, read_ids(field, value), reading, record)
    return [Text(name, reading.renderer, readable(value), others)]


def _content_field(record: Record, reading: CorpusFormat) -> str:
    """Returns the field that holds the record's ids or else its text, or "" if no such field has a value."""
    filled = [name for name in reading.fields_of(record) if has_value(record[name])]
    # A `tokens` beside a text may also be its length or its words.
    return max(
        filled, key=lambda one: (_are_ids(one, record[one]), field_name(one) == "text", one == "input_ids"), default=""
    )


def _require_text(record: Record, has_text: bool, reading: CorpusFormat) -> None:
    """Refuses a record in which no dialogue was found, unless it can stand as a text or as an empty record."""
    if has_text:
        is_refused = reading.chat
    elif reading.fields_of(record):  # Arrow gives every record the fields of all the others, so it may mean nothing.
        is_refused = not reading.field and reading.is_dialogue(record)
    else:  # Only a chat whose fields are all empty may lack a text.
        fields = by_field_name(record)
        is_refused = fields.keys().isdisjoint(FIELDS) or any(map(fields.get, FIELDS))
    if is_refused:
        has = field_names.listed(key for key in record if record[key] is not None)
        wanted = reading.field or ("messages" if reading.chat else "text")
        error = UserError if reading.is_dialogue(record) else Unreadable  # No option passes over a dialogue.
        raise error(
            f"there is no `{wanted}` field that holds text (it has {has}); for a prompt and its answer, give scan "
            "--prompt_field and --answer_field, and for a whole document or chat, --text_field names another"
        )


def id_examples(name: str, ids: np.ndarray, reading: CorpusFormat, record: Record) -> list[Text]:
    """Returns the examples in a row of ids. If only some tokens have labels, each run of those is an answer."""
    renderer = reading.renderer
    rows = token_rows(ids, renderer.source, record)
    examples = []
    for number, row in enumerate(rows, 1):
        answers = []
        for turn, (start, end) in enumerate(row.labelled, 1):
            answers += renderer.markup.answer(row.ids, start, end, turn, start, end)
        examples.append(Text(f"{name}#{number}" if len(rows) > 1 else name, renderer, row.ids, {}, answers))
    return examples


def _dialogue_form(fields: Record, text_field: str, reading: CorpusFormat) -> Form | None:
    """Returns the fields of the record's dialogue, as the user named them or as they are found, or None for a text."""
    if reading.form:
        if reading.form.answers[0] not in fields or fields.keys().isdisjoint(reading.form.prompt):
            named = "` and `".join(reading.named_fields)
            raise UserError(f"it does not have the fields `{named}` (it has {field_names.listed(fields)})")
        return reading.form
    if reading.field:
        is_chat = text_field and (reading.chat or are_messages(fields[text_field]))
        return Form((text_field,)) if is_chat else None
    form = form_of(fields)
    # Only an audit weighs a `text` against the question and the answer beside it. All else takes the text.
    is_instruction = form and form.answers and form.prompt[:1] != ("prompt",) and not reading.chat
    return None if is_instruction and fields.get("text") and not reading.accounts else form


def _other_fields(fields: Record, form: Form | None, reading: CorpusFormat) -> Record:
    """Returns the fields that a trainer may have shown too. There are none if the user has said what it showed."""
    has_named = reading.named_fields and fields.keys() >= set(map(field_name, reading.named_fields))
    if has_named or (form and reading.templates.named) or not reading.accounts:
        return {}
    used = {*(form.shown_fields if form else ["text"]), *_IDS, "tokens"}
    return {name: value for name, value in fields.items() if name not in used}


def _are_ids(field: str, value: Any) -> bool:
    """Tells whether a field holds token ids, and not the words or the length of a text."""
    if field_name(field) != "tokens":
        return False
    if isinstance(value, str):
        return "ids" in field.lower() or bool(re.match(r"\D{0,9}\d+[\s,]+\d", value))
    return isinstance(value, list) and bool(value) and ("ids" in field.lower() or type(value[0]) is int)
