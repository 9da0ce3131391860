"""A stage of work, and the one function that decides whether it is done, is to do, or is refused."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from memojax.errors import UserError
from memojax.runs.folder import RunFolder
from memojax.runs.models import Model
from memojax.runs.record import dump, load


@dataclasses.dataclass
class Facts:
    """What a stage has found out about one model. It is committed to run.json together with the stage's files."""

    def digests(self) -> Mapping[str, str]:
        """Returns the digest of each input that the results depend on, by the name of its option."""
        return {}


Own = TypeVar("Own", bound=Facts)


@dataclasses.dataclass(frozen=True)
class Stage(Generic[Own]):
    name: str
    freezes: tuple[str, ...]  # Results that were made with other values of these options would not compare.
    facts: type[Own]
    key: str = ""  # where the facts stand in the model's record; without a key they stand beside its other fields

    def has_run(self, folder: RunFolder) -> bool:
        return self.name in folder.record.frozen

    def of(self, model: Model) -> Own | None:
        """Returns the model's facts, if the stage has committed any."""
        stored = model.stored.facts if model.stored else {}
        if self.key:
            return load(self.facts, stored.get(self.key))
        return load(self.facts, stored) if all(f.name in stored for f in dataclasses.fields(self.facts)[:1]) else None

    def put(self, model: Model, facts: Own) -> None:
        model.record.facts |= {self.key: dump(facts)} if self.key else dump(facts)

    def is_due(
        self,
        folder: RunFolder,
        options: object,
        model: Model | None = None,
        outputs: Iterable[Path] = (),
        **digests: str | None,
    ) -> bool:
        """Returns whether the model lacks the stage's facts or one of its `outputs`.

        It refuses the job if the options, or the `digests` of its inputs, are not those that the stage has run with.
        """
        frozen = folder.record.frozen.get(self.name, {})
        for name in self.freezes:
            if name in frozen and (dump(value := getattr(options, name)) or None) != (frozen[name] or None):
                raise UserError(
                    f"{name} is {'unset' if frozen[name] is None else frozen[name]} in {folder.root}, and results "
                    f"with {name}={value} would not compare; choose another --out (--reuse=DIR copies the attention)"
                )
        facts = model and self.of(model)
        for name, digest in digests.items():
            if facts and facts.digests().get(name, digest) != digest:
                raise UserError(
                    f"{name}: the input is not the one that {folder.root} was made from; choose another --out"
                )
        return facts is None or not all(path.exists() for path in outputs)
