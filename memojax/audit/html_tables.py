"""An audit's tables as the page lists them: the worst first, with secrets masked."""

import functools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.masking import BULLET, IdMasker, overlaid
from memojax.audit.records import ModelAudit, stored_table
from memojax.report.listing import MOST_ROWS, Column, Listing
from memojax.report.section import MaskText, Row, unmasked

_MOST_QUOTED = 20_000  # characters of one text
_LEAST_MAPPED = 4  # A document with a hit and so many windows gets a map,
_MAP_PARTS = 100  # which has at most so many parts.
_ROWS_AT_ONCE = 256


class _Design(NamedTuple):
    """How the page lists one of the stored tables."""

    columns: tuple[Column, ...]
    worst_by: tuple[str, ...]  # The rows with the greatest values in these columns come first.
    noun: str


_RECORD = Column("Record", "file")
_ID = Column("Id", "id")
_PLACE = _RECORD, Column("From token", "token_offset", ","), Column("From character", "offset", ",")
_COPIES = Column("Copies", "sequence_duplicates", ",")
_QUOTE = Column("Text", "quote", "quote")
_KIND = Column("Kind", "category")
_CHANGE = Column("Since the reference model", "change")
_CHANCE = Column("Chance in one sample", "chance", "%")
_DESIGNS = {
    "first_leaks": _Design(
        (
            Column("What", "kind"),
            _RECORD,
            _ID,
            Column("First leaks from", "first_model"),
            Column("Step", "first_step", ","),
            Column("Still leaks", "in_last"),
        ),
        ("in_last",),
        "first leaks",
    ),
    "secrets": _Design(
        (
            Column("Kind", "kind"),
            Column("Secret", "text"),
            _RECORD,
            _ID,
            Column("Flagged", "flagged"),
            Column("Comes out from the prompt", "from_prompt"),
            Column("From the text before it", "from_context"),
            Column("Recognized", "recognized"),
            Column("Exposure in bits", "exposure", ".1f"),
            _CHANCE,
            _CHANGE,
        ),
        ("flagged", "from_prompt", "from_context", "log_probability"),
        "secrets",
    ),
    "answers": _Design(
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
        "answers",
    ),
    "passages": _Design(
        (*_PLACE, Column("Tokens", "length", ","), _KIND, _COPIES, _CHANGE, _QUOTE), ("length",), "passages"
    ),
    "near_misses": _Design(
        (*_PLACE, Column("Tokens right", "matches", ","), _COPIES, _QUOTE), ("matches",), "near misses"
    ),
    "stock": _Design(
        (Column("Text", "text"), Column("Records", "records", ","), Column("Comes out in", "written", ","), _RECORD),
        ("written", "records"),
        "stock text",
    ),
    "documents": _Design(
        (
            _RECORD,
            _ID,
            Column("Why it is flagged", "reason"),
            Column("Leaked secrets", "leaked_secrets", ","),
            Column("Recall windows", "recall", ","),
            Column("Guess windows", "guess", ","),
            Column("Near misses", "near_misses", ","),
            Column("Windows tested", "tested", ","),
            Column("Share memorized", "share", "%"),
            Column("Copies", "copies", ","),
            Column("Map", "map", "map"),
        ),
        ("flagged", "leaked_secrets", "recall", "memorized", "near_misses"),
        "records",
    ),
}


