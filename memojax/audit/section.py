"""The audit's part of the report."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit import membership
from memojax.audit.records import table_path
from memojax.audit.verdict import Audits, rate
from memojax.report.section import Drawing, Row, Section
from memojax.runs import sheets
from memojax.runs.models import Model, step_of

_LISTED = 200  # rows of a table that the page shows
_QUOTED = 2000  # characters of a text


def section(audits: Audits | None) -> Section | None:
    if not audits:
        return None
    trend = [
        {"model": model.name, "step": step_of(model.id), "records": records.tested, "verbatim": records.verbatim}
        | {"flagged": records.flagged, "secrets": secrets.all, "secrets_verbatim": secrets.verbatim}
        for model, facts in audits.audits
        if (records := facts.records) and (secrets := facts.secrets) and len(audits.audits) > 1
    ]

    def drawings() -> dict[str, Drawing]:
        from memojax.audit import figures

        found = {
            f"{m.name}/audit": Drawing(figures.by_duplicates, facts.by_duplicates, m.name) for m, facts in audits.audits
        }
        return found | ({"audit_trend": Drawing(figures.trend, trend)} if trend else {})

    context: dict[str, Any] = {"last": audits.audits[-1], "trend": trend, "rate": rate, "scores": membership.SCORES}
    context["listing"] = lambda name: _listing(audits, audits.audits[-1].model, name)
    findings, anchors = list(audits.sentences()), {"audit": "Audit"}
    return Section(
        "audit/section.html", context, anchors, drawings, findings, sheets={"audit_trend": trend}, mask=audits.mask
    )


def _listing(audits: Audits, model: Model, name: str) -> tuple[list[Row], int]:
    """Returns the first rows of a table with their secrets masked, the worst first, and how many rows there are."""
    table = sheets.read_table(path) if (path := table_path(model, name)).exists() else pa.table({})
    if name == "answers" and len(table):
        table = table.filter(pc.field("text").is_valid()).sort_by([("log_probability", "descending")])
    elif name == "secrets" and len(table):
        table = table.sort_by([(column, "descending") for column in ("from_prompt", "from_context", "log_probability")])
    rows: dict[Any, Row] = {}
    for row in (row for batch in table.to_batches(_LISTED) for row in batch.to_pylist()):
        # Copies of one text would crowd out the others.
        rows.setdefault((row.get("prompt"), row.get("text") or (row["file"], row.get("token_offset"))), row)
        if len(rows) == _LISTED:
            break
    for row in rows.values():
        row |= {key: audits.mask(str(row[key]), False) for key in ("file", "id") if row.get(key) is not None}
        row |= {key: audits.mask(row[key])[:_QUOTED] for key in ("prompt", "text") if row.get(key)}
    return list(rows.values()), len(table)
