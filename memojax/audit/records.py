"""The audit's stage: the options that it freezes, its files, and what it records of a model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from memojax.audit.rates import Band, Rates
from memojax.runs.models import Model
from memojax.runs.stage import Facts, Stage

RULES = 2  # Raise this whenever the same corpus and options would give other numbers.
TABLES = ("windows", "documents", "passages", "near_misses")


@dataclasses.dataclass
class Cut:
    prefix: int
    suffix: int
    stride: int
    near: int  # the fewest right tokens that make a near miss


@dataclasses.dataclass
class Heldout(Rates):
    also_in_corpus: int


@dataclasses.dataclass
class Audited(Rates, Facts):
    rules: int
    signature: list[str | None]  # It changes when an input may have, and holds None if that cannot be known.
    sha256: dict[str, str]
    shape: Cut
    by_duplicates: list[Band]
    passages: int
    heldout: Heldout | None = None
    reference_model: str | None = None

    def digests(self) -> Mapping[str, str]:
        return self.sha256 if self.rules == RULES else {}


_READING = ("text_field", "chat_template", "bin_type")
AUDIT = Stage(
    "audit", ("seed", "precision", "stride", "sample", "prefix_length", "suffix_length", *_READING), Audited, "audit"
)


def table_path(model: Model, name: str) -> Path:
    return model.root / "audit" / f"{name}.parquet"
