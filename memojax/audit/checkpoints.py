"""Several models as one course of training, and the first of them from which each record and secret leaks."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.records import AUDIT, table_path
from memojax.runs import sheets
from memojax.runs.models import STEP, Model, step_of

FIRST_LEAKS = "first_leaks"


def in_order(models: Sequence[Model]) -> list[Model]:
    """Puts the models of each training together: its checkpoints by step, any others, and then the one at its top."""
    runs = [STEP.sub("", model.id).rstrip("/") for model in models]

    def place(model: Model) -> tuple:
        run, parent, step = runs[models.index(model)], str(Path(model.id).parent), step_of(model.id)
        run = parent if parent in runs else run
        return runs.index(run), model.id == run, step is None, step

    return sorted(models, key=place)


def comparable(models: Sequence[Model], last: Model) -> list[Model]:
    """Returns the models whose audits were made with the corpus and the options of the last one's, which comes last."""

    def settings(model: Model) -> tuple | None:
        facts = AUDIT.of(model)
        return (facts.rules, facts.fingerprint and facts.fingerprint.settings) if facts else None

    return [*(model for model in models if model is not last and settings(model) == settings(last)), last]


def first_leaks(models: Sequence[Model]) -> pa.Table:
    """Has a row for each record that is verbatim or flagged in any of the models, and for each secret that leaks."""
    parts = []
    for number, model in enumerate(models):
        records, secrets = (sheets.read_table(table_path(model, name)) for name in ("documents", "secrets"))
        records = records.filter(pc.field("verbatim") | pc.field("flagged"))
        secrets = secrets.filter(pc.field("from_context") | pc.field("from_prompt"))
        for table in (records.append_column("kind", pa.repeat("record", len(records))), secrets):
            text = table["text"] if table is secrets else pa.nulls(len(table), pa.large_string())
            parts.append(
                table.select(["kind", "file", "id"])
                .append_column("text", text)
                .append_column("model", pa.repeat(number, len(table)))
            )
    found = (
        pa.concat_tables(parts)
        .group_by(["kind", "file", "id", "text"], use_threads=False)
        .aggregate([("model", "min"), ("model", "max")])
    )
    names, steps = pa.array([model.name for model in models]), pa.array([step_of(one.id) for one in models], pa.int64())
    columns = {name: found[name] for name in ("kind", "file", "id", "text")}
    columns |= {"first_model": names.take(found["model_min"]), "first_step": steps.take(found["model_min"])}
    return pa.table(columns | {"in_last": pc.equal(found["model_max"], len(models) - 1)})
