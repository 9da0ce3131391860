"""Which settings a job runs with: what was asked, what the run folder has frozen, and the defaults."""

import dataclasses
from pathlib import Path
from typing import Any

from memojax.config import HUB_PREFIX, OPTIONS, Config
from memojax.errors import UserError
from memojax.taxonomy.families import expand
from memojax.taxonomy.taxonomy import parse_taxonomy

# The first job to finish a stage freezes these, since results made with other values would not compare.
FROZEN = {
    "scan": ("seed", "scan_limit"),
    "label": ("precision", "code_detector", "max_rows"),
    "extract": ("seed", "split", "train_per_class", "eval_per_class"),
    "train": ("epochs", "pooling"),
    "localize": ("gradients",),
}


def run_folder_path(asked: Config) -> str:
    return asked.out or ("runs/study" if asked.samples or asked.corpus else "runs/quickstart")


def resolve(asked: Config, record: dict[str, Any]) -> Config:
    """Models and taxonomies add to the folder's. Options that depend on the data or the device may stay unset."""
    given, recorded = asked.given(), record["config"]
    values = {name: option.fallback for name, option in OPTIONS.items() if option.fallback is not None} | given
    for frozen in record["frozen"].values():
        for name in frozen.keys() & OPTIONS.keys():
            if given.get(name, frozen[name]) != frozen[name]:
                raise UserError(
                    f"{name} is {'unset' if frozen[name] is None else frozen[name]} in {run_folder_path(asked)}, and "
                    f"results with {name}={given[name]} would not compare; choose another --out "
                    "(--reuse=DIR copies the attention)"
                )
            values[name] = frozen[name]

    inputs = given if asked.samples or asked.corpus else recorded
    models = [*recorded.get("model", ()), *map(_model_id, asked.model)]
    named = [*asked.taxonomies, *filter(None, [asked.localize])]
    taxonomies = [*recorded.get("taxonomies", ()), *named] or values["taxonomies"]
    return dataclasses.replace(
        Config(**values),
        out=run_folder_path(asked),
        model=models or [entry["id"] for entry in record["models"].values()] or values["model"],
        samples=[_absolute(spec) for spec in inputs.get("samples", ())],
        corpus=[_absolute(path) for path in inputs.get("corpus", ())],
        taxonomies=[taxonomy.name for taxonomy in expand(taxonomies, values["duplicate_thresholds"])],
        localize=asked.localize and parse_taxonomy(asked.localize).name,
    )


def _absolute(spec: str) -> str:
    return spec if spec.startswith(HUB_PREFIX) else str(Path(spec).expanduser().absolute())


def _model_id(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model
