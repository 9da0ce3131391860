"""A model as a run folder knows it: its name there, its record, and whether its files are still the same."""

import dataclasses
import functools
import hashlib
import operator
import re
from collections.abc import Iterable
from pathlib import Path

from memojax.data.table import Stamp
from memojax.errors import UserError
from memojax.model.source import Source, find_model
from memojax.runs.record import AdapterRecord, ModelRecord, dump
from memojax.shapes import Shape

STEP = re.compile(r"[@_.-]?(?:global[_-]?)?(?:step|checkpoint|ckpt)[_-]?(\d+)(?=[^/]*$)", re.IGNORECASE)


def step_of(id_: str) -> int | None:
    """Returns the step of training that a model's id names, if it names one."""
    return int(match[1]) if (match := STEP.search(id_)) else None


def file_signature(paths: Iterable[Path]) -> str:
    """Returns a value that changes whenever one of the files may have, so that unchanged ones need not be read.

    An editor can put back a file's size and its time of modification, but not its ctime.
    """
    stats = [(str(path), *operator.attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")(path.stat())) for path in paths]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:16]


@dataclasses.dataclass(eq=False)
class Model:
    id: str
    root: Path  # its own folder in the run
    stored: ModelRecord | None = None  # None until the model has a result
    tokenizer: str | None = None  # where its tokenizer is, if not beside its weights
    base: str | None = None  # where an adapter's base is, if not where the adapter says

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def table(self) -> Path:
        """The windows with their labels, which a search, an audit or `label` writes and a study reads."""
        return self.root / "samples.parquet"

    @functools.cached_property
    def source(self) -> Source:
        commit, adapter = (self.stored.commit, self.stored.adapter) if self.stored else (None, None)
        pinned = adapter.base_commit if adapter and self.base in (None, adapter.base) else None
        return find_model(self.id, commit, self.tokenizer, self.base, pinned)

    @functools.cached_property
    def record(self) -> ModelRecord:
        return self.stored or self._describe()

    def signature(self) -> str:
        """Covers the whole folder, since the tokenizer and the chat template decide results too."""
        base = self.source.base if not self.stored or self.stored.adapter else None
        names = self.id, self.tokenizer, base.name if base else None
        folders = [Path(name).absolute() for name in names if name and Path(name).is_dir()]
        return file_signature(sorted(path for one in folders for path in one.iterdir() if path.is_file()))

    def stamp(self, shape: Shape) -> Stamp:
        return Stamp(
            self.id, self.tokenizer or self.id, self.record.weights_sha256, self.record.tokenizer_sha256, shape
        )

    def require_unchanged(self) -> None:
        """A Hub model is pinned by its commit, but a folder may have been written to."""
        if not self.stored or not (self.stored.commit or Path(self.id).is_dir()):
            return
        if self.signature() != (self.stored.file_signature or file_signature([])):
            self._require_same(self._describe())

    def describe_again(self, may_differ: bool) -> None:
        """Reads the model's files, and refuses other weights than those that the folder has results for.

        If it `may_differ`, the same weights may now have another base, config or tokenizer.
        """
        stored = self.stored
        if not stored:
            return
        now = self._describe()
        own = [one.adapter.sha256 if one.adapter else one.weights_sha256 for one in (now, stored)]
        if not may_differ or own[0] != own[1]:
            self._require_same(now)
        self.record = dataclasses.replace(now, facts=stored.facts)

    def _require_same(self, now: ModelRecord) -> None:
        assert self.stored
        if not now.is_same(self.stored) or now.tokenizer_sha256 != self.stored.tokenizer_sha256:
            raise UserError(f"the model in {self.id} has changed since {self.root} was made; choose another --out")

    def _describe(self) -> ModelRecord:
        source = self.source
        digests = source.digest, source.tokenizer.fingerprint if source.tokenizer else None
        described = dump(source.description)
        base = source.base
        adapter = AdapterRecord(str(source.adapter_digest), base.name, base.commit, base.digest) if base else None
        return ModelRecord(
            self.id, source.commit, *digests, described, source.num_layers, self.signature(), {}, adapter
        )
