"""What the stages of one job share: its settings, its folder and its models."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import operator
import platform
import re
import time
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import memojax
from memojax import progress
from memojax.config import Config
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.kernels.tuning import tuning_for
from memojax.memorization.model import StudyModel, load_model
from memojax.model.source import Source, find_model
from memojax.options import declared
from memojax.study import settings
from memojax.study.folder import RESERVED, RunFolder
from memojax.study.options import StudyOptions
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorstore", "transformers", "numpy")


def file_signature(paths: Iterable[Path]) -> str:
    """Returns a value that changes whenever one of the files may have, so that unchanged ones need not be read.

    An editor can put back a file's size and its time of modification, but not its ctime.
    """
    stats = [(str(path), *operator.attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")(path.stat())) for path in paths]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:16]


def same_model(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two entries in run.json, on the fields of their architectures that both have."""
    fields = one["architecture"].keys() & other["architecture"].keys()
    same = all(one["architecture"][name] == other["architecture"][name] for name in fields)
    return same and one["weights_sha256"] == other["weights_sha256"]


class Model:
    """One model of a study. `entry` is what run.json says of it; it is empty until the model has a result."""

    def __init__(
        self,
        id_: str,
        name: str,
        folder: RunFolder,
        entry: dict[str, Any],
        repeat: int = 0,
        tokenizer: str | None = None,
    ) -> None:
        self.id, self.name, self.entry, self.tokenizer = id_, name, entry, tokenizer
        self.paths = folder.model(name, repeat)
        self._skipped = f"skipped_in_repeat_{repeat}" if repeat else "skipped"
        self.samples: Samples | None = None  # once a stage has needed them

    @functools.cached_property
    def source(self) -> Source:
        return find_model(self.id, self.entry.get("commit"), self.tokenizer)

    @property
    def skipped(self) -> dict[str, str]:
        """The taxonomies that could not be filled, and why."""
        return self.entry.get(self._skipped, {})

    def skip(self, reasons: dict[str, str]) -> None:
        self.entry[self._skipped] = self.skipped | reasons

    def store(self) -> Store:
        return Store(self.paths.attention, self.entry["layers"])

    def signature(self) -> str | None:
        """Covers the whole folder, since the tokenizer and the chat template decide results too."""
        folders = [Path(name) for name in (self.id, self.tokenizer) if name and Path(name).is_dir()]
        return file_signature(sorted(path for one in folders for path in one.iterdir() if path.is_file()))

    def describe(self) -> dict[str, Any]:
        architecture, tokenizer = self.source.architecture, self.source.tokenizer
        return {
            "id": self.id,
            "commit": self.source.commit,
            "weights_sha256": self.source.digest,
            "tokenizer_sha256": tokenizer and tokenizer.fingerprint,
            "architecture": json_form(dataclasses.asdict(architecture)),
            "layers": architecture.layers,
            "file_signature": self.signature(),
            "lead": list(self.source.lead),
        }

    def require_unchanged(self) -> None:
        """A Hub model is pinned by its commit, but a folder may have been written to."""
        if not self.entry or not (self.entry["commit"] or Path(self.id).is_dir()):
            return
        if self.signature() != (self.entry["file_signature"] or file_signature([])):
            now = self.describe()
            if not same_model(now, self.entry) or now["tokenizer_sha256"] != self.entry["tokenizer_sha256"]:
                raise UserError(
                    f"the model in {self.id} has changed since {self.paths.root} was made; choose another --out"
                )


