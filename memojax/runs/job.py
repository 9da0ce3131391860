"""One command's work in a run folder: its options, its models, and the commits of its stages."""

import contextlib
import dataclasses
import platform
import time
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import jax

from memojax import devices, progress
from memojax.backends.jax.loading import load_model
from memojax.backends.jax.tuning import tuning_for
from memojax.backends.jax.windows import StudyModel
from memojax.data import hub
from memojax.errors import UserError
from memojax.model.source import Source, find_model
from memojax.options import HUB_PREFIX, JobOptions, declared
from memojax.runs import privacy
from memojax.runs.folder import RunFolder
from memojax.runs.inputs import local_files
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.runs.stage import Stage, StageFacts
from memojax.shapes import PAPER, Shape
from memojax.version import VERSION

Given = Mapping[str, Any]  # the options that the user has set
Options = TypeVar("Options", bound=JobOptions)

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorstore", "transformers", "numpy")


def names_input(given: Given) -> bool:
    """Tells whether the user has named a table or a corpus. The two together make one input."""
    return "samples" in given or "corpus" in given


def given_models(given: Given) -> tuple[str, ...]:
    """Returns the ids of the models that the user has named. A folder's id is its absolute path."""
    return declared(JobOptions)["model"].located(given.get("model", ()))


class Job(Generic[Options]):
    """Each product has a subclass, which names its options and its stages.

    The options are resolved once and never change. A value that a stage chooses from the data is one of its results.
    """

    kind: type[Options]
    stages: tuple[Stage, ...] = ()

    def __init__(self, folder: RunFolder, given: Given, beside: "Job | None" = None) -> None:
        """A job `beside` another shares the model that one has loaded."""
        self.folder = folder
        self.given = given
        self._loaded: dict[Source, Any] = beside._loaded if beside else {}
        self._follow_moved_models()
        options = self.resolve(folder, given)
        self.options = dataclasses.replace(options, precision=options.precision or tuning_for().precision)
        for stage in self.stages:
            stage.require_same_options(folder, self.options)
        self.models = list(map(folder.model, options.model))
        for model in self.models:
            model.tokenizer = options.tokenizer
            model.base = options.base_model
        if "base_model" in given and not any(model.source.is_adapter for model in self.named_models()):
            raise UserError("--base_model does nothing here: it needs a --model that is an adapter")

    @classmethod
    def inherited(cls, folder: RunFolder) -> dict[str, Any]:
        """Returns the values that the folder has for options. What this product has frozen wins over all others."""
        record = folder.record
        kept = [name for name, option in declared(cls.kind).items() if option.kept]
        values = {
            name: value
            for frozen in record.frozen.values()
            for name, value in frozen.items()
            if value not in (None, "all")  # Only an audit takes a prefix_length of "all".
        }
        values |= {name: record.config.get(name) for name in kept} | record.later
        for stage in cls.stages:
            values |= stage.frozen(folder)
        return values

    @classmethod
    def resolve(cls, folder: RunFolder, given: Given) -> Options:
        """Returns the options: each has the value that is given, or else the folder's, or else its default."""
        options = declared(cls.kind)
        values = cls.inherited(folder)
        if names_input(given):
            values |= {"samples": (), "corpus": ()}
        for name in given.keys() & options:
            value = options[name].located(given[name])
            values[name] = (*(values.get(name) or ()), *value) if options[name].kept == "all" else value
        values["model"] = values.get("model") or [model.id for model in folder.models] or None
        return cls.kind(
            **{name: option.checked(values[name]) for name, option in options.items() if values.get(name) is not None}
        )

    @classmethod
    @contextlib.contextmanager
    def working(cls, out: str | Path, given: Given, writes: bool = True) -> Iterator[Self]:
        """Starts the devices and yields the job. One that `writes` holds the folder's lock."""
        devices.start(given.get("coordinator"), given.get("processes"), given.get("process_index"))
        folder = RunFolder(out)
        with folder.locked() if writes else contextlib.nullcontext(), devices.explaining_memory():
            job = cls(folder, given)
            job.options.refuse_idle(given)
            progress.note(f"memojax is running on {devices.describe()}, in {job.options.precision} precision.")
            if writes:
                folder.protect(job.is_private())
            yield job

    def is_private(self) -> bool:
        """Tells whether any data that the options name are not public, or are on the Hub, where we cannot know."""
        specs: list[str] = []
        for name, option in declared(self.kind).items():
            value = getattr(self.options, name)
            if value and option.names == "data":
                specs += value if option.many else [value]
        specs = [hub.fill_size(spec, model.id) for spec in specs for model in self.models]
        is_remote = any(spec.startswith(HUB_PREFIX) for spec in specs)
        return is_remote or not privacy.are_public(local_files(specs), self.folder.root)

    def _follow_moved_models(self) -> None:
        """Takes a newly named folder for a recorded model that is gone, if it has that model's weights."""
        for id_ in given_models(self.given):
            recorded = self.folder.models
            if Path(id_).is_dir() and all(model.id != id_ for model in recorded):
                for model in recorded:
                    is_gone = not (model.record.commit or Path(model.id).is_dir())
                    base_model = self.given.get("base_model")
                    if is_gone and model.record.weights_sha256 == find_model(id_, base_model=base_model).digest:
                        self.folder.move_model(model, id_)
                        break

    def named_models(self, stored: bool = False) -> list[Model]:
        """Returns the models that this job was asked for or, if none was, all. If `stored`, each must have results."""
        named = given_models(self.given)
        models = [model for model in self.models if model.id in named or not named]
        for model in models:
            if stored and not model.stored:
                raise UserError(f"{self.folder.root} has no results for {model.id}")
        return models

    def language_model(self, model: Model, shape: Shape = PAPER) -> StudyModel:
        """Loads the model in place of the last one. It is split over devices so that windows of this shape fit."""
        source = model.source  # An adapter in the folder of its base has the id of that base, but its own source.
        if not isinstance(self._loaded.get(source), StudyModel):
            last = self._loaded.popitem()[1] if self._loaded else None
            last = last if isinstance(last, StudyModel) else None
            if last:  # The next model takes over its compiled programs and, if they have one base, that too.
                last.unload(keep_base=bool(last.source.base or source.base))
            progress.note(f"Loading {model.id}")
            options = self.options
            self._loaded[source] = load_model(
                source, options.precision, options.model_shards, options.batch_size, shape=shape, reuse=last
            )
        return self._loaded[source]

    def unload(self) -> None:
        self._loaded.clear()

    def remember(self, *names: str, **chosen: Any) -> None:
        """Has the folder's next commit record these options if they are set, and any values that were `chosen`.

        Later jobs inherit the options that are declared as kept.
        """
        values = {name: getattr(self.options, name) for name in names} | chosen
        if "secret_pattern" in values:
            self.folder.keep_secret_patterns(values.pop("secret_pattern"))
        self.folder.record.config |= {name: dump(value) for name, value in values.items() if value is not None}

    def freeze(
        self, stage: Stage[StageFacts], model: Model | None = None, facts: StageFacts | None = None, **chosen: Any
    ) -> None:
        """Has the folder's next commit record a stage's options, any `chosen` values, and the model's facts."""
        record = self.folder.record
        options = {name: getattr(self.options, name) for name in stage.freezes}
        record.frozen[stage.name] = stage.frozen(self.folder) | dump(options | chosen)
        if model:
            model.stored = record.models[model.name] = model.record
            model.record.facts |= dump({stage.key: facts} if stage.key else facts)
            self.remember("tokenizer", "base_model")

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Records the seconds that a step took, and with which libraries and devices, if it wrote anything."""
        start = time.perf_counter()
        earlier_writes = self.folder.writes
        yield
        if self.folder.writes > earlier_writes:
            record = self.folder.record
            record.seconds[name] = round(record.seconds.get(name, 0) + time.perf_counter() - start, 1)
            versions = {library: metadata.version(library) for library in _LIBRARIES}
            record.libraries = {"python": platform.python_version(), "memojax": VERSION, **versions}
            record.devices = {
                "kind": jax.devices()[0].device_kind,
                "count": jax.device_count(),
                "processes": jax.process_count(),
            }
        self.folder.commit()