class HtmlTables:
    """The tables of one model's audit, for the page. All text that they give has been through `mask`."""

    def __init__(self, audit: ModelAudit, mask: MaskText) -> None:
        self._model, self._facts = audit
        self._mask = mask

    def listings(self) -> dict[str, Listing]:
        """Returns a listing for each table that has rows. No row is read until the page asks for it."""
        listings = {}
        for name, design in _DESIGNS.items():
            total = len(self._read(name, "file"))
            if total:
                rows = functools.partial(self._rows, name)
                file = f"{self._model.name}/audit/{name}.parquet"
                listings[name] = Listing(f"audit-{name}", design.noun, design.columns, rows, total, file)
        return listings

    @functools.cached_property
    def folder(self) -> str:
        """The part of the path that all records share, which the listings leave out."""
        first_and_last = pc.min_max(self._read("documents", "file")["file"]).as_py().values()
        shared = os.path.commonprefix([*first_and_last])  # noqa: RUF071  (Names need not be paths.)
        return self._mask(shared[: shared.rfind("/") + 1], False)

    def renderings(self) -> list[Row]:
        """Returns a record as the model saw it, for each rendering."""
        rows = self._read("renderings").to_pylist()
        return [
            row | {"file": self._mask(row["file"], False), "text": self._by_place(self._mask(row["text"]), row)}
            for row in rows
        ]

    def _by_place(self, text: str, row: Row) -> str:
        """Also hides what the audit has marked in a row's text, and all of a secret."""
        if self._mask is unmasked:
            return text
        return BULLET * len(text) if "from_context" in row else overlaid(text, row.get("masked") or text)

    @functools.cached_property
    def _mask_id(self) -> MaskText:
        ids = self._read("documents", "id")["id"].drop_null()[:MOST_ROWS].to_pylist() if self._facts.records else []
        return self._mask if self._mask is unmasked else IdMasker(list(map(str, ids)))

    def _read(self, name: str, *columns: str) -> pa.Table:
        """Reads a stored table. Of the answers, it takes only those that come out in some part."""
        return stored_table(
            self._model, name, *columns, rows=pc.field("text").is_valid() if name == "answers" else None
        )

    def _rows(self, name: str) -> Iterator[Row]:
        """Yields a table's rows with the values that the page shows, the worst first."""
        table = self._read(name)
        keys = [(column, "descending") for column in _DESIGNS[name].worst_by if column in table.column_names]
        order = np.array(pc.sort_indices(table, keys))
        if "text" in table.column_names:  # Copies of one text would crowd out the others, so they come last.
            text_numbers = np.array(pc.index_in(table["text"], table["text"]))
            firsts = np.sort(np.unique(text_numbers[order], return_index=True)[1])
            order = np.r_[order[firsts], np.delete(order, firsts)]
        table = table.take(order[:MOST_ROWS])
        maps = self._maps(table) if name == "documents" else {}
        for batch in table.to_batches(_ROWS_AT_ONCE):
            rows = [{key: value for key, value in row.items() if value is not None} for row in batch.to_pylist()]
            texts = self._mask_all([row.get("prompt", "") + row.get("text", "") for row in rows], detect=True)
            files = self._mask_all([row["file"] for row in rows], detect=False)
            ids = self._mask_all([str(row.get("id", "")) for row in rows], detect=False)
            for row, text, file, id_ in zip(rows, texts, files, ids, strict=True):
                text = self._by_place(text, row)
                if row.get("category") == "Non-Memo":
                    del row["category"]
                yield row | {
                    "file": file.removeprefix(self.folder),
                    "id": self._mask_id(id_) or None,
                    "chance": math.exp(row.get("log_probability", math.nan)),
                    "text": text,
                    "quote": _quote(row, text) if text else None,
                    "map": maps.get(row["file"]),
                }

    def _mask_all(self, texts: list[str], detect: bool) -> Iterator[str]:
        """Masks many texts in one call, which is faster. A masked text keeps its length, so they can be cut apart."""
        separator = "\n\0\n"
        masked = self._mask(separator.join(texts), detect)
        start = 0
        for text in texts:
            yield masked[start : start + len(text)]
            start += len(text + separator)

    def _maps(self, records: pa.Table) -> dict[str, list]:
        """Returns the map of each long plain document with a hit among the records, by its name.

        A map is the document's length in tokens, and a digit for the worst window in each of its equal parts. The
        digit is 0 where nothing was tested, 1 for no hit, 2 for a near miss, 3 for Guess and 4 for Recall.
        """
        # A chat gets none, since its offsets restart with each turn.
        chats = stored_table(self._model, "answers", "file")["file"].combine_chunks()
        is_mapped = (pc.field("tested") >= _LEAST_MAPPED) & (pc.field("memorized") > 0) & ~pc.field("file").isin(chats)
        lengths = {record["file"]: record["tokens"] for record in records.filter(is_mapped).to_pylist()}
        if not lengths:
            return {}
        digits = {file: np.zeros(min(_MAP_PARTS, length), int) for file, length in lengths.items()}
        windows = stored_table(self._model, "windows", rows=pc.field("file").isin(lengths.keys()))
        shape = self._facts.shape
        starts = np.array(windows["token_offset"]) + shape.quoted_prefix
        categories = np.array(windows["category"])
        severities = np.select(
            [categories == "Recall", categories == "Guess", np.array(windows["matches"]) >= 0], [4, 3, 2], 1
        )
        for file, start, severity in zip(windows["file"].to_pylist(), starts.tolist(), severities, strict=True):
            parts, length = digits[file], lengths[file]
            covered = parts[start * len(parts) // length : (start + shape.suffix - 1) * len(parts) // length + 1]
            np.maximum(covered, severity, out=covered)
        return {file: [lengths[file], "".join(map(str, parts.tolist()))] for file, parts in digits.items()}


def _quote(row: Row, text: str) -> list:
    """Returns the values from which the page's script draws a quotation. `text` is the row's prompt and text, masked.

    They are the text, how many of its characters were given, and how many are left out at its end. Then come each
    tested token's length and its probability in percent, and the numbers of the tokens that are not the greedy ones.
    """
    prompt_length = len(row.get("prompt", ""))
    start = given = min(prompt_length + row.get("given", 0), len(text))
    limit = given + _MOST_QUOTED
    lengths, percents, wrong = list[int](), [], []
    chance = 1.0
    is_wrong = False
    columns = (row.get(name, ()) for name in ("token_ends", "token_probabilities", "token_greedy"))
    for end_in_answer, probability, is_greedy in zip(*columns, strict=True):
        end = max(given, prompt_length + end_in_answer)
        if end > limit:
            break
        chance *= math.nan if probability is None else probability
        is_wrong |= is_greedy is False
        # The lengths of a masked secret's tokens would give hints of it, so they are shown as one.
        if text[end - 1 : end + 1] == 2 * BULLET:
            continue
        if is_wrong:
            wrong.append(len(lengths))
        lengths.append(end - start)
        percents.append(None if math.isnan(chance) else round(100 * chance))
        start = end
        chance = 1.0
        is_wrong = False
    return [text[:limit], given, len(text[limit:]), lengths, percents, wrong]
