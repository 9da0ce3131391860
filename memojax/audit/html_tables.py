"""An audit's tables as the page lists them: the worst first, with secrets masked."""

import functools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.checkpoints import FIRST_LEAKS
from memojax.audit.masking import BULLET, IdMasker, overlaid
from memojax.audit.records import KINDS, ModelAudit, distinct_secrets, stored_table
from memojax.audit.verdict import Audits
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
_WHOSE = _RECORD, Column("Id", "id"), Column("Model", "model", "choice")
_PLACE = _RECORD, Column("From token", "token_offset", ","), Column("From character", "offset", ",")
_DUPLICATES = Column("Times in the corpus", "sequence_duplicates", ",")
_KIND = Column("Kind of data", "kind", "choice")
_QUOTE = Column("Text", "quote", "quote")
_DESIGNS = {
    "results": _Design(
        (
            *_WHOSE,
            Column("Result", "result", "choice"),
            _KIND,
            Column("Reason", "reason", "choice"),
            Column("Copies", "copies", ","),
            Column("First flagged at step", "since", ","),
            _QUOTE,
            Column("Map", "map", "map"),
        ),
        (),
        "records",
    ),
    "secrets": _Design(
        (
            *_WHOSE,
            _KIND,
            Column("Secret", "text"),
            Column("Records with it", "records", ","),
            Column("Leaks", "flagged", "choice"),
            Column("Recognized", "recognized", "choice"),
            Column("Exposure in bits", "exposure", ".1f"),
        ),
        ("flagged", "exposure"),
        "secrets",
    ),
    "stock": _Design(
        (
            Column("Text", "text"),
            Column("Records with it", "records", ","),
            Column("Comes out in", "written", ","),
            _RECORD,
        ),
        ("written", "records"),
        "stock sentences",
    ),
    "passages": _Design(
        (
            *_PLACE,
            Column("Tokens", "length", ","),
            Column("Class", "category", "choice"),
            _DUPLICATES,
            Column("Since the reference model", "change", "choice"),
            _QUOTE,
        ),
        ("length",),
        "passages",
    ),
    "near_misses": _Design(
        (*_PLACE, Column("Tokens right", "matches", ","), _DUPLICATES, _QUOTE), ("matches",), "near misses"
    ),
}


