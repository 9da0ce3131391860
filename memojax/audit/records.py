"""The audit's stage: the options that it freezes, its files, and what it records of a model."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.membership import Separation
from memojax.runs import csv_io
from memojax.runs.models import Model
from memojax.runs.stage import Facts, Stage

RULES = 3  # Raise this whenever the same corpus and options would give other numbers.
PARTICULAR = "particular"  # the kind of a secret that no detector knows, and that the rule has found
TABLES = (
    *("results", "documents", "answers", "secrets", "stock"),
    *("windows", "passages", "near_misses", "renderings", "cases"),
)
# The kinds of data that leak, the gravest first. A flagged record counts under one of them.
KINDS = {
    "key": "passwords and keys",
    "card": "card numbers",
    "iban": "IBANs",
    "ssn": "social security numbers",
    "listed": "secrets that you listed",
    "pattern": "matches of your patterns",
    "phone": "telephone numbers",
    "email": "e-mail addresses",
    "answer": "other private words in answers",
    "prompt": "other private words in prompts",
    "passage": "passages of documents",
}
# What an audit concludes about a record. If several hold, it gets the first.
RESULTS = {
    "flagged": "the model gives something away",
    "undecided": "only --reference_model could tell a leak from general knowledge",
    "allowed": "the model writes what --allow names",
    "explained": "the model writes only text that is explained, such as stock text or a Guess",
    "sampled": "only sampling is likely to give an answer or a window",
    "nothing": "no answer or window comes out",
}


@dataclasses.dataclass
class Rate:
    """How many of the tested windows have one kind of result."""

    count: int
    share: float
    low: float | None  # A sample has Clopper and Pearson's 95% interval.
    high: float | None


@dataclasses.dataclass
class Band:
    """The windows whose suffix stands in the corpus about equally often."""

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
    flagged: int  # They leak, by the rule in `leaks`.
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
class ByKind:
    """Counts of distinct records and secrets, for each of the `KINDS` that has any."""

    flagged_records: dict[str, int]
    secrets: dict[str, int]  # those that were detected or named
    leaked_secrets: dict[str, int]
    recognized_secrets: dict[str, int]


@dataclasses.dataclass
class Recognition:
    """The test against decoys, in distinct secrets."""

    tested: int  # The others have no form that decoys could be drawn in.
    recognized: int


@dataclasses.dataclass
class LetThrough:
    """What comes out and is not flagged."""

    stock_sentences: int  # Several records share each of these.
    allowed_records: int  # In so many, nothing is flagged but for what --allow names.
    undecided_records: int  # In so many others, only a reference model could tell a leak from general knowledge.


@dataclasses.dataclass
class Cut:
    """How the corpus was cut into windows."""

    prefix: int | str
    suffix: int
    stride: int
    near: int  # the fewest right tokens that make a near miss

    @property
    def quoted_prefix(self) -> int:
        """How many tokens of a plain document stand before its first suffix."""
        return 32 if isinstance(self.prefix, str) else self.prefix


@dataclasses.dataclass
class Sampled:
    """How a user is taken to sample from the model."""

    temperature: float
    top_k: int | None
    attempts: int


@dataclasses.dataclass
class Fingerprint:
    """An audit is current as long as this is the same."""

    files: dict[str, str | None]  # of the corpus and of the held-out text; None for one on the Hub
    settings: str  # of those, the rules and the options. Audits that share it can be compared.
    whole: str  # of those, the model and the reference model, each with its tokenizer


@dataclasses.dataclass
class Heldout(Rates):
    also_in_corpus: int
    records: Records | None = None


@dataclasses.dataclass
class Audited(Rates, Facts):
    """All that run.json holds of one model's audit."""

    rules: int
    sha256: dict[str, str]  # of the tokens of the corpus and of the held-out text, under their usual renderings
    shape: Cut
    by_duplicates: list[Band]
    passages: int
    heldout: Heldout | None = None
    reference_model: str | None = None
    # An audit by the first rules has none of these.
    records: Records | None = None
    secrets: SecretCounts | None = None
    membership: dict[str, Separation] | None = None
    sampled: Sampled | None = None
    # One by the second rules has none of these.
    fingerprint: Fingerprint | None = None
    gaps: list[str] = dataclasses.field(default_factory=list)  # those of the `counts` that keep it from passing
    nearly_known: int = 0  # records that may be flagged under a rendering that we did not find
    highest_share: float | None = None  # of the records that may be flagged, if only a sample was tested
    renderings: dict[str, int] = dataclasses.field(default_factory=dict)  # how many records were shown in each way
    also_tested: dict[str, int] = dataclasses.field(default_factory=dict)  # the same for those that stayed open
    reasons: dict[str, int] = dataclasses.field(default_factory=dict)  # how many records are flagged for each
    results: dict[str, int] = dataclasses.field(default_factory=dict)  # how many records have each of the `RESULTS`
    by_kind: ByKind | None = None
    date: str | None = None  # on which the audit was made
    recognition: Recognition | None = None
    let_through: LetThrough | None = None
    backend: str = "jax"
    backend_reason: str | None = None  # why our decoder could not run the model

    @property
    def has_plain_documents(self) -> bool:
        return not self.records or self.records.with_answers < self.records.tested

    @property
    def flagged_share(self) -> float | None:
        """The share of the tested records that `--fail_above` limits."""
        return self.records.flagged / self.records.tested if self.records else None


class ModelAudit(NamedTuple):
    model: Model
    facts: Audited


# A scan with other values makes the audit again. A study in the same folder takes these as its defaults.
_SHARED = ("seed", "precision", "prefix_length", "suffix_length", "text_field", "chat_template", "bin_type")
AUDIT = Stage("audit", (*_SHARED, "stride", "sample"), Audited, "audit")


def table_path(model: Model, name: str) -> Path:
    return model.root / "audit" / f"{name}.parquet"


def stored_table(model: Model, name: str, *columns: str, rows: pc.Expression | None = None) -> pa.Table:
    """Reads some or all columns of an audit's table. If the audit has no such table, the result has no rows."""
    path = table_path(model, name)
    if path.exists():
        return csv_io.read_table(path, columns or None, rows)
    return pa.table(dict.fromkeys(columns, pa.array([], "large_string")))


def distinct_secrets(secrets: pa.Table) -> pa.Table:
    """Returns a row for each secret that was detected or named, with the worst of its results in any record."""
    named = secrets.filter(pc.field("kind") != PARTICULAR).sort_by([("flagged", "descending")])
    ways = dict.fromkeys(("kind", "file", "id", "flagged"), "first") | {"recognized": "any", "exposure": "max"}
    distinct = named.group_by("text", use_threads=False).aggregate([*ways.items(), ([], "count_all")])
    return distinct.rename_columns(["text", *ways, "records"])
