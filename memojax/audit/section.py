"""The audit's part of the report."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from memojax.audit.rates import Rate
from memojax.audit.records import AUDIT, RULES, Audited, table_path
from memojax.report.section import Drawing, Section, left_out, percent
from memojax.runs import sheets
from memojax.runs.folder import RunFolder

_LISTED = 50  # rows of a table that the page shows
_OLD_RULES = (
    "The audit of {} was made by the rules of memojax 0.2, which miss real leaks. Do not rely on it: "
    "run `memojax scan` on this folder again."
)


def section(folder: RunFolder) -> Section | None:
    if not (audited := [(model, facts) for model in folder.models if (facts := AUDIT.of(model))]):
        return None

    def drawings() -> dict[str, Drawing]:
        from memojax.audit import figures

        return {
            f"{model.name}/audit": Drawing(figures.by_duplicates, facts.by_duplicates, model.name)
            for model, facts in audited
        }

    context: dict[str, Any] = {"audited": audited, "rate": _rate}
    context["listing"] = lambda model, name: _first_distinct(sheets.read_table(table_path(model, name)))
    findings = [text for model, facts in audited for text in _findings(model.name, facts)]
    return Section("audit/section.html", context, {"audit": "Audit"}, drawings, findings)


def _first_distinct(listing: pa.Table) -> list[dict[str, Any]]:
    """Copies of one passage would crowd out the others."""
    rows: dict[str, dict[str, Any]] = {}
    for row in (row for batch in listing.to_batches(_LISTED) for row in batch.to_pylist()):
        rows.setdefault(row.get("text") or f"{row['file']} {row.get('token_offset')}", row)
        if len(rows) == _LISTED:
            break
    return list(rows.values())


def _rate(one: Rate) -> str:
    interval = (
        "" if one.low is None or one.high is None else f" (95% interval {percent(one.low)} to {percent(one.high)})"
    )
    return percent(one.share) + interval


def _split(rates: dict[str, Rate]) -> str:
    return f"{_rate(rates['memorized'])}: Recall {_rate(rates['Recall'])} and Guess {_rate(rates['Guess'])}"


def _findings(name: str, audit: Audited) -> Iterator[str]:
    rates, shape = audit.rates, audit.shape
    if audit.rules != RULES:
        yield _OLD_RULES.format(name)
    tested = f"a uniform sample of {audit.tested:,} of the" if audit.tested < audit.windows else "all"
    yield (
        f"Of {tested} {audit.windows:,} windows, {name} has memorized {rates['memorized'].count:,}, or "
        f"{_split(rates)}. They make {audit.passages:,} passages. {rates['near misses'].count:,} more are near "
        f"misses, with at least {shape.near} of {shape.suffix} tokens right."
    )
    if audit.reference_model:
        changes = ", ".join(f"{rates[kind].count:,} {kind}" for kind in rates if kind.endswith(" memorized"))
        yield f"Against {audit.reference_model}, windows are: {changes}."
    if heldout := audit.heldout:
        leaks = {"of them have a suffix that also stands in the corpus": heldout.also_in_corpus}
        notes = left_out(leaks | heldout.counts)
        yield f"Of {heldout.tested:,} held-out windows it reproduces {_split(heldout.rates)}.{notes}"
    short = "the model was given their first half" if audit.rules == RULES else "they were not tested at all"
    yield (
        f"Not tested: {percent(1 - audit.tokens_tested / audit.tokens)} of the corpus's {audit.tokens:,} "
        f"tokens are in no tested suffix. That includes the first {shape.prefix} tokens of each document. "
        f"{audit.short_documents:,} of its {audit.documents:,} documents ({audit.short_tokens:,} tokens) are "
        f"shorter than a window of {shape.prefix + shape.suffix}, and {short}.{left_out(audit.counts)} "
        f"Only verbatim greedy continuations were tried, every {shape.stride} tokens."
    )
