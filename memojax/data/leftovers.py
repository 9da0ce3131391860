"""Accounts for the text of a record that stands outside its dialogue or its document."""

import re
from collections.abc import Iterable

from memojax.data import field_names
from memojax.data.chats import ANSWERS
from memojax.data.messages import texts_in

# A text with this many words, or this many bytes beyond one a character, is more than a label.
_PROSE_WORDS = 5
_PROSE_BYTES = 30
_LABEL_NAME = re.compile(
    r"meta|source|origin|categ|topic|type|kind|label|tag|lang|date|time|creat|name|title|licen|split"
)


class Gap(str):
    """Says what was not tested, where that is so much that the audit cannot support a pass."""


def tally(count: int, note: str) -> str:
    """Puts a count before a note in the plural, as in "2 chats have no answer" or "1 of the chats has no answer"."""
    if count != 1:
        return f"{count:,} {note}"
    singular = re.sub(r"^(\w+) have", r"\1 has", note).replace("and were", "and was")
    return f"1 of the {singular}"


def is_prose(text: str) -> bool:
    """Tells running text from a label, also in a script that has no spaces."""
    words = len(text.split(maxsplit=_PROSE_WORDS))
    return words >= _PROSE_WORDS or len(text.encode(errors="replace")) - len(text) >= _PROSE_BYTES


def untested_fields(fields: Iterable[tuple[str, object]], shown: str) -> list[str]:
    """Says which fields hold text that is not in what was `shown`. A label, such as a source or a date, is no `Gap`."""
    notes = []
    for name, value in fields:
        for text in texts_in(value):
            note = "records have labels in other fields, which were not tested"
            is_phrase = len(text.split(maxsplit=1)) > 1 and not _LABEL_NAME.search(name)
            if is_prose(text) or is_phrase or name in ANSWERS:
                field = f"`{name}`" if field_names.is_usual(name) else "another field"
                note = Gap(f"records have text in {field} that was not tested")
            if note not in notes and text.strip() not in shown:
                notes.append(note)
    return notes
