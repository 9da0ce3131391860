"""One command's work in a run folder: its options, its models, and the commits of its stages."""

import contextlib
import dataclasses
import platform
import time
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax

from memojax import devices, progress
from memojax.data import hub
from memojax.errors import UserError
from memojax.kernels.tuning import tuning_for
from memojax.memorization.model import StudyModel, load_model
from memojax.model.source import Source, find_model
from memojax.options import HUB_PREFIX, JobOptions, declared
from memojax.runs import inputs
from memojax.runs.folder import RunFolder, Writer
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.runs.stage import Own, Stage
from memojax.shapes import PAPER, Shape
from memojax.version import VERSION

Given = Mapping[str, Any]  # the options that the user has set
Options = TypeVar("Options", bound=JobOptions)

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorstore", "transformers", "numpy")


class Job(Generic[Options]):
    """Each product has a subclass, which names its options and its stages."""

    kind: type[Options]
    stages: ClassVar[tuple[Stage, ...]] = ()

    def __init__(self, folder: RunFolder, given: Given, beside: "Job | None" = None) -> None:
        """A job `beside` another shares the model that one has loaded."""
        self.folder, self.given = folder, given
        self._named = declared(self.kind)["model"].located(given.get("model", ()))
        self._loaded: dict[Source, StudyModel] = beside._loaded if beside else {}
        self._follow_moves()
        self.options = self.resolve(folder, given)
        self.set(precision=self.options.precision or tuning_for().precision)
        for stage in self.stages:
            self.is_due(stage)
        self.models = [folder.model(id_) for id_ in self.options.model]
        for model in self.models:
            model.tokenizer, model.base = self.options.tokenizer, self.options.base_model
        if "base_model" in given and not any(model.source.is_adapter for model in self.named_models()):
            raise UserError("--base_model does nothing here: it needs a --model that is an adapter")

    @classmethod
    def resolve(cls, folder: RunFolder, given: Given) -> Options:
        """Returns the options. What is given wins over what this product has frozen, and that over what others have."""
        record, options, own = folder.record, declared(cls.kind), [stage.name for stage in cls.stages]
        values = {
            name: value for one in record.frozen.values() for name, value in one.items() if value not in (None, "all")
        }
        values |= {name: value for name, value in record.config.items() if name in options and options[name].kept}
        values |= record.later
        for stage in own:
            values |= record.frozen.get(stage, {})
        if given.keys() & {"samples", "corpus"}:  # These two make one input.
            values |= {"samples": (), "corpus": ()}
        for name in given.keys() & options:
            earlier = values.get(name, ()) if options[name].kept == "all" else None
            value = options[name].located(given[name])
            values[name] = value if earlier is None else (*earlier, *value)
        values["model"] = values.get("model") or [model.id for model in folder.models] or None
        return cls.kind(**{n: one.checked(values[n]) for n, one in options.items() if values.get(n) is not None})

    @classmethod
    @contextlib.contextmanager
    def working(cls, out: str, given: Given, writes: bool = True) -> Iterator[Self]:
        """Starts the devices and, for a job that `writes`, holds the folder's lock."""
        devices.start(given.get("coordinator"), given.get("processes"), given.get("process_index"))
        folder = RunFolder(out)
        with folder.locked() if writes else contextlib.nullcontext(), devices.explaining_memory():
            job, options = cls(folder, given), declared(cls.kind)
            job.options.refuse_idle(given)
            progress.note(f"memojax is running on {devices.describe()}, in {job.options.precision} precision.")
            if writes:
                named = [getattr(job.options, name) for name, one in options.items() if one.names == "data"]
                specs = [spec for some in filter(None, named) for spec in ([some] if isinstance(some, str) else some)]
                specs = [hub.fill_size(spec, model) for spec in specs for model in job.options.model]
                folder.protect(inputs.local_files(specs), remote=any(spec.startswith(HUB_PREFIX) for spec in specs))
            yield job

    def _follow_moves(self) -> None:
        """A folder with the weights of a recorded one that is gone is that model, in a new place."""
        for id_ in self._named:
            if Path(id_).is_dir() and all(model.id != id_ for model in self.folder.models):
                gone = [one for one in self.folder.models if not one.record.commit and not Path(one.id).is_dir()]
                digest = find_model(id_, base_model=self.given.get("base_model")).digest if gone else None
                if moved := next((model for model in gone if model.record.weights_sha256 == digest), None):
                    self.folder.move_model(moved, id_)

    def set(self, **values: Any) -> None:
        """Gives options the values that were chosen from the data or the device."""
        self.options = dataclasses.replace(self.options, **values)

    def named_models(self, stored: bool = False) -> list[Model]:
        """Returns those that this job was asked for or, if none was, all. If `stored`, each must have results."""
        models = [model for model in self.models if model.id in self._named or not self._named]
        if stored and (new := next((model for model in models if not model.stored), None)):
            raise UserError(f"{self.folder.root} has no results for {new.id}")
        return models

    def language_model(self, model: Model, shape: Shape = PAPER) -> StudyModel:
        """Only one is in memory at a time. It is split over devices so that windows of this shape fit."""
        if model.source not in self._loaded:  # An adapter in the folder of its base has the id of that base.
            last = self._loaded.popitem()[1] if self._loaded else None
            if last:  # The next model takes over its compiled programs and, if they have one base, that too.
                last.unload(keep_base=bool(last.source.base or model.source.base))
            progress.note(f"Loading {model.id}")
            how = self.options.precision, self.options.model_shards, self.options.batch_size
            self._loaded[model.source] = load_model(model.source, *how, shape=shape, reuse=last)
        return self._loaded[model.source]

    def unload(self) -> None:
        self._loaded.clear()

    def is_due(
        self, stage: Stage, model: Model | None = None, outputs: Iterable[Path] = (), **digests: str | None
    ) -> bool:
        return stage.is_due(self.folder, self.options, model, outputs, **digests)

    def remember(self, *names: str) -> None:
        """The next commit records these options, of which later jobs inherit those that are declared as kept."""
        self.folder.record.config |= {name: dump(getattr(self.options, name)) for name in names}

    def commit(
        self,
        stage: Stage[Own],
        model: Model | None = None,
        facts: Own | None = None,
        files: Mapping[Path, Writer] | None = None,
    ) -> None:
        """Writes the stage's options, the model's facts and the files in one step."""
        self.freeze(stage, model, facts)
        self.folder.commit(files)

    def freeze(self, stage: Stage[Own], model: Model | None = None, facts: Own | None = None, **constants: Any) -> None:
        """Adds a stage's options and facts to what the next commit writes."""
        record, own = self.folder.record, {name: getattr(self.options, name) for name in stage.freezes}
        record.frozen[stage.name] = record.frozen.get(stage.name, {}) | dump(own | constants)
        if model and facts:
            model.stored = record.models[model.name] = model.record
            self.remember(*["tokenizer"] * bool(model.tokenizer), *["base_model"] * bool(model.base))
            stage.put(model, facts)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Records the seconds that a step took, and with what, if it wrote anything."""
        start, writes, record = time.perf_counter(), self.folder.writes, self.folder.record
        yield
        if self.folder.writes > writes:
            record.seconds[name] = round(record.seconds.get(name, 0) + time.perf_counter() - start, 1)
            record.libraries = {"python": platform.python_version(), "memojax": VERSION}
            record.libraries |= {library: metadata.version(library) for library in _LIBRARIES}
            kind, count = jax.devices()[0].device_kind, jax.device_count()
            record.devices = {"kind": kind, "count": count, "processes": jax.process_count()}
        self.folder.commit()
