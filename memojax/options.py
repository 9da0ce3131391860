"""How an option is declared and checked, and the options that several products share.

An option is a field of a dataclass. Its name, type and default make the flag, the TOML key and the field of `Config`.
No module of options imports anything heavy, so that `memojax --help` is instant.
"""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from memojax.errors import UserError

HUB_PREFIX = "hf:"
Group = TypeVar("Group")


class Option(NamedTuple):
    """What a field of a group declares."""

    name: str
    kind: type  # of the value or, if there may be `many`, of each value
    many: bool
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    least: float = 1
    most: float = 2**31 - 1
    words: tuple[str, ...] = ()  # These may stand in place of a number.
    # What a later job in the same run folder inherits: nothing, the "last" value, or "all" values that it has had.
    kept: str = ""
    names: str = ""  # The value names "data" or a "model", and so a relative path is made absolute.

    def checked(self, value: Any) -> Any:
        """Returns the value in its one form. Numbers may come as text, and one value may stand for a list."""
        if value is None:
            return () if self.many else None
        if not self.many:
            return self._checked_item(value)
        items = value if isinstance(value, list | tuple) else [value]
        if self.kind is int:
            items = [part for item in items for part in str(item).split(",")]
        return tuple(dict.fromkeys(map(self._checked_item, items)))

    def located(self, value: Any) -> Any:
        """Returns the value in a form that means the same from any working directory."""
        if isinstance(value, tuple):
            return tuple(map(self.located, value))
        if self.names == "data" and not value.startswith(HUB_PREFIX):
            return str(Path(value).expanduser().absolute())
        is_folder = self.names == "model" and Path(value).expanduser().is_dir()
        return str(Path(value).expanduser().resolve()) if is_folder else value

    def _checked_item(self, value: Any) -> Any:
        """Returns a single value as the option's type, or says what the option takes."""
        if self.kind is bool:
            if isinstance(value, bool):
                return value
            expected = "true or false"
        elif self.kind in (int, float):
            text = str(value).strip().lower()
            if text in self.words:
                return text
            with contextlib.suppress(ValueError):
                if self.least <= self.kind(text) <= self.most:
                    return self.kind(text)
            noun = " or ".join([*self.words, "a whole number" if self.kind is int else "a number"])
            expected = f"{noun} from {self.least} to {self.most:,}"
        elif self.choices:
            if value in self.choices:
                return value
            expected = f"one of {', '.join(self.choices)}"
        else:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            if isinstance(text, str) and text.strip() and "\0" not in text:
                return text
            raise UserError(f"{self.name} must be text that is not empty")  # The value may spell a secret.
        raise UserError(f"{self.name} must be {expected}, not {value!r:.60}")


def option(default: Any, help: str, **limits: Any) -> Any:
    """Declares an option. A default of None means that the value is chosen from the data or the device."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
def group(cls: type[Group]) -> type[Group]:
    """Makes a class a group of options, which is a frozen dataclass."""
    return dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def declared(cls: Any) -> dict[str, Option]:
    """Returns the options of a group by name."""
    found = {}
    for field in dataclasses.fields(cls):
        kind: Any = (*typing.get_args(field.type), field.type)[0]  # the X of "X | None" or "tuple[X, ...]"
        many = typing.get_origin(field.type) is tuple
        found[field.name] = Option(field.name, kind, many, field.default, **field.metadata)
    return found


def cache_folder() -> Path:
    """Returns the folder for compiled programs and fetched data sets."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memojax"


@group
class Output:
    out: str | None = option(None, "The folder for the results.")

    def idle(self) -> Iterator[tuple[str, str]]:
        """Yields each option that the others leave without effect, and what it would need."""
        return iter(())

    def refuse_idle(self, given: Mapping[str, Any]) -> None:
        """Refuses an option that the user has changed from its default, if the other options leave it no effect."""
        for name, need in self.idle():
            if name in given and given[name] != declared(self)[name].default:
                raise UserError(f"--{name} does nothing here: it needs {need}")


@group
class Seed:
    seed: int = option(0, "The seed of every random choice.", least=0)


@group
class Machine:
    precision: str | None = option(
        None,
        "The language model's arithmetic. The default is float32 on a CPU, and mixed on a GPU. "
        "Giving float32 also keeps a large audit from scoring in 16 bits first.",
        choices=("float32", "mixed"),
    )
    batch_size: int | None = option(None, "The most windows that the language model takes at once on a device.")
    model_shards: int | None = option(None, "How many devices share one copy of the model. By default, as few as fit.")
    coordinator: str | None = option(None, "The HOST:PORT of process 0, to run several processes outside Slurm.")
    processes: int | None = option(None, "How many processes meet at the coordinator.")
    process_index: int | None = option(None, "Which of those processes this one is, counting from 0.", least=0)


@group
class JobOptions(Machine, Output):
    """What every verb that runs a model in a run folder takes."""

    model: tuple[str, ...] = option(
        ("EleutherAI/pythia-70m-deduped",),
        "A model or a LoRA adapter, as a Hub id, id@revision or a folder.",
        kept="all",
        names="model",
    )
    base_model: str | None = option(
        None,
        "The model that an adapter was trained on, if the one that it names has moved.",
        kept="last",
        names="model",
    )
    tokenizer: str | None = option(
        None, "A Hub id or folder with the tokenizer, if the model was saved without it.", kept="last", names="model"
    )


@group
class TextField:
    text_field: str | None = option(None, "The field or column that holds the text, the token ids or the messages.")


@group
class ReadingOptions(TextField):
    """How the files of a corpus are read."""

    chat_template: bool = option(False, "The records hold messages, which go through the model's chat template.")
    bin_type: str | None = option(
        None, "The type of the ids in a .bin file that has no .idx file.", choices=("uint16", "uint32")
    )
    skip_unreadable: bool = option(
        False, "Go on without the data files that cannot be read, and name them.", kept="last"
    )


@group
class CorpusOptions(ReadingOptions):
    corpus: tuple[str, ...] = option(
        (), "Training text: a file, a folder, a glob, or hf:DATASET[:CONFIG]:SPLIT.", kept="last", names="data"
    )


@group
class TableOptions(TextField):
    samples: tuple[str, ...] = option(
        (),
        "A table of windows: Parquet, JSON Lines, CSV, .npy, Pythia's .bin, or hf:DATASET:SPLIT[+SPLIT].",
        kept="last",
        names="data",
    )
    max_rows: int | None = option(None, "Read only this many rows of each table.")


@group
class Suffix:
    suffix_length: int = option(32, "How many tokens of a window the model must reproduce.", least=4)


@group
class Json:
    json: bool = option(False, "Print the result as JSON.")


@group
class Showing:
    show_secrets: bool = option(
        False, "Show an audit's secrets in the page and the JSON, where they are otherwise masked."
    )


@group
class Stride:
    stride: int = option(32, "How many tokens lie between the start of one window and the start of the next.")


@group
class Focus:
    localize: str | None = option(
        None, "The taxonomy to look into. The default is Guess / Recall if that was trained, or else the first."
    )


@group
class StoredRun(Focus, JobOptions):
    run: str | None = option(None, "The folder of the study or audit to work on.")
