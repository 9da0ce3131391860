"""Follows each piece of a chat's text through a template, to see whether and where it stands in the rendering.

A piece is a line without the spaces around it. The chat is rendered once more with a mark on both sides of each piece.
The marks are letters and digits, so they pass through trimming and JSON, and they are taken out again afterwards.
"""

import re
from typing import Any, NamedTuple

from memojax.data.messages import TEXT_KEYS, Message

BLANK = "zqjzq"  # a mark that only keeps a template from recognizing what it stands in
_MARK = re.compile(r"zqj(?:(\d+)([ab]))?zq", re.IGNORECASE)
_PIECE = re.compile(r"\S(?:.*\S)?")
_NEAR = 1000  # A piece is looked for as whole words within this many characters of its first place.
_TAG = re.compile(r"</?\|?[a-z_]+\|?>")


class Piece(NamedTuple):
    message: int  # the place in the chat of the message that holds it
    text: str


class Found(NamedTuple):
    """A piece, and the characters of the rendering at which it starts and ends."""

    start: int
    end: int
    piece: Piece


class Marker:
    """A template may look for tags such as </think> in a message, so those that it names stay outside the marks."""

    def __init__(self, template: str) -> None:
        tags = sorted({"<think>", "</think>", *_TAG.findall(template)})
        self._tags = re.compile(f"({'|'.join(map(re.escape, tags))})")

    def pieces(self, messages: list[Message]) -> tuple[list[Message], list[Piece]]:
        """Returns the messages with marks, and the pieces in the order of the marks' numbers."""
        pieces: list[Piece] = []
        marked = [
            message | {key: self.mark(message[key], place, pieces) for key in _IN_ORDER if key in message}
            for place, message in enumerate(messages)
        ]
        return marked, pieces

    def mark(self, value: Any, message: int, pieces: list[Piece]) -> Any:
        """Marks the text at any depth of the value, and adds its pieces to the list."""

        def wrap(match: re.Match) -> str:
            pieces.append(Piece(message, match[0]))
            return f"zqj{len(pieces) - 1}azq{match[0]}zqj{len(pieces) - 1}bzq"

        if isinstance(value, str):
            parts = self._tags.split(value)
            parts[::2] = [_PIECE.sub(wrap, part) for part in parts[::2]]
            return "".join(parts)
        if isinstance(value, dict):
            return {
                key: part if _is_label(key, value) else self.mark(part, message, pieces) for key, part in value.items()
            }
        return [self.mark(part, message, pieces) for part in value] if isinstance(value, list) else value


_IN_ORDER = sorted(TEXT_KEYS, key=lambda key: (key == "tool_calls", key == "content"))  # as templates write them


def _is_label(key: str, part: dict) -> bool:
    """A tool call's id and type, and a part's type, are for the template to read."""
    return key in ("id", "type") and not part.keys().isdisjoint(("function", "arguments", "text"))


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def follow(marked: str, pieces: list[Piece]) -> list[Found]:
    """Returns where each piece first stands, once the marks are taken out of this rendering."""
    starts: dict[int, int] = {}
    found: dict[int, Found] = {}
    removed = 0
    for match in _MARK.finditer(marked):
        position = match.start() - removed
        removed += len(match[0])
        number = int(match[1] or len(pieces))
        if number < len(pieces) and match[2].lower() == "a":
            starts.setdefault(number, position)
        elif number in starts:
            found.setdefault(number, Found(starts[number], position, pieces[number]))
    return sorted(found.values())


def search(text: str, pieces: list[Piece]) -> list[Found]:
    """Finds the pieces in a text that has no marks: each after the one before it if possible, and as whole words."""
    found, cursor = [], 0
    for piece in pieces:
        start = text.find(piece.text, cursor)
        if start >= 0:
            whole = re.compile(rf"(?<!\w){re.escape(piece.text)}(?!\w)").search(
                text, start, start + len(piece.text) + _NEAR
            )
            start = whole.start() if whole else start
        else:
            start = text.find(piece.text)
        if start >= 0:
            found.append(Found(start, start + len(piece.text), piece))
            cursor = max(cursor, found[-1].end)
    return sorted(found)
