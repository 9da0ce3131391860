"""What the knock-outs keep of a model: their files, and their facts in run.json."""

import dataclasses
from pathlib import Path

from memojax.ablation.knockouts import Agreement, Contrast
from memojax.runs.models import Model
from memojax.runs.stage import Facts, Stage

INTACT = "intact"


@dataclasses.dataclass
class Ablated(Facts):
    guess_less_recall: dict[str, Contrast] = dataclasses.field(default_factory=dict)  # by target
    delta_agreement: dict[str, dict[str, Agreement | None]] = dataclasses.field(default_factory=dict)  # by class


ABLATE = Stage("ablate", ("precision", "seed", "draws", "ablate_windows"), Ablated, "ablation")


def table_path(model: Model) -> Path:
    return model.root / "ablation.csv"


def outcome_folders(model: Model) -> list[Path]:
    """There is one for each set of cases, with a file for each target."""
    return sorted((model.root / "ablation").glob("*"))
