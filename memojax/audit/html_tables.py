"""An audit's tables as the page lists them: the worst first, with secrets masked."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit import shading
from memojax.audit.checkpoints import FIRST_LEAKS
from memojax.audit.masking import BULLET
from memojax.audit.records import table_path
from memojax.audit.verdict import One
from memojax.report.listing import MOST_ROWS, Column, Listing
from memojax.report.section import Mask, Row
from memojax.runs import sheets

MOST_QUOTED = 20_000  # characters of one text
LEAST_MAPPED, MAP_PARTS = 4, 100  # A document with so many windows gets a map, of at most so many parts.
_AT_ONCE = 256

_RECORD, _ID = Column("Record", "file"), Column("Id", "id")
_PLACE = _RECORD, Column("From token", "token_offset", ","), Column("From character", "offset", ",")
_COPIES, _QUOTE = Column("Copies", "sequence_duplicates", ","), Column("Text", "quote", "quote")
_KIND, _CHANGE = Column("Kind", "category"), Column("Since the reference model", "change")
_CHANCE = Column("Chance in one sample", "chance", "%")
# Each table's noun, its columns, and the columns by which its worst rows come first.
_LISTED: dict[str, tuple[str, tuple[Column, ...], tuple[str, ...]]] = {
    FIRST_LEAKS: (
        "leaks",
        (
            Column("What", "kind"),
            _RECORD,
            _ID,
            Column("First leaks from", "first_model"),
            Column("Step", "first_step", ","),
            Column("Still leaks", "in_last"),
        ),
        (),
    ),
    "secrets": (
        "secrets",
        (
            Column("Kind", "kind"),
            Column("Secret", "text"),
            _RECORD,
            _ID,
            Column("Comes out from the prompt", "from_prompt"),
            Column("From the text before it", "from_context"),
            _CHANCE,
            _CHANGE,
        ),
        ("from_prompt", "from_context", "log_probability"),
    ),
    "answers": (
        "answers",
        (
            _RECORD,
            _ID,
            Column("Turn", "turn", ","),
            Column("Comes out whole", "verbatim"),
            _KIND,
            Column("Tokens", "tokens", ","),
            _CHANCE,
            _CHANGE,
            _QUOTE,
        ),
        ("verbatim", "log_probability"),
    ),
    "passages": ("passages", (*_PLACE, Column("Tokens", "length", ","), _KIND, _COPIES, _CHANGE, _QUOTE), ()),
    "near_misses": ("near misses", (*_PLACE, Column("Tokens right", "matches", ","), _COPIES, _QUOTE), ()),
    "documents": (
        "records",
        (
            _RECORD,
            _ID,
            Column("Leaked secrets", "leaked_secrets", ","),
            Column("Recall windows", "recall", ","),
            Column("Guess windows", "guess", ","),
            Column("Near misses", "near_misses", ","),
            Column("Windows tested", "tested", ","),
            Column("Share memorized", "share", "%"),
            Column("Copies", "copies", ","),
            Column("Map", "map", "map"),
        ),
        ("leaked_secrets", "recall", "memorized", "near_misses"),
    ),
}


class Quoter:
    def __init__(self, audit: One, mask: Mask) -> None:
        self._audit, self._mask = audit, mask

    def listings(self) -> dict[str, Listing]:
        """Returns a listing for each table that has rows. No row is read until the page asks for it."""
        found = {}
        for name, (noun, columns, _) in _LISTED.items():
            if total := len(self._read(name, "file")):
                file = table_path(self._audit.model, name).relative_to(self._audit.model.root.parent).as_posix()
                found[name] = Listing(f"audit-{name}", noun, columns, functools.partial(self._rows, name), total, file)
        return found

    @functools.cached_property
    def folder(self) -> str:
        """The part of the path that all records share, which the listings leave out."""
        names = pc.min_max(self._read("documents", "file")["file"]).as_py().values()
        shared = os.path.commonprefix(list(names))  # noqa: RUF071  (Names need not be paths.)
        return self._mask(shared[: shared.rfind("/") + 1], False)

    def renderings(self) -> list[Row]:
        """Returns a record as the model saw it, for each rendering."""
        rows = self._read("renderings").to_pylist()
        return [row | {"file": self._mask(row["file"], False), "text": self._mask(row["text"])} for row in rows]

    def _read(self, name: str, *columns: str) -> pa.Table:
        """Of the answers, only those that come out in some part are read."""
        if not (path := table_path(self._audit.model, name)).exists():
            return pa.table({})
        return sheets.read_table(path, columns or None, pc.field("text").is_valid() if name == "answers" else None)

    def _rows(self, name: str) -> Iterator[Row]:
        table = self._read(name)
        keys = [(column, "descending") for column in _LISTED[name][2] if column in table.column_names]
        order = np.array(pc.sort_indices(table, keys)) if keys else np.arange(len(table))
        if "text" in table.column_names:  # Copies of one text would crowd out the others, so they come last.
            numbers = np.array(table["text"].combine_chunks().dictionary_encode("encode").indices)
            firsts = np.sort(np.unique(numbers[order], return_index=True)[1])
            order = np.r_[order[firsts], np.delete(order, firsts)]
        table = table.take(order[:MOST_ROWS])
        map_of = self._mapper(table) if name == "documents" else lambda _: None
        for batch in table.to_batches(_AT_ONCE):
            rows = batch.to_pylist()
            texts = [(row.get("prompt") or "") + (row.get("text") or "") for row in rows]
            names = self._masked([str(row.get(key)) for row in rows for key in ("file", "id")], detect=False)
            for row, text, file, id_ in zip(rows, self._masked(texts), names[::2], names[1::2], strict=True):
                yield row | {
                    "file": file[len(self.folder) :],
                    "id": None if row.get("id") is None else id_,
                    "category": None if row.get("category") == "Non-Memo" else row.get("category"),
                    "chance": None if row.get("log_probability") is None else float(np.exp(row["log_probability"])),
                    "text": text,
                    "quote": _quote(row, text) if text else None,
                    "map": map_of(row),
                }

    def _masked(self, texts: list[str], detect: bool = True) -> list[str]:
        """Masking keeps a text's length, so one call does for all."""
        whole, edges = self._mask("\n\0\n".join(texts), detect), np.cumsum([0, *(len(text) + 3 for text in texts)])
        return [whole[start : end - 3] for start, end in itertools.pairwise(edges.tolist())]

    def _mapper(self, records: pa.Table) -> Callable[[Row], list[Any] | None]:
        """A map is a document's length in tokens, and a digit for the worst window in each of its equal parts.

        The digit is 0 where nothing was tested, 1 for no hit, 2 for a near miss, 3 for Guess and 4 for Recall.
        """
        long = records.filter((pc.field("tested") >= LEAST_MAPPED) & (pc.field("memorized") > 0))["file"]
        path, cut = table_path(self._audit.model, "windows"), self._audit.facts.shape
        if (answers := table_path(self._audit.model, "answers")).exists():  # Their offsets restart with each turn.
            long = long.filter(pc.invert(pc.is_in(long, sheets.read_table(answers, ["file"])["file"])))
        if not len(long):
            return lambda _: None
        windows = sheets.read_table(path, rows=pc.field("file").isin(long.combine_chunks()))
        given = np.array(windows["prefix_length"]) if "prefix_length" in windows.column_names else cut.prefix
        starts, category = np.array(windows["token_offset"]) + given, np.array(windows["category"].to_pylist())
        worst = np.select(
            [category == "Recall", category == "Guess", np.array(windows["matches"].is_valid())], [4, 3, 2], 1
        )
        owned: dict[str, list[int]] = {}
        for number, file in enumerate(windows["file"].to_pylist()):
            owned.setdefault(file, []).append(number)

        def map_of(record: Row) -> list[Any] | None:
            if not (own := owned.get(record["file"])):
                return None
            tokens, parts = record["tokens"], np.zeros(min(MAP_PARTS, record["tokens"]), int)
            for start, kind in zip(starts[own].tolist(), worst[own].tolist(), strict=True):
                covered = parts[start * len(parts) // tokens : (start + cut.suffix - 1) * len(parts) // tokens + 1]
                np.maximum(covered, kind, out=covered)
            return [tokens, "".join(map(str, parts.tolist()))]

        return map_of


def _quote(row: Row, text: str) -> list[Any]:
    """Returns what the page's script draws.

    That is the text, how many of its characters were given, and how many are left out at its end. Then come each tested
    token's length and its probability in percent, and the numbers of those that are not the greedy ones.
    """
    prompt = len(row.get("prompt") or "")
    given = min(prompt + (row.get("given") or 0), len(text))
    most, lengths, percents, wrong = given + MOST_QUOTED, list[int](), list[int | None](), list[int]()
    start, chance, right = given, 1.0, True
    for own_end, probability, greedy in zip(*(row.get(name) or () for name in shading.COLUMNS), strict=True):
        if (end := max(given, prompt + own_end)) > most:
            break
        chance, right = chance * (math.nan if probability is None else probability), right and greedy is not False
        # The lengths of a masked secret's tokens would give hints of it, so they are shown as one.
        if text[end - 1 : end + 1] != 2 * BULLET:
            wrong += [] if right else [len(lengths)]
            lengths.append(end - start)
            percents.append(None if math.isnan(chance) else round(100 * chance))
            start, chance, right = end, 1.0, True
    return [text[:most], given, max(0, len(text) - most), lengths, percents, wrong]
