"""A stage of work: what its results depend on, and what it records of each model.

A stage is done for a model if the model has its facts and its files. Before that is asked, the stage's fingerprint,
which is its options and the digests of its inputs, must be the stored one. Any part that differs is refused by name.
"""

import dataclasses
from pathlib import Path
from typing import Any, Generic, TypeVar

from memojax.errors import UserError
from memojax.runs.folder import RunFolder
from memojax.runs.models import Model
from memojax.runs.record import load


@dataclasses.dataclass
class Facts:
    """What a stage has found out about one model. It is committed to run.json together with the stage's files."""


StageFacts = TypeVar("StageFacts", bound=Facts)


@dataclasses.dataclass(frozen=True)
class Stage(Generic[StageFacts]):
    name: str
    freezes: tuple[str, ...]  # Results that were made with other values of these options would not compare.
    facts: type[StageFacts]
    key: str = ""  # where the facts stand in the model's record; without a key they stand beside its other fields

    def has_run(self, folder: RunFolder) -> bool:
        return self.name in folder.record.frozen

    def frozen(self, folder: RunFolder) -> dict[str, Any]:
        """Returns the options that the stage has run with in this folder."""
        return folder.record.frozen.get(self.name, {})

    def of(self, model: Model) -> StageFacts | None:
        """Returns the model's facts, if the stage has committed any."""
        stored = model.stored.facts if model.stored else {}
        if self.key:
            return load(self.facts, stored.get(self.key))
        first_field = dataclasses.fields(self.facts)[0]
        return load(self.facts, stored) if first_field.name in stored else None

    def is_done(self, model: Model, *files: Path) -> bool:
        """Tells whether the model has the stage's facts, and all these files are there."""
        return bool(self.of(model)) and all(map(Path.exists, files))

    def require_same_options(self, folder: RunFolder, options: object) -> None:
        """Refuses the first option that has another value than the one that the stage has run with."""
        for name in self.freezes:
            value = getattr(options, name)
            frozen = self.frozen(folder).get(name, value)
            if (value or None) != (frozen or None):  # Format 1 stored a switch that was off as null.
                raise UserError(
                    f"{name} is {'unset' if frozen is None else frozen} in {folder.root}, and results "
                    f"with {name}={value} would not compare; choose another --out (--reuse=DIR copies the attention)"
                )


def require_same_input(folder: RunFolder, option: str, stored_digest: str, digest: str) -> None:
    """Refuses the input that an option names, if the folder's results were made from another."""
    if digest != stored_digest:
        raise UserError(f"{option}: the input is not the one that {folder.root} was made from; choose another --out")
