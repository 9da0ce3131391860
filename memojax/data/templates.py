"""The two rules for text that follows a template: it counts, or it repeats."""

import re

# Python refuses to convert between text and integers of more than 4,300 digits.
_LITERAL = re.compile(r"(?<!\S)0(?:[xX][0-9a-fA-F]{1,3000}|[oO][0-7]{1,3000}|[bB][01]{1,3000})(?!\S)")
_PIECE = re.compile(r"\d{1,4000}|[^\d\s]+")
_NO_QUOTES = str.maketrans("", "", "'\"\\")


def is_incrementing(text: str) -> bool:
    """Tells whether the text is a cycle of fixed strings and of numbers in arithmetic progression, not all constant."""
    text = _LITERAL.sub(lambda literal: str(int(literal[0], 0)), text)
    text = text.replace("\\n", "").replace("\\x", "").translate(_NO_QUOTES)
    pieces = [int(piece) if piece.isdecimal() else piece for piece in _PIECE.findall(text)]
    if len(pieces) > 4:
        pieces = pieces[1:-1]  # A window's edges may cut through them.
    for period in range(1, len(pieces) // 2 + 1):
        if not _is_cycle(pieces, period):
            continue
        if pieces[period:] == pieces[:-period]:
            return False
        if any(isinstance(piece, int) for piece in pieces[2 * period :]):
            return True
    return False


def _is_cycle(pieces: list[int | str], period: int) -> bool:
    """Tells whether, from each cycle of `period` pieces to the next, strings stay and numbers move by fixed steps."""
    steps: dict[int, int] = {}
    for index in range(period, len(pieces)):
        before = pieces[index - period]
        now = pieces[index]
        if isinstance(before, int) and isinstance(now, int):
            if steps.setdefault(index % period, now - before) != now - before:
                return False
        elif before != now:
            return False
    return True


def is_periodic(text: str) -> bool:
    """Tells whether the text, less its first and last character, has a period of at most half its length.

    A window is *repeating* when it is periodic and not incrementing.
    """
    text = text[1:-1]
    half = text[: (len(text) + 1) // 2]
    period = text.find(half, 1)
    while period > 0:
        if text.startswith(text[period:]):
            return True
        period = text.find(half, period + 1)
    return False
