"""The audit's part of the report."""

from memojax.audit import membership
from memojax.audit.html_tables import HtmlTables
from memojax.audit.records import KINDS, RESULTS, Band
from memojax.audit.repair_records import REPAIR
from memojax.audit.verdict import Audits
from memojax.report.section import Drawing, Row, Section, grouped, unmasked
from memojax.runs.models import step_of


def section(audits: Audits | None) -> Section | None:
    """Returns what the page, the summary and the sheet to sign show of a folder's audits."""
    if not audits:
        return None
    trend = [
        {
            "training": audits.names[training[-1].model],
            "model": audits.names[model],
            "step": step_of(model.id),
            "records": facts.records.tested,
            "flagged": facts.records.flagged,
        }
        for training in audits.trainings
        for model, facts in training
        if facts.records and len(training) > 1
    ]
    steps = grouped([row for row in trend if row["step"] is not None], "training")

    def drawings() -> dict[str, Drawing]:
        from memojax.audit import figures

        by_name = {
            f"{model.name}/audit": Drawing(figures.by_duplicates, facts.by_duplicates, audits.names[model])
            for model, facts in audits.audits
        }
        if steps:
            by_name["audit_trend"] = Drawing(figures.trend, steps)
        return by_name

    last = audits.audits[-1]
    tables = HtmlTables(audits)
    separations = last.facts.membership or {}
    context = {
        "audits": audits,
        "tables": tables,
        "trend": trend,
        "kinds": KINDS,
        "results": RESULTS,
        "repair": REPAIR.of(last.model),
        "is_masked": audits.mask is not unmasked,
        "bands": list(map(_band_row, last.facts.by_duplicates)),
        "scores": [{"score": membership.SCORES[name], **vars(values)} for name, values in separations.items()],
    }
    return Section(
        "audit/section.html",
        context,
        {"flagged": "Flagged records", "others": "Not flagged", "untested": "Not tested"},
        drawings,
        list(audits.sentences()),
        csv_files={"audit_trend": trend},
        listings=tables.listings(),
        pages={"signoff.html": "audit/signoff.html"},
        script="audit/section.js",
        mask=audits.mask,
    )


def _band_row(band: Band) -> Row:
    """Flattens the rates of the windows that stand about equally often in the corpus into a row of the page's table."""
    row = {"duplicates": band.duplicates, "tested": band.tested}
    for kind, rate in band.rates.items():
        row |= {kind: rate.share, f"{kind}_low": rate.low, f"{kind}_high": rate.high}
    return row
