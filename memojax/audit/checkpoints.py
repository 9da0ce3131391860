"""Several models as one course of training, and the first of them from which each record and secret leaks."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.records import table_path
from memojax.runs import sheets
from memojax.runs.models import STEP, Model, step_of

FIRST_LEAKS = "first_leaks"


def expanded(id_: str) -> list[str]:
    """A Trainer's output folder stands for its checkpoints in order, and then for the model at its top, if any."""
    folder = Path(id_).expanduser()
    found = [path for path in folder.glob("checkpoint-*") if _is_model(path) and step_of(path.name) is not None]
    steps = [str(path) for path in sorted(found, key=lambda path: step_of(path.name) or 0)]
    return steps + [id_] * (not steps or _is_model(folder))


def _is_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json")) and any(
        itertools.chain(folder.glob("*.safetensors"), folder.glob("*model*.bin"))
    )


def in_order(models: Sequence[Model]) -> list[Model]:
    """Models whose ids differ only in a step are one training run, which ends with the one that has no step."""
    runs = [STEP.sub("", model.id).rstrip("/") for model in models]
    places = {
        model: (runs.index(run), step_of(model.id) is None, step_of(model.id))
        for model, run in zip(models, runs, strict=True)
    }
    return sorted(models, key=places.__getitem__)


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
