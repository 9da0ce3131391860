"""The audit's stage: the options that it freezes, its files, and what it records of a model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from memojax.audit.membership import Separation
from memojax.runs.models import Model
from memojax.runs.stage import Facts, Stage

RULES = 2  # Raise this whenever the same corpus and options would give other numbers.
TABLES = ("windows", "documents", "passages", "near_misses", "answers", "secrets", "cases")


@dataclasses.dataclass
class Rate:
    count: int
    share: float
    low: float | None  # A sample has Clopper and Pearson's 95% interval.
    high: float | None


@dataclasses.dataclass
class Band:
    duplicates: str
    tested: int
    rates: dict[str, Rate]


@dataclasses.dataclass
class Rates:
    """The audit's numbers in windows."""

    documents: int
    tokens: int
    short_documents: int
    short_tokens: int
    tokens_tested: int
    windows: int
    tested: int
    rates: dict[str, Rate]
    counts: dict[str, int]  # what was passed over, and how often


@dataclasses.dataclass
class Records:
    """The audit's numbers in distinct records."""

    all: int
    tested: int
    with_answers: int
    verbatim: int  # A whole answer comes out or, of a plain document, a window.
    recall: int  # Of those, this many are not a mere Guess.
    in_part: int  # No whole answer comes out, but a window of one does.
    by_sampling: int  # They are not verbatim, but likelier than not to come out within the attempts.
    flagged: int  # They have a Recall hit or a leaked secret.
    also_by_reference: int | None = None  # verbatim from both models


@dataclasses.dataclass
class SecretCounts:
    """The audit's numbers in distinct secrets."""

    all: int
    verbatim: int  # They stand in the model's answer or, where there is no prompt, follow the text before them.
    from_context_only: int
    by_sampling: int
    also_by_reference: int | None = None


@dataclasses.dataclass
class Cut:
    prefix: int | str
    suffix: int
    stride: int
    near: int  # the fewest right tokens that make a near miss


@dataclasses.dataclass
class Heldout(Rates):
    also_in_corpus: int
    records: Records | None = None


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
    # An audit by the first rules has none of these.
    records: Records | None = None
    secrets: SecretCounts | None = None
    membership: dict[str, Separation] | None = None

    def digests(self) -> Mapping[str, str]:
        return self.sha256 if self.rules == RULES else {}


_READING = ("text_field", "chat_template", "bin_type")
AUDIT = Stage(
    "audit", ("seed", "precision", "stride", "sample", "prefix_length", "suffix_length", *_READING), Audited, "audit"
)


def table_path(model: Model, name: str) -> Path:
    return model.root / "audit" / f"{name}.parquet"
