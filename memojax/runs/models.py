"""A model as a run folder knows it: its name there, its record, and whether its files are still the same."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from memojax.data.table import TableStamp
from memojax.errors import UserError
from memojax.model.source import Source, find_model
from memojax.runs.record import AdapterRecord, ModelRecord, dump
from memojax.shapes import Shape

STEP = re.compile(r"[@_.-]?(?:global[_-]?)?(?:step|checkpoint|ckpt)[_-]?(\d+)(?=[^/]*$)", re.IGNORECASE)


def step_of(id_: str) -> int | None:
    """Returns the step of training that a model's id names, if it names one."""
    match = STEP.search(id_)
    return int(match[1]) if match else None


def short_digest(value: object) -> str:
    """Returns 16 hexadecimal digits that stand for the value's repr."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def file_signature(paths: Iterable[Path]) -> str:
    """Returns a value that changes whenever one of the files may have, so that unchanged ones need not be read.

    An editor can put back a file's size and its time of modification, but not its ctime.
    """
    stats = []
    for path in paths:
        stat = path.stat()
        stats.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return short_digest(stats)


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
        """The model's files. A Hub model and an adapter's base keep the commits that the folder has results for."""
        commit = self.stored.commit if self.stored else None
        adapter = self.stored and self.stored.adapter
        base_commit = adapter.base_commit if adapter and self.base in (None, adapter.base) else None
        return find_model(self.id, commit, self.tokenizer, self.base, base_commit)

    @functools.cached_property
    def record(self) -> ModelRecord:
        return self.stored or self._describe()

    def stamp(self, shape: Shape) -> TableStamp:
        """Returns what a table of windows says about the model that labelled it."""
        return TableStamp(
            self.id, self.tokenizer or self.id, self.record.weights_sha256, self.record.tokenizer_sha256, shape
        )

    def require_unchanged(self) -> None:
        """Refuses a model whose files no longer hold what the folder has results for. One that is gone may stay so."""
        stored = self.stored
        is_there = stored and (stored.commit or Path(self.id).is_dir())
        if stored and is_there and self._signature() != (stored.file_signature or file_signature([])):
            stored.file_signature = self._checked(stored, may_differ=False).file_signature

    def describe_again(self, may_differ: bool) -> None:
        """Reads the model's files, and refuses other weights than those that the folder has results for.

        If it `may_differ`, the same weights may now have another base, config or tokenizer.
        """
        if self.stored:
            self.record = dataclasses.replace(self._checked(self.stored, may_differ), facts=self.stored.facts)

    def _checked(self, stored: ModelRecord, may_differ: bool) -> ModelRecord:
        """Returns the record that the model's files give now, unless it is of another model than the `stored` one."""
        now = self._describe()
        is_same = now.is_same(stored) and now.tokenizer_sha256 == stored.tokenizer_sha256
        if is_same or (may_differ and now.own_sha256 == stored.own_sha256):
            return now
        raise UserError(f"the model in {self.id} has changed since {self.root} was made; choose another --out")

    def _signature(self) -> str:
        """Returns a value that changes whenever the model, its tokenizer or its base may have.

        It covers every file in their folders, a tokenizer above a checkpoint, and any Hub id that stands in for either.
        """
        base = self.source.base if not self.stored or self.stored.adapter else None
        names = self.id, self.tokenizer, base.name if base else None
        files = [path for name in names if name for path in Path(name).absolute().glob("*")]
        files += Path(self.id).glob("../tokenizer*")
        hub_ids = [name for name in (self.tokenizer, self.base) if name and not Path(name).is_dir()]
        return " ".join([file_signature(sorted(filter(Path.is_file, files))), *hub_ids])

    def _describe(self) -> ModelRecord:
        """Reads the model's files, and returns a record without any facts."""
        source = self.source
        base = source.base
        return ModelRecord(
            self.id,
            source.commit,
            source.digest,
            source.tokenizer.fingerprint if source.tokenizer else None,
            dump(source.description),
            source.num_layers,
            self._signature(),
            {},
            AdapterRecord(str(source.adapter_digest), base.name, base.commit, base.digest) if base else None,
        )
