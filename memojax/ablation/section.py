"""The knock-outs' part of the report."""

from typing import NamedTuple

from memojax.ablation import findings
from memojax.ablation.records import ABLATE, INTACT, Ablated, outcome_folders, table_path
from memojax.report.section import Drawing, Row, Section, grouped
from memojax.runs import sheets
from memojax.runs.folder import RunFolder


class _Part(NamedTuple):
    """One model's knock-outs under one set of cases."""

    model: str
    figure: str
    rows: list[Row]  # Each also has the `name` by which its target is shown.
    findings: list[str]


def section(folder: RunFolder) -> Section | None:
    parts = []
    for model in folder.models:
        tabulated = grouped(sheets.read_rows(table_path(model)), "taxonomy")
        for one in outcome_folders(model):
            if rows := tabulated.get(str(sheets.read_arrays(one / f"{INTACT}.npz")["taxonomy"])):
                rows = [row | {"name": findings.shown(row["target"])} for row in rows]
                texts = list(findings.findings(model.name, rows, ABLATE.of(model) or Ablated()))
                parts.append(_Part(model.name, f"{model.name}/{one.name}_ablation", rows, texts))
    if not parts:
        return None

    def drawings() -> dict[str, Drawing]:
        from memojax.ablation import figures

        return {part.figure: Drawing(figures.knockouts, part.rows, part.model) for part in parts}

    texts = [text for part in parts for text in part.findings]
    return Section("ablation/section.html", {"ablated": parts}, {"ablation": "Knock-outs"}, drawings, texts)