def json_form(values: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _follow_moves(asked: Config, record: dict[str, Any]) -> None:
    """A folder with the weights of a recorded one that is gone is that model, in a new place."""
    entries = record["models"].values()
    for id_ in map(settings.model_id, asked.model):
        if Path(id_).is_dir() and all(entry["id"] != id_ for entry in entries):
            gone = [entry for entry in entries if not entry["commit"] and not Path(entry["id"]).is_dir()]
            digest = find_model(id_).digest if gone else None
            if moved := next((entry for entry in gone if entry["weights_sha256"] == digest), None):
                record["config"]["model"] = [id_ if m == moved["id"] else m for m in record["config"].get("model", ())]
                moved["id"] = id_


class Job:
    def __init__(self, asked: Config, folder: RunFolder) -> None:
        self.saved_config = dict(folder.record["config"])
        _follow_moves(asked, folder.record)
        self.asked, self.folder, self.record = asked, folder, folder.record
        self.config = settings.resolve(asked, folder.record)
        self.set(precision=self.config.precision or tuning_for().precision)
        self.taxonomies = list(map(parse_taxonomy, self.config.taxonomies))
        self.models: list[Model] = []
        for id_ in self.config.model:
            name = self._name(id_)
            self.models.append(Model(id_, name, folder, self.record["models"].get(name, {}), 0, self.config.tokenizer))
        self.repeat = 0
        self._loaded: dict[str, StudyModel] = {}

    def named_models(self) -> list[Model]:
        """Those that this job was asked for or, if none was, all."""
        named = set(map(settings.model_id, self.asked.model))
        return [model for model in self.models if model.id in named or not named]

    def repeats(self) -> list["Job"]:
        """This job, and the same with each of the next seeds."""
        jobs = [self]
        for number in range(1, self.option("repeats")):
            jobs.append(job := copy.copy(self))
            job.repeat = number
            job.set(seed=(self.option("seed") + number) % 2**31)
            job.models = [Model(one.id, one.name, self.folder, one.entry, number, one.tokenizer) for one in self.models]
        return jobs

    def _name(self, id_: str) -> str:
        recorded = {entry["id"]: name for name, entry in self.record["models"].items()}
        if id_ in recorded:
            return recorded[id_]
        repository, at, revision = (id_, "", "") if Path(id_).is_absolute() else id_.partition("@")
        base = re.sub(r"[^\w.@+-]", "_", repository.rpartition("/")[2] + at + revision).lstrip(".") or "model"
        taken = {name.lower() for name in (*RESERVED, *recorded.values(), *(model.name for model in self.models))}
        name = next(n for n in (base, *(f"{base}-{i}" for i in range(2, len(taken) + 3))) if n.lower() not in taken)
        self.folder.require_free(name)
        return name

    def set(self, **values: Any) -> None:
        self.config = self.config.replaced(**values)

    def option(self, name: str) -> Any:
        """An option that has been given its value."""
        return self.config.given()[name]

    def language_model(self, model: Model) -> StudyModel:
        """Only one is in memory at a time."""
        if model.id not in self._loaded:
            self.unload()
            progress.note(f"Loading {model.id}")
            config = self.config
            self._loaded[model.id] = load_model(
                model.source,
                config.precision,
                config.model_shards,
                config.batch_size,
                lead=model.entry.get("lead", ()) if model.entry else None,
            )
        return self._loaded[model.id]

    def unload(self) -> None:
        self._loaded.clear()

    def register(self, model: Model) -> None:
        if not model.entry:
            model.entry = self.record["models"][model.name] = model.describe()
            self.remember("tokenizer")

    def freeze(self, stage: str, **constants: Any) -> None:
        if not self.repeat:
            self.record["frozen"][stage] = {
                name: getattr(self.config, name) for name in settings.FROZEN[stage]
            } | constants

    def thaw(self, stage: str, name: str) -> None:
        self.record["frozen"][stage].pop(name, None)

    def remember(self, *names: str) -> None:
        """Later jobs in this folder inherit these options. Call it once they have proved good, and then `save`."""
        if not self.repeat:
            self.record["config"] |= json_form({name: getattr(self.config, name) for name in names})

    def remember_study(self) -> None:
        self.remember(*(name for name in self.config.given() if name in declared(StudyOptions)))

    def save(self) -> None:
        self.record["libraries"] = {"python": platform.python_version(), "memojax": memojax.__version__} | {
            name: _version(name) for name in _LIBRARIES
        }
        self.record["devices"] = {
            "kind": jax.devices()[0].device_kind,
            "count": jax.device_count(),
            "processes": jax.process_count(),
        }
        self.folder.save_record()
        self.saved_config = dict(self.record["config"])

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Records the stage's seconds, if it wrote anything."""
        start, writes = time.perf_counter(), self.folder.writes
        yield
        if self.folder.writes > writes:
            seconds = self.record["seconds"]
            seconds[name] = round(seconds.get(name, 0) + time.perf_counter() - start, 1)
            self.save()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
