"""Long tables, whose rows the page holds as data. Its script searches and sorts them, and shows a few at a time."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

MOST_ROWS = 50_000


class Column(NamedTuple):
    title: str
    key: str
    form: str = ""  # "," or ".2f" or "%" for a number, or the name of a kind of cell that a section's script draws


class Listing(NamedTuple):
    name: str  # It is the table's id in the page.
    noun: str  # what the rows are, in the plural
    columns: Sequence[Column]
    rows: Callable[[], Iterator[dict[str, Any]]]  # the most important first
    total: int
    file: str  # the file of the run folder that has all rows


def as_scripts(listings: Sequence[Listing], room: int) -> str:
    """Returns the listings as JSON in script elements. They take rows in turn until `room` bytes are used."""
    taken: list[list[str]] = [[] for _ in listings]
    sources = [itertools.islice(listing.rows(), MOST_ROWS) for listing in listings]
    for rows in itertools.zip_longest(*sources):
        for listing, own, row in zip(listings, taken, rows, strict=True):
            if row is not None:
                text = _as_json([_rounded(row.get(column.key)) for column in listing.columns])
                if (room := room - len(text.encode()) - 1) >= 0:
                    own.append(text)
        if room < 0:
            break
    return "".join(
        f'<script type="application/json" id="{one.name}-rows">[{",".join(own)}]</script>\n'
        for one, own in zip(listings, taken, strict=True)
    )


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return list(map(_rounded, value)) if isinstance(value, tuple) else value


def _as_json(value: Any) -> str:
    """Without a literal "<", no text can end the script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
