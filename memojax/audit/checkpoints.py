"""Several models as one course of training, and the first of them from which each record and secret leaks."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.records import AUDIT, PARTICULAR, stored_table
from memojax.runs.models import STEP, Model, step_of

FIRST_LEAKS = "first_leaks"
_LEAK = ("kind", "file", "id", "text")  # the columns that tell one leak from another


def in_order(models: list[Model]) -> list[Model]:
    """Puts the models of each training together: its checkpoints by step, any others, and then the one at its top."""
    trainings = [STEP.sub("", model.id).rstrip("/") for model in models]

    def place(model: Model) -> tuple:
        parent = str(Path(model.id).parent)
        training = parent if parent in trainings else trainings[models.index(model)]
        step = step_of(model.id)
        return trainings.index(training), model.id == training, step is None, step

    return sorted(models, key=place)


def comparable(models: list[Model], last: Model) -> list[Model]:
    """Returns the models whose audits were made with the corpus and the options of the last one's, which comes last."""

    def settings(model: Model) -> tuple | None:
        facts = AUDIT.of(model)
        return (facts.rules, facts.fingerprint and facts.fingerprint.settings) if facts else None

    return [model for model in models if model is not last and settings(model) == settings(last)] + [last]


def first_leaks(models: list[Model]) -> pa.Table:
    """Says from which of the models each leak first comes, and whether the last one still has it.

    A leak is a record that is verbatim or flagged, or a secret that comes out.
    """
    comes_out = (pc.field("from_context") | pc.field("from_prompt")) & (pc.field("kind") != PARTICULAR)
    parts = []
    for number, model in enumerate(models):
        records = stored_table(model, "documents", "file", "id", rows=pc.field("verbatim") | pc.field("flagged"))
        secrets = stored_table(model, "secrets", *_LEAK, rows=comes_out)
        parts += [table.append_column("model", pa.repeat(number, len(table))) for table in (records, secrets)]
    sightings = pa.concat_tables(parts, promote_options="default")
    leaks = sightings.group_by(_LEAK, use_threads=False).aggregate([("model", "min"), ("model", "max")])
    return pa.table(
        {name: leaks[name] for name in _LEAK}
        | {
            "kind": leaks["kind"].fill_null("record"),
            "first_model": pa.array(model.name for model in models).take(leaks["model_min"]),
            "first_step": pa.array([step_of(model.id) for model in models], pa.int64()).take(leaks["model_min"]),
            "in_last": pc.equal(leaks["model_max"], len(models) - 1),
        }
    )
