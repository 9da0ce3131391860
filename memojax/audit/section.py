"""The audit's part of the report."""

import dataclasses
from typing import Any

from memojax.audit import membership
from memojax.audit.html_tables import Quoter
from memojax.audit.records import Band
from memojax.audit.verdict import Audits
from memojax.report.section import Drawing, Row, Section, unmasked
from memojax.runs.models import step_of

_LINKED = {
    "first_leaks": "Checkpoints",
    "secrets": "Secrets",
    "answers": "Answers",
    "passages": "Passages",
    "near_misses": "Near misses",
    "documents": "Records",
}


def section(audits: Audits | None) -> Section | None:
    if not audits:
        return None
    compared = audits.compared
    trend = [
        {"model": model.name, "step": step_of(model.id), "records": records.tested, "verbatim": records.verbatim}
        | {"flagged": records.flagged, "secrets": secrets.all, "secrets_verbatim": secrets.verbatim}
        for model, facts in compared
        if (records := facts.records) and (secrets := facts.secrets) and len(compared) > 1
    ]

    def drawings() -> dict[str, Drawing]:
        from memojax.audit import figures

        found = {
            f"{m.name}/audit": Drawing(figures.by_duplicates, facts.by_duplicates, m.name) for m, facts in audits.audits
        }
        return found | ({"audit_trend": Drawing(figures.trend, trend)} if trend else {})

    last = audits.audits[-1]
    listings = (quoter := Quoter(last, audits.mask)).listings()
    scores = (last.facts.membership or {}).items()
    context: dict[str, Any] = {
        "audits": audits,
        "quoter": quoter,
        "trend": trend,
        "is_masked": audits.mask is not unmasked,
        "bands": list(map(_band_row, last.facts.by_duplicates)),
        "scores": [{"score": membership.SCORES[name][0], **dataclasses.asdict(one)} for name, one in scores],
    }
    return Section(
        "audit/section.html",
        context,
        {"audit": "Verdict"} | {name: title for name, title in _LINKED.items() if name in listings},
        drawings,
        list(audits.sentences()),
        sheets={"audit_trend": trend},
        listings=listings,
        script="audit/section.js",
        mask=audits.mask,
    )


def _band_row(band: Band) -> Row:
    row: Row = {"copies": band.duplicates, "tested": band.tested}
    for kind, rate in band.rates.items():
        row |= {kind: rate.share, f"{kind}_low": rate.low, f"{kind}_high": rate.high}
    return row
