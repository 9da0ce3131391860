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
    form: str = ""  # "," or ".2f" or "%" for a number, "choice" to filter by it, or a kind of cell that a section draws


class Listing(NamedTuple):
    name: str  # It is the table's id in the page.
    noun: str  # what the rows are, in the plural
    columns: Sequence[Column]
    rows: Callable[[], Iterator[dict[str, Any]]]  # the most important first
    total: int
    file: str  # the file of the run folder that has all rows


def as_scripts(listings: Sequence[Listing], room: int) -> str:
    """Returns the listings' rows as JSON in script elements. They take rows in turn until `room` bytes are used."""
    taken: dict[str, list[str]] = {listing.name: [] for listing in listings}
    turns = itertools.zip_longest(*(listing.rows() for listing in listings))
    for rows in itertools.islice(turns, MOST_ROWS):
        for listing, row in zip(listings, rows, strict=True):
            if row:
                cells = [_rounded(row.get(column.key)) for column in listing.columns]
                # Without a literal "<", no text can end the script element.
                text = json.dumps(cells, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
                room -= len(text.encode()) + 1
                if room >= 0:
                    taken[listing.name].append(text)
        if room < 0:
            break
    return "".join(
        f'<script type="application/json" id="{name}-rows">[{",".join(texts)}]</script>\n'
        for name, texts in taken.items()
    )


def _rounded(value: Any) -> Any:
    """Keeps five digits of a float, also inside a tuple. One that is not finite becomes None, as JSON lacks it."""
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return list(map(_rounded, value)) if isinstance(value, tuple) else value
