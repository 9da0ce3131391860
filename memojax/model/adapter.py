"""An adapter as peft saves it: which modules it changes and, if it is a LoRA adapter, how."""

import collections
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from memojax.errors import UserError
from memojax.model.architecture import Unsupported
from memojax.model.checkpoint import Checkpoint
from memojax.model.naming import HEADS, unwrapped

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With the tensors, these settings decide the merged model.
MERGE_SETTINGS = ("modules_to_save", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "trainable_token_indices")
# peft gains settings often, so we merge only with those that we implement or know to concern training alone.
_KNOWN_SETTINGS = {
    *MERGE_SETTINGS,
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "rank_pattern",
    "fan_in_fan_out",
    "bias",
    "lora_bias",
    "ensure_weight_tying",
    "modules_to_tie",
    "target_modules_to_tie",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "merge_weights",
    "init_lora_weights",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
}
# Other ways to start an adapter, such as PiSSA, change the base model too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_MERGE_ADVICE = (
    "merge it with peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(MERGED) "
    "if peft can, save the tokenizer there too, and give that folder as the model"
)
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "word_embeddings", "embeddings")
_MATRICES_TO_COMPARE = 16
_CLEAR_DISTANCE = 0.4
_NEARLY_ALL = 0.75

# A tensor's name is its module's path and one of these endings, which says what part the tensor plays. The first that
# fits counts. A "base" tensor replaces the base model's, and a "saved" one belongs to a trained copy of the module.
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "base weight",
    "base_layer.weight": "base weight",
    "base_layer.bias": "base bias",
    "original_module.weight": "base weight",
    "original_module.bias": "base bias",
    "modules_to_save.weight": "saved weight",
    "modules_to_save.bias": "saved bias",
    "weight": "base weight",
    "bias": "base bias",
}


class Update(NamedTuple):
    """What turns a matrix [output, input] into `gain * (matrix + up @ down)`. Its rank is 0 if nothing changes."""

    down: np.ndarray
    up: np.ndarray
    gain: np.ndarray


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Reads adapter_config.json, and refuses an adapter that no backend can run."""
    try:
        settings = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{name}: {CONFIG} is not a JSON object: {error}") from error
    if not settings.get("peft_type"):
        raise UserError(f"{name} is an adapter that peft did not save; have its own trainer merge it into its base")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise UserError(f"{name} has task_type={settings['task_type']!r}, and only CAUSAL_LM adapters write text")
    return settings


def require_mergeable(settings: dict[str, Any]) -> None:
    """Raises `Unsupported` unless the settings are those of a LoRA adapter that we can add to its base's weights."""
    if settings["peft_type"] != "LORA":
        reason = f"the adapter is of type {settings['peft_type']}, which cannot be merged as LoRA is"
        raise Unsupported(reason, _MERGE_ADVICE)
    for key, value in settings.items():
        is_unknown = value and key not in _KNOWN_SETTINGS and not key.startswith("unsloth_")
        if is_unknown or (key == "init_lora_weights" and value not in _PLAIN_STARTS):
            raise Unsupported(f"the adapter's setting {key}={value!r:.60} is not implemented", _MERGE_ADVICE)