class HtmlTables:
    """The tables of a folder's audits, for the page. All text that they give has been masked."""

    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._last = audits.audits[-1]
        self._mask = audits.mask

    def listings(self) -> dict[str, Listing]:
        """Returns a listing for each table that has rows. Those of text that is not flagged are the last model's."""
        # The model that the decision is about comes first, so that a page without room for all rows has its own.
        compared = sorted(self._audits.compared, key=lambda audit: audit is self._audits.decision.audit)[::-1]
        models = {"results": compared, "secrets": self._audits.side_by_side}
        listings = {}
        for name, design in _DESIGNS.items():
            audits = models.get(name, [self._last])
            total = sum(len(self._read(audit, name, "file")) for audit in audits)
            if total:
                rows = functools.partial(self._all_rows, audits, name)
                file = f"{audits[0].model.name if len(audits) == 1 else '*'}/audit/{name}.parquet"
                listings[name] = Listing(f"audit-{name}", design.noun, design.columns, rows, total, file)
        return listings

    @functools.cached_property
    def folder(self) -> str:
        """The part of the path that all records share, which the listings leave out."""
        first_and_last = pc.min_max(self._read(self._last, "documents", "file")["file"]).as_py().values()
        shared = os.path.commonprefix([*first_and_last])  # noqa: RUF071  (Names need not be paths.)
        return self._mask(shared[: shared.rfind("/") + 1], False)

    def renderings(self) -> list[Row]:
        """Returns a record as the model saw it, for each rendering."""
        rows = self._read(self._last, "renderings").to_pylist()
        return [
            row
            | {"file": self._mask(row["file"], False), "text": self._by_place(self._mask(row["text"]), row["masked"])}
            for row in rows
        ]

    def _by_place(self, text: str, masked: str | None) -> str:
        """Also hides what the audit has hidden in its own masking of the text."""
        return overlaid(text, masked) if masked and self._mask is not unmasked else text

    @functools.cached_property
    def _mask_id(self) -> MaskText:
        if self._mask is unmasked or not self._last.facts.records:
            return self._mask
        ids = self._read(self._last, "documents", "id")["id"].drop_null()[:MOST_ROWS]
        return IdMasker(list(map(str, ids.to_pylist())))

    def _read(self, audit: ModelAudit, name: str, *columns: str) -> pa.Table:
        """Reads the rows of a stored table that the page lists."""
        model, facts = audit
        if name == "secrets":
            return distinct_secrets(stored_table(model, name)) if facts.by_kind else pa.table({})
        return stored_table(model, name, *columns, rows=pc.field("written") > 0 if name == "stock" else None)

    def _all_rows(self, audits: list[ModelAudit], name: str) -> Iterator[Row]:
        for audit in audits:
            model_name = self._audits.names[audit.model] if len(self._audits.compared) > 1 else None
            yield from (row | {"model": model_name} for row in self._rows(audit, name))

    def _rows(self, audit: ModelAudit, name: str) -> Iterator[Row]:
        """Yields a table's rows with the values that the page shows, the worst first."""
        table = self._read(audit, name)
        keys = [(column, "descending") for column in _DESIGNS[name].worst_by if column in table.column_names]
        order = np.array(pc.sort_indices(table, keys)) if keys else np.arange(len(table))
        if _DUPLICATES in _DESIGNS[name].columns:  # Repeats of one text would crowd out the others, so they come last.
            text_numbers = np.array(pc.index_in(table["text"], table["text"]))
            originals = np.sort(np.unique(text_numbers[order], return_index=True)[1])
            order = np.r_[order[originals], np.delete(order, originals)]
        firsts = stored_table(audit.model, FIRST_LEAKS, "file", "first_step", rows=pc.field("kind") == "record")
        first_steps = {row["file"]: row["first_step"] for row in firsts.to_pylist()}
        maps = _maps(audit) if name == "results" else {}
        for batch in table.take(order[:MOST_ROWS]).to_batches(_ROWS_AT_ONCE):
            rows = [{key: value for key, value in row.items() if value is not None} for row in batch.to_pylist()]
            texts = self._mask_all([row.get("text", "") for row in rows], detect=True)
            files = self._mask_all([row["file"] for row in rows], detect=False)
            ids = self._mask_all([str(row.get("id", "")) for row in rows], detect=False)
            for row, text, file, id_ in zip(rows, texts, files, ids, strict=True):
                text = self._by_place(text, BULLET * len(text) if name == "secrets" else row.get("masked"))
                written = row.get("written_masked")
                if written is not None:
                    written = self._by_place(self._mask(row["written"]), written)
                yield row | {
                    "file": file.removeprefix(self.folder),
                    "id": self._mask_id(id_) or None,
                    "kind": KINDS.get(row.get("kind", "")),
                    "since": first_steps.get(row["file"]),
                    "text": text,
                    "quote": [*_quote(row, text), written] if text else None,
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


def _maps(audit: ModelAudit) -> dict[str, list]:
    """Returns the map of each long plain document with a hit, by its name.

    A map is the document's length in tokens, and a digit for the worst window in each of its equal parts. The
    digit is 0 where nothing was tested, 1 for no hit, 2 for a near miss, 3 for Guess and 4 for Recall.
    """
    model, facts = audit
    # A chat gets none, since its offsets restart with each turn.
    chats = stored_table(model, "answers", "file")["file"].combine_chunks()
    is_mapped = (pc.field("tested") >= _LEAST_MAPPED) & (pc.field("memorized") > 0) & ~pc.field("file").isin(chats)
    records = stored_table(model, "documents", "file", "tokens", rows=is_mapped)[:MOST_ROWS]
    lengths = {record["file"]: record["tokens"] for record in records.to_pylist()}
    if not lengths:
        return {}
    digits = {file: np.zeros(min(_MAP_PARTS, length), int) for file, length in lengths.items()}
    windows = stored_table(model, "windows", rows=pc.field("file").isin(lengths.keys()))
    shape = facts.shape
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
    """Returns the values from which the page's script draws a quotation. `text` is the row's text, masked.

    They are the text, how many of its characters were given, and how many are left out at its end. Then come each
    tested token's length and its probability in percent, and the numbers of the tokens that are not the greedy ones.
    """
    start = given = min(row.get("given", 0), len(text))
    limit = given + _MOST_QUOTED
    lengths, percents, wrong = list[int](), [], []
    chance = 1.0
    is_wrong = False
    columns = (row.get(name, ()) for name in ("token_ends", "token_probabilities", "token_greedy"))
    for token_end, probability, is_greedy in zip(*columns, strict=True):
        end = max(given, token_end)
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
