"""Which models are checkpoints of one training, and the first of those from which each record and secret leaks."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.records import AUDIT, PARTICULAR, stored_table
from memojax.runs.models import STEP, Model, step_of

FIRST_LEAKS = "first_leaks"
_EPOCH = re.compile(r"[_.-]?epoch[_=-]?\d+(?=[^/]*$)")
_LEAK = ("kind", "file", "id", "text")  # the columns that tell one leak from another


def trainings(models: list[Model]) -> list[list[Model]]:
    """Groups the models by training: its checkpoints by step, any others, and then the one at its top."""
    stems = [_EPOCH.sub("", STEP.sub("", model.id)).rstrip("/") for model in models]
    groups: dict[str, list[Model]] = {}
    for model, stem in zip(models, stems, strict=True):
        parent = str(Path(model.id).parent)
        groups.setdefault(parent if parent in stems else stem, []).append(model)
    return [
        sorted(group, key=lambda model: (model.id == top, step_of(model.id) is None, step_of(model.id)))
        for top, group in groups.items()
    ]


def in_order(models: list[Model]) -> list[Model]:
    """Puts the models of each training together."""
    return [model for training in trainings(models) for model in training]


def comparable(models: list[Model], last: Model) -> list[Model]:
    """Returns the models whose audits were made with the corpus and the options of the last one's, which comes last."""

    def settings(model: Model) -> tuple | None:
        facts = AUDIT.of(model)
        return (facts.rules, facts.fingerprint and facts.fingerprint.settings) if facts else None

    return [model for model in models if model is not last and settings(model) == settings(last)] + [last]


def first_leaks(models: list[Model]) -> pa.Table:
    """Says from which checkpoint of the last model's training each flagged record and secret first leaks."""
    models = next(training for training in trainings(models) if models[-1] in training)
    is_flagged = pc.field("flagged")
    parts = []
    for number, model in enumerate(models):
        records = stored_table(model, "documents", "file", "id", rows=is_flagged)
        secrets = stored_table(model, "secrets", *_LEAK, rows=is_flagged & (pc.field("kind") != PARTICULAR))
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