class Adapter:
    """An adapter's settings and tensors. A module's *path* is its dotted name in the PyTorch model."""

    def __init__(self, name: str, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.name = name
        self.settings = settings
        self.checkpoint = checkpoint
        # For each module's path, this has the stored name of the tensor in each role.
        self.modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
        copied_modules = settings.get("modules_to_save") or ()
        for stored, tensor in checkpoint.tensors.items():
            bare = unwrapped(stored)
            if bare is None:
                continue
            if 0 in tensor.shape:
                raise UserError(
                    f"{name}: the adapter's tensor {stored} is empty, as happens when DeepSpeed's ZeRO-3 saves without "
                    "gathering the weights; save it again with stage3_gather_16bit_weights_on_model_save"
                )
            ending = next((ending for ending in _ROLES if bare.endswith(f".{ending}")), "")
            path = bare.removeprefix("base_model.model.").removesuffix(f".{ending}")
            role = _ROLES.get(ending, "unknown")
            if ending in ("weight", "bias") and any(f"{module}." in f"{path}." for module in copied_modules):
                role = f"saved {ending}"
            self.modules[path][role] = stored
        if not self.modules:
            raise UserError(f"{name}: the adapter has no tensors for a text model, so it would change nothing")
        # These are the paths of the two tables, as far as the adapter changes them.
        self.tables = {"embedding": self._path_ending_in(_EMBEDDINGS), "unembedding": self._path_ending_in(HEADS)}

    def _path_ending_in(self, names: tuple[str, ...]) -> str | None:
        return next((path for path in self.modules if path.rpartition(".")[2] in names), None)

    @property
    def vocab(self) -> int | None:
        """The length of the adapter's own tables, which it has if tokens were added."""
        for path in filter(None, self.tables.values()):
            stored = self.modules[path].get("saved weight") or self.modules[path].get("base weight")
            if stored:
                return self.checkpoint.tensors[stored].shape[0]
        return None

    def read(self, path: str | None, role: str) -> np.ndarray | None:
        """Returns the tensor that has this role in a module, in float32, or None if there is none."""
        stored = self.modules[path].get(role) if path else None
        return None if stored is None else self.checkpoint.read(stored).astype(np.float32)

    def scale(self, path: str) -> float:
        """Returns the factor on a module's update. Its tensors tell its rank, so `rank_pattern` is not needed."""
        rank = self.checkpoint.tensors[self.modules[path]["down"]].shape[0]
        alphas = self.settings.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({key})", path))
        try:
            alpha = next(matching, self.settings.get("lora_alpha", 8))
        except re.error as error:
            raise UserError(f"{self.name}: alpha_pattern has a key that is no regular expression: {error}") from error
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def update(self, path: str | None, shape: tuple[int, ...], matrix: Callable[[], np.ndarray]) -> Update:
        """Returns the update of a module's matrix [output, input]. Only DoRA's needs the matrix itself."""
        down, up, magnitude = (self.read(path, role) for role in ("down", "up", "magnitude"))
        outputs, inputs = shape[0], shape[-1]
        if path is None or (down is None and up is None):
            return Update(np.zeros((0, inputs), np.float32), np.zeros((outputs, 0), np.float32), np.ones(outputs, "f"))
        if down is None or up is None or (self.settings.get("use_dora") and magnitude is None):
            raise UserError(f"{self.name}: the adapter lacks one of the tensors for {path}")
        fits = (up.shape, down.shape) == ((outputs, len(down)), (len(down), *shape[1:]))
        if not fits or (magnitude is not None and magnitude.size != outputs):
            raise self.misfit(path)
        up *= self.scale(path)
        gain = np.ones(outputs, np.float32)
        if magnitude is not None:  # DoRA keeps only the direction of each output's weights.
            merged = up @ down + matrix()
            gain[:] = magnitude.ravel() / np.sqrt(np.einsum("oi,oi->o", merged, merged, dtype=np.float64))
        return Update(down, up, gain)

    def updated(self, path: str | None, matrix: np.ndarray) -> np.ndarray:
        """Returns a module's float32 matrix [output, input] with the low-rank update, if it has one."""
        down, up, gain = self.update(path, matrix.shape, lambda: matrix)
        return (up @ down + matrix) * gain[:, None] if down.size else matrix

    def with_tokens(self, path: str | None, table: np.ndarray) -> np.ndarray:
        """Returns the table with the rows of the tokens that were trained one by one in the module at `path`."""
        rows = self.read(path, "tokens")
        if path is None or rows is None:
            return table
        ids: Any = self.settings.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            ids = next((own for key, own in ids.items() if path.endswith(key)), next(iter(ids.values())))
        if rows.shape != (len(ids), table.shape[1]) or max(ids) >= len(table):
            raise self.misfit(path)
        table = table.copy()
        table[ids] = rows
        return table

    def misfit(self, path: str) -> UserError:
        return UserError(
            f"{self.name}: the shape of the adapter's {path} does not fit its base model; "
            "name the model that it was trained on with --base_model"
        )

    def is_merged_into(self, weights: Checkpoint) -> bool | None:
        """Tells whether the adapter's update is already part of the weights, or returns None if that stays open.

        A matrix that is projected on its update gives about 1 if that was added to it, and about 0 if not. A small
        update may give anything by chance, so nearly all matrices must agree. The first few tell as much as all.
        """
        paths = [path for path, roles in self.modules.items() if "lora_A" in roles.get("down", "")]
        projections = []
        for path in paths[:_MATRICES_TO_COMPARE]:
            matrix = weights.read(_weight_of(path, weights)).astype(np.float64)
            if self.settings.get("fan_in_fan_out"):
                matrix = matrix.T
            if matrix.ndim == 2:  # Quantized weights are read as flat bytes.
                update = self.updated(path, matrix) - matrix
                projections.append(np.vdot(matrix, update) / (np.vdot(update, update) or 1))
        for answer in (False, True):
            if projections and np.mean(np.abs(np.subtract(projections, answer)) < _CLEAR_DISTANCE) >= _NEARLY_ALL:
                return answer
        return None


def _weight_of(path: str, weights: Checkpoint) -> str:
    """Returns the stored name of a module's weight, whatever stands before the model's body in either name."""
    words = f"{path}.weight".split(".")
    endings = ("." + ".".join(words[start:]) for start in range(len(words)))
    return next(name for ending in endings for name in weights.tensors if f".{unwrapped(name)}".endswith(ending))
