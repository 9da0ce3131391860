"""Which settings a job runs with: what was asked, what the run folder has frozen, and the defaults."""

from pathlib import Path
from typing import Any

from memojax.config import OPTIONS, Config
from memojax.errors import UserError
from memojax.options import HUB_PREFIX
from memojax.study.taxonomy.families import expand
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_READING = ("text_field", "chat_template", "bin_type")
# The first job to finish a stage freezes these, since results made with other values would not compare.
FROZEN = {
    "scan": ("seed", "scan_limit"),
    "label": ("precision", "code_detector", "max_rows", *_READING),
    "extract": ("seed", "split", "train_per_class", "eval_per_class", "match_on"),
    "train": ("epochs", "pooling"),
    "localize": ("gradients",),
    "audit": ("seed", "precision", "stride", "sample", "prefix_length", "suffix_length", *_READING),
    "heads": ("precision", "prompts"),
    "icl": ("seed", "max_documents", "icl_draws"),
    "ablate": ("draws", "ablate_windows"),
}
# Later jobs inherit these, and may change them.
_INHERITED = ("repeats", "controls", "reference_model", "heldout", "tokenizer", "skip_unreadable")


def run_folder_path(asked: Config) -> str:
    return asked.out or ("runs/study" if asked.samples or asked.corpus else "runs/quickstart")


def resolve(asked: Config, record: dict[str, Any]) -> Config:
    """Models and taxonomies add to the folder's. Options that depend on the data or the device may stay unset."""
    given, recorded = asked.given(), record["config"]
    values = {name: option.default for name, option in OPTIONS.items()}
    values |= {name: recorded[name] for name in _INHERITED if name in recorded} | given
    for stage, stored in record["frozen"].items():
        frozen = {name: stored.get(name) for name in FROZEN.get(stage, ()) if name in stored or name != "precision"}
        for name in frozen:
            if (given.get(name, frozen[name]) or None) != (frozen[name] or None):
                raise UserError(
                    f"{name} is {'unset' if frozen[name] is None else frozen[name]} in {run_folder_path(asked)}, and "
                    f"results with {name}={given[name]} would not compare; choose another --out "
                    "(--reuse=DIR copies the attention)"
                )
            values[name] = frozen[name]

    inputs = given if asked.samples or asked.corpus else recorded
    models = [*recorded.get("model", ()), *map(model_id, asked.model)]
    named = [*asked.taxonomies, *filter(None, [asked.localize])]
    taxonomies = [*recorded.get("taxonomies", ()), *named] or values["taxonomies"]
    return Config(**values).replaced(
        out=run_folder_path(asked),
        model=models or [entry["id"] for entry in record["models"].values()] or values["model"],
        samples=[_absolute(spec) for spec in inputs.get("samples", ())],
        corpus=[_absolute(path) for path in inputs.get("corpus", ())],
        reference_model=values.get("reference_model") and model_id(values["reference_model"]),
        tokenizer=values.get("tokenizer") and model_id(values["tokenizer"]),
        heldout=[_absolute(path) for path in values.get("heldout", ())],
        documents=[_absolute(spec) for spec in asked.documents],
        taxonomies=[taxonomy.name for taxonomy in expand(taxonomies, values["duplicate_thresholds"])],
        localize=asked.localize and parse_taxonomy(asked.localize).name,
    )


def _absolute(spec: str) -> str:
    return spec if spec.startswith(HUB_PREFIX) else str(Path(spec).expanduser().absolute())


def model_id(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model
