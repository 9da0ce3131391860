"""Accounts for the text of a record that stands outside its dialogue or its document."""

import re
from collections.abc import Iterable, Iterator

from memojax.data.chats import ANSWERS
from memojax.data.files import Record
from memojax.data.messages import texts_in

_PROSE_WORDS, _PROSE_BYTES = 5, 30  # A text with this many words, or bytes beyond ASCII's, is more than a label.
_LABEL_NAME = re.compile(
    r"meta|source|origin|categ|topic|type|kind|label|tag|lang|date|time|creat|name|title|licen|split"
)
_SHOWN_NAME = re.compile(r"[a-z_]{1,30}")  # Any other key may be data itself, such as an address.


class Gap(str):
    """Says what was not tested, where that is so much that the audit cannot support a pass."""


def is_prose(text: str) -> bool:
    words = len(text.split(maxsplit=_PROSE_WORDS))
    return words >= _PROSE_WORDS or len(text.encode(errors="replace")) - len(text) >= _PROSE_BYTES


def texts_by_field(fields: Record) -> Iterator[tuple[str, str]]:
    return ((name, text) for name, value in fields.items() for text in texts_in(value))


def untested_fields(texts: Iterable[tuple[str, str]], shown: str) -> list[str]:
    """Says which fields hold text that the model was not shown. A label, such as a source or a date, leaves no gap."""
    notes: dict[str, str] = {}
    for name, text in texts:
        note = "records have labels in other fields, which were not tested"
        is_phrase = len(text.split(maxsplit=1)) > 1 and not _LABEL_NAME.search(name)
        if is_prose(text) or is_phrase or name in ANSWERS:
            field = f"`{name}`" if _SHOWN_NAME.fullmatch(name) else "another field"
            note = Gap(f"records have text in {field} that was not tested")
        if note not in notes and text.strip() not in shown:
            notes[note] = note
    return list(notes.values())
