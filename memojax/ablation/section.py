"""The knock-outs' part of the report."""

from typing import NamedTuple

from memojax.ablation.findings import findings, shown
from memojax.ablation.records import ABLATE, INTACT, Ablated, outcome_folders, table_path
from memojax.report.section import Drawing, Row, Section
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder


class _Part(NamedTuple):
    """One model's knock-outs under one set of cases."""

    model: str
    figure: str
    rows: list[Row]  # Each also has the `name` by which its target is shown.
    findings: list[str]
    draws: int  # of random heads for each set of heads, or 0 if no target has any


def section(folder: RunFolder) -> Section | None:
    """Returns the section, if anything was knocked out."""
    parts = []
    for model in folder.models:
        table = [row | {"name": shown(row["target"])} for row in csv_io.read_rows(table_path(model))]
        for outcomes in outcome_folders(model):
            taxonomy = csv_io.read_arrays(outcomes / f"{INTACT}.npz")["taxonomy"]
            rows = [row for row in table if row["taxonomy"] == taxonomy]
            if rows:
                texts = list(findings(model.name, rows, ABLATE.of(model) or Ablated()))
                has_draws = any(row.get("still_memorized_p") for row in rows)
                draws = ABLATE.frozen(folder)["draws"] if has_draws else 0
                parts.append(_Part(model.name, f"{model.name}/{outcomes.name}_ablation", rows, texts, draws))
    if not parts:
        return None

    def drawings() -> dict[str, Drawing]:
        from memojax.ablation.figures import knockouts

        return {part.figure: Drawing(knockouts, part.rows, part.model) for part in parts}

    texts = [text for part in parts for text in part.findings]
    return Section("ablation/section.html", {"ablated": parts}, {"ablation": "Knock-outs"}, drawings, texts)
