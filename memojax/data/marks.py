"""Follows each piece of a chat's text through a template, to see whether and where it stands in the rendering.

A piece is a line without the spaces around it. The chat is rendered once more with a mark on both sides of each piece.
The marks are letters and digits, so they pass through trimming and JSON, and they are taken out again afterwards.
"""

import functools
import re
from typing import Any, NamedTuple

BLANK = "zqjzq"  # a mark that only keeps a template from recognizing what it stands in
_OPENING = "zqj{}azq"  # Both take the number of their piece.
_CLOSING = "zqj{}bzq"
_MARK = re.compile(r"(?i)zqj(?:\d+[ab])?zq")
_PIECE = re.compile(r"\S(?:.*\S)?")
_NEAR = 1000  # A piece is looked for as whole words within this many characters of its first place.


class Piece(NamedTuple):
    message: int  # the index in the chat of the message that holds it
    text: str


class Located(NamedTuple):
    """A piece, and the characters of the rendering at which it starts and ends."""

    start: int
    end: int
    piece: Piece


@functools.cache
def _tags_of(template: str) -> re.Pattern:
    """Returns a pattern for the tags, such as </think>, that a template may look for in a message."""
    tags = re.findall(r"</?\|?[a-z_]+\|?>", "<think></think>" + template)
    return re.compile(f"({'|'.join(map(re.escape, set(tags)))})")


class Marker:
    """Marks the pieces of one chat for a Jinja template. The tags that the template names stay outside the marks."""

    def __init__(self, template: str) -> None:
        self._tags = _tags_of(template)
        self.pieces: list[Piece] = []  # in the order of their marks' numbers

    def mark(self, value: Any, message: int) -> Any:
        """Marks the text at any depth of a value of the message that has this index."""

        def with_marks(match: re.Match) -> str:
            number = len(self.pieces)
            self.pieces.append(Piece(message, match[0]))
            return _OPENING.format(number) + match[0] + _CLOSING.format(number)

        if isinstance(value, str):
            parts = self._tags.split(value)
            parts[::2] = [_PIECE.sub(with_marks, part) for part in parts[::2]]
            return "".join(parts)
        if isinstance(value, dict):
            # A tool call's id and type, and a part's type, are for the template to read.
            labels = ("id", "type") if value.keys() & ("function", "arguments", "text") else ()
            return {key: part if key in labels else self.mark(part, message) for key, part in value.items()}
        return [self.mark(part, message) for part in value] if isinstance(value, list) else value

    def follow(self, marked: str) -> list[Located]:
        """Returns where each piece first stands in a rendering with marks, once those are taken out of it."""
        positions: dict[str, int] = {}
        removed = 0
        for mark in _MARK.finditer(marked):
            positions.setdefault(mark[0].lower(), mark.start() - removed)
            removed += len(mark[0])
        located = []
        for number, piece in enumerate(self.pieces):
            start = positions.get(_OPENING.format(number), len(marked))
            end = positions.get(_CLOSING.format(number), 0)
            if start < end:
                located.append(Located(start, end, piece))
        return sorted(located)


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def search(text: str, pieces: list[Piece]) -> list[Located]:
    """Finds the pieces in a text that has no marks: each after the one before it if possible, and as whole words."""
    located = []
    cursor = 0
    for piece in pieces:
        start = text.find(piece.text, cursor)
        if start < 0:
            start = text.find(piece.text)
        else:
            as_words = re.compile(rf"(?<!\w){re.escape(piece.text)}(?!\w)")
            match = as_words.search(text, start, start + len(piece.text) + _NEAR)
            start = match.start() if match else start
        if start >= 0:
            end = start + len(piece.text)
            located.append(Located(start, end, piece))
            cursor = max(cursor, end)
    return sorted(located)
