"""The study's stages: the options that each freezes, and what it records of a model."""

import dataclasses

from memojax.runs.record import stored_as
from memojax.runs.stage import Facts, Stage


@dataclasses.dataclass
class Input:
    kind: str  # table, corpus or installation
    signature: list[str | None]  # It changes when the input may have, and holds None if that cannot be known.
    sha256: str
    counts: dict[str, int]  # what was done to rows and files, and how often


@dataclasses.dataclass
class RowCounts:
    all: int
    verified: int
    corrected: int
    without_duplicate_count: int
    non_memo: int = stored_as("Non-Memo")
    guess: int = stored_as("Guess")
    recall: int = stored_as("Recall")


@dataclasses.dataclass
class Labelled(Facts):
    input: Input
    rows: RowCounts
    bos_ids: tuple[int, ...] = stored_as(
        "lead", default=()
    )  # the ids that the model is shown before each window; format 1 had none


@dataclasses.dataclass
class Extracted(Facts):
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # why a taxonomy could not be filled
    skipped_in_repeats: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    extracted: int = 0
    replaced: int = 0

    def skipped_in(self, repeat: int) -> dict[str, str]:
        """Returns the reasons for one seed, in the dictionary that is stored."""
        return self.skipped_in_repeats.setdefault(str(repeat), {}) if repeat else self.skipped


@dataclasses.dataclass
class Localized(Facts):
    localized: str  # the taxonomy that was localized last


_TABLE = ("code_detector", "max_rows", "text_field", "chat_template", "bin_type", "prefix_length", "suffix_length")
SEARCH = Stage("scan", ("seed", "scan_limit"), Facts)
# Precision is frozen apart, once the model has given a result. A job whose model overflows can then try another.
READ = Stage("label", _TABLE, Labelled)
LABEL = Stage("label", ("precision", *_TABLE), Labelled)
EXTRACT = Stage("extract", ("seed", "split", "train_per_class", "eval_per_class", "match_on"), Extracted)
TRAIN = Stage("train", ("epochs", "pooling"), Facts)
LOCALIZE = Stage("localize", ("gradients",), Localized)
