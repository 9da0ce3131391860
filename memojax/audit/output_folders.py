"""Finds the models in a trainer's output folder, and the weights there that cannot be read as a model."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memojax.model.source import CHECKPOINT_NAME
from memojax.runs.models import step_of

_DEPTH = 3
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|npz)$")
_NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|rng_state|scaler|random_states|recipe_state")


class Contents(NamedTuple):
    models: list[str]  # the checkpoints in order, any other models, and then the one at the top
    unreadable: list[Path]


def contents(id_: str) -> Contents:
    """Anything but a folder with models below it stands for itself."""
    top = Path(id_).expanduser()
    found = sorted(_folders_with_weights(top, _DEPTH), key=_order) if top.is_dir() else []
    models = [str(folder) for folder in found if _is_model(folder)]
    unreadable = [folder for folder in found if not _is_model(folder)]
    if not _is_model(top):
        return Contents(models or [id_], [*unreadable, top] if models and _has_weights(top) else unreadable)
    # A released model often comes with copies in other formats, such as Llama's folder `original`.
    checkpoints = [folder for folder in unreadable if CHECKPOINT_NAME.search(str(folder.relative_to(top)))]
    return Contents([*models, id_], checkpoints)


def _folders_with_weights(parent: Path, depth: int) -> Iterator[Path]:
    for folder in parent.iterdir():
        if folder.is_dir() and not folder.name.startswith("."):
            if _has_weights(folder):
                yield folder
            elif depth > 1:
                yield from _folders_with_weights(folder, depth - 1)


def _has_weights(folder: Path) -> bool:
    return any(_WEIGHTS.search(path.name) and not _NOT_WEIGHTS.search(path.name) for path in folder.iterdir())


def _is_model(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and any(itertools.chain(folder.glob("*.safetensors"), folder.glob("*model*.bin")))


def _order(folder: Path) -> tuple:
    """Numbers in names sort by their values."""
    words = [int(word) if word.isdecimal() else word for word in re.split(r"(\d+)", str(folder))]
    return step_of(folder.name) is None, "epoch" not in folder.name, words
