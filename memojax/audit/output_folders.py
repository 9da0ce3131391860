"""Finds the models in a trainer's output folder, and the weights there that cannot be read as a model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memojax.model.source import CHECKPOINT_NAME
from memojax.runs.models import step_of

_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|npz)$")
_NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|rng_state|scaler|random_states|recipe_state")
# Inside a model's own folder, these hold the same weights again: as they were released, or for a trainer to go on from.
_COPIES = re.compile(r"original|onnx|openvino|coreml|metal|global_step\d+|(pytorch_model_fsdp|optimizer)(_\d+)?")


class FoundModels(NamedTuple):
    models: list[str]  # the checkpoints in order, any other models, and then the one at the top
    unreadable: list[Path]


def contents(id_: str) -> FoundModels:
    """Finds the models in and below the folder that `id_` names. Any other id stands for itself."""
    top = Path(id_).expanduser()
    folders = sorted(_folders(top, set()), key=_training_order) if top.is_dir() else []
    models = [str(folder) for folder in folders if folder != top and _is_model(folder)]
    if _is_model(top) or not models:
        models.append(id_)
    return FoundModels(models, [path for folder in folders for path in _unreadable(folder)])


def _folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields the folder and those below it, without hidden ones, copies of a model, and memojax's own results."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for inner in filter(Path.is_dir, folder.iterdir()):
        is_copy = _COPIES.fullmatch(inner.name) and _is_model(folder)
        if not (inner.name.startswith(".") or is_copy or (inner / ".memojax").exists()):
            yield from _folders(inner, seen)


def _unreadable(folder: Path) -> list[Path]:
    """Returns the folder if it looks like a model and is none, or else those of its files that are other models."""
    paths = list(folder.iterdir())
    weights = [path for path in paths if _WEIGHTS.search(path.name) and not _NOT_WEIGHTS.search(path.name)]
    if not _is_model(folder):
        is_empty_checkpoint = step_of(folder.name) is not None and not any(map(Path.is_dir, paths))
        return [folder] if weights or is_empty_checkpoint else []
    is_adapter = (folder / "adapter_config.json").is_file()
    return [
        path
        for path in weights
        if (CHECKPOINT_NAME.search(path.name) and "fsdp" not in path.name)
        or ("adapter" in path.name and not is_adapter)
    ]


def _is_model(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and (any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin")))


def _training_order(folder: Path) -> tuple:
    """Sorts checkpoints first, then epochs, and then all else. Numbers in names sort by their values."""
    words = [int(word) if word.isdecimal() else word for word in re.split(r"(\d+)", str(folder))]
    return step_of(folder.name) is None, "epoch" not in folder.name, words
