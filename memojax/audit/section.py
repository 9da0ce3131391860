"""The audit's part of the report."""

from memojax.audit import membership
from memojax.audit.html_tables import HtmlTables
from memojax.audit.records import Band
from memojax.audit.verdict import Audits
from memojax.report.section import Drawing, Row, Section, unmasked
from memojax.runs.models import step_of


def section(audits: Audits | None) -> Section | None:
    """Returns what the page and the summary show: the last model's audit, and the trend over the checkpoints."""
    if not audits:
        return None
    compared = audits.compared
    trend = [
        {
            "model": model.name,
            "step": step_of(model.id),
            "records": facts.records.tested,
            "verbatim": facts.records.verbatim,
            "flagged": facts.records.flagged,
            "secrets": facts.secrets.all,
            "secrets_verbatim": facts.secrets.verbatim,
        }
        for model, facts in compared
        if facts.records and facts.secrets and len(compared) > 1
    ]

    def drawings() -> dict[str, Drawing]:
        from memojax.audit import figures

        by_name = {
            f"{model.name}/audit": Drawing(figures.by_duplicates, facts.by_duplicates, model.name)
            for model, facts in audits.audits
        }
        if trend:
            by_name["audit_trend"] = Drawing(figures.trend, trend)
        return by_name

    last = audits.audits[-1]
    tables = HtmlTables(last, audits.mask)
    listings = tables.listings()
    separations = last.facts.membership or {}
    context = {
        "audits": audits,
        "tables": tables,
        "trend": trend,
        "is_masked": audits.mask is not unmasked,
        "bands": list(map(_band_row, last.facts.by_duplicates)),
        "scores": [{"score": membership.SCORES[name], **vars(values)} for name, values in separations.items()],
    }
    return Section(
        "audit/section.html",
        context,
        {"audit": "Verdict"} | {name: listing.noun.capitalize() for name, listing in listings.items()},
        drawings,
        list(audits.sentences()),
        csv_files={"audit_trend": trend},
        listings=listings,
        script="audit/section.js",
        mask=audits.mask,
    )


def _band_row(band: Band) -> Row:
    """Flattens the rates of the windows with about equally many copies into a row of the page's table."""
    row = {"copies": band.duplicates, "tested": band.tested}
    for kind, rate in band.rates.items():
        row |= {kind: rate.share, f"{kind}_low": rate.low, f"{kind}_high": rate.high}
    return row
