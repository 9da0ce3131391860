"""One dataclass is the flags, the TOML file, the Python API and the record in run.json.

This module imports nothing heavy, so that `memojax --help` is instant.
"""

import dataclasses
import difflib
import functools
import operator
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from memojax.errors import UserError

HUB_PREFIX = "hf:"
_LONGEST_CONFIG = 1_000_000


class Option(NamedTuple):
    kind: type  # of the value, or of each value
    help: str
    fallback: Any = None  # what an unset option means in a new run folder
    many: bool = False
    choices: tuple[str, ...] = ()
    least: int = 1
    verbs: tuple[str, ...] = ()  # those that use it, if the study does not


def _option(kind: type, help: str, fallback: Any = None, **details: Any) -> Any:
    option = Option(kind, help, fallback, **details)
    return dataclasses.field(default=() if option.many else None, metadata={"option": option})


_scan, _heads, _ablate, _classify = (
    functools.partial(_option, verbs=(verb,)) for verb in ("scan", "heads", "ablate", "classify")
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An option left unset takes the value that the run folder already has, or else its default."""

    out: str | None = _option(str, "The run folder. Default: runs/quickstart with no input, else runs/study.")
    run: str | None = _option(str, "The run folder to work on.", verbs=("ablate", "classify"))
    model: Sequence[str] = _option(str, "Hub id, id@revision or folder.", ("EleutherAI/pythia-70m-deduped",), many=True)
    samples: Sequence[str] = _option(
        str, "Table of windows: Parquet, JSON Lines, CSV, .npy, Pythia's .bin, or hf:DATASET:SPLIT[+SPLIT].", many=True
    )
    corpus: Sequence[str] = _option(
        str,
        "Text files, folders, JSON Lines, Parquet or token arrays to scan. With samples: where duplicates are counted.",
        many=True,
    )
    text_field: str | None = _option(str, "The corpus's field of text, ids or messages. Default: text, else tokens.")
    chat_template: bool | None = _option(bool, "The corpus holds messages, to be put in the model's chat template.")
    tokenizer: str | None = _option(
        str, "A Hub id or folder with the tokenizer, for a model that was saved without it."
    )
    bin_type: str | None = _option(
        str, "The type of the ids in a .bin corpus that has no .idx file.", choices=("uint16", "uint32")
    )
    skip_unreadable: bool | None = _option(bool, "Go on without a corpus's data files that cannot be read.")
    losses: bool | None = _option(bool, "Also write prefix_loss and suffix_loss.", True, verbs=("label",))
    max_rows: int | None = _option(int, "Read only this many rows of each table.")
    scan_limit: int | None = _option(int, "Try only this many windows of a corpus, the likeliest first.")
    code_detector: str | None = _option(str, "What decides Code.", "builtin", choices=("builtin", "fasttext", "column"))

    taxonomies: Sequence[str] = _option(
        str, "paper (54), rouge (27), or a taxonomy's name.", ("Non-Memo, Guess, Others",), many=True
    )
    duplicate_thresholds: Sequence[int] = _option(int, "For the paper's taxonomies.", (5, 50, 1000), many=True, least=0)
    train_per_class: int | None = _option(int, "Training windows a class. Default: 4,000, or what the data gives.")
    eval_per_class: int | None = _option(int, "Evaluation windows a class. Default: half as many.")
    split: str | None = _option(
        str, "disjoint: the sides share no 32-token run. rows: the paper's.", "disjoint", choices=("disjoint", "rows")
    )
    match_on: str | None = _option(str, "A column: every class gets equally many windows of each of its values.")
    repeats: int | None = _option(int, "Select and train with this many seeds, and pool them.", 1)
    controls: bool | None = _option(bool, "Also score baselines, and draw Delta from plain and random gradients.")
    seed: int | None = _option(int, "Seeds selection, weights, batch order and dropout.", 0, least=0)
    epochs: int | None = _option(int, "Default: 3, or on small data enough for 200 steps.")
    pooling: str | None = _option(str, "How the eight CNNs pool heads.", "both", choices=("both", "max", "mean"))
    localize: str | None = _option(str, "The taxonomy to localize. Default: Guess / Recall if trained, else the first.")
    gradients: str | None = _option(str, "Backpropagation for Delta.", "guided", choices=("guided", "plain"))
    reuse: str | None = _option(str, "Another run folder, whose attention is copied and not computed again.")

    stride: int | None = _scan(int, "Tokens from one window to the next.", 32, verbs=("scan", "classify"))
    sample: int | None = _scan(int, "Test this many windows, drawn uniformly. Default: all.")
    prefix_length: int | None = _scan(int, "Tokens that the model is given.", 32)
    suffix_length: int | None = _scan(int, "Tokens that it must reproduce.", 32, least=4)
    reference_model: str | None = _scan(str, "The model before fine-tuning.")
    heldout: Sequence[str] = _scan(str, "A corpus that the model never saw.", many=True)

    prompts: int | None = _heads(int, "Orders of the word list to average over.", 1)
    documents: Sequence[str] = _heads(
        str, "A corpus, or hf:DATASET[:CONFIG]:SPLIT, for the in-context score.", many=True
    )
    max_documents: int | None = _heads(int, "The most documents to use.", 1000, least=2)
    icl_draws: int | None = _heads(int, "Draws of random heads for the in-context score.", 5)

    heads: Sequence[str] = _ablate(str, "layers, induction, cmr, or heads such as L3H6,L3H1.", ("layers",), many=True)
    top_heads: int | None = _ablate(int, "How many heads are induction or cmr. Default: a tenth.")
    draws: int | None = _ablate(int, "Draws of as many other heads.", 20, least=2)
    ablate_windows: int | None = _ablate(int, "The most evaluation windows a class.", 64)

    text: str | None = _classify(str, "Text to cut into windows.")
    json: bool | None = _classify(bool, "Print JSON Lines.")
    pictures: int | None = _classify(int, "Draw the attention of this many windows.", 8, least=0)

    precision: str | None = _option(
        str, "Of the language model. Default: float32 on a CPU, else mixed.", choices=("float32", "mixed")
    )
    convolution: str | None = _option(str, "Default: spectral on a CPU, else direct.", choices=("spectral", "direct"))
    batch_size: int | None = _option(int, "The most windows that the language model takes at once on a device.")
    model_shards: int | None = _option(int, "Devices that share one copy of the model. Default: as few as fit.")
    data_megabytes: int | None = _option(int, "Attention held on a device in training; more than this is streamed.")
    devices: str | None = _option(str, "For plan: the GPUs to plan for, such as 8x80GB. Default: this machine.")
    coordinator: str | None = _option(str, "HOST:PORT of process 0, for several processes outside Slurm.")
    processes: int | None = _option(int, "With coordinator: how many processes there are.")
    process_index: int | None = _option(int, "With coordinator: which of them this is.", least=0)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if option.many:
                values = () if value is None else value if isinstance(value, list | tuple) else (value,)
                if option.kind is int:
                    values = [part for one in values for part in (one.split(",") if isinstance(one, str) else (one,))]
                value = tuple(dict.fromkeys(_checked(name, option, one) for one in values))
            elif value is not None:
                value = _checked(name, option, value)
            object.__setattr__(self, name, value)
        if len({self.coordinator is None, self.processes is None, self.process_index is None}) > 1:
            raise UserError("coordinator, processes and process_index go together: give all three or none")
        if self.processes and self.process_index is not None and self.process_index >= self.processes:
            raise UserError(f"process_index must be less than processes ({self.processes})")

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> Self:
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                if len(text := file.read(_LONGEST_CONFIG + 1)) > _LONGEST_CONFIG:
                    raise UserError(f"{path} is too long for a config: over {_LONGEST_CONFIG:,} characters")
            values = tomllib.loads(text)
        except OSError as error:
            raise UserError(f"cannot read the config {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid TOML: {error}") from error
        for name in values.keys() - OPTIONS.keys():
            close = difflib.get_close_matches(name.lower(), OPTIONS, n=1)
            raise UserError(f"{path}: unknown key {name!r}" + (f"; did you mean {close[0]}?" if close else ""))
        return cls(**values | overrides)

    def given(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value not in (None, ())}


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Config)}


def _checked(name: str, option: Option, value: Any) -> Any:
    if option.kind is bool:
        if not isinstance(value, bool):
            raise UserError(f"{name} must be true or false, not {value!r:.60}")
        return value
    if option.kind is int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = -1
        if isinstance(value, bool) or not option.least <= number < 2**31:
            raise UserError(f"{name} must be a whole number from {option.least} to 2^31 - 1, not {value!r:.60}")
        return number
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UserError(f"{name} must be text that is not empty, not {value!r:.60}")
    if option.choices and value not in option.choices:
        raise UserError(f"{name} must be one of {', '.join(option.choices)}, not {value!r:.60}")
    return value


def cache_folder() -> Path:
    """For compiled programs and fetched data sets."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memojax"
