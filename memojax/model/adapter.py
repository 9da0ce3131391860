"""A LoRA adapter as peft saves it: which modules it changes, and how."""

import collections
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from memojax.errors import UserError
from memojax.model import refusals
from memojax.model.checkpoint import Checkpoint
from memojax.model.families.common import Layout
from memojax.model.naming import HEADS, unwrapped

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With the tensors, these settings decide the merged model.
MERGE_SETTINGS = ("modules_to_save", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "trainable_token_indices")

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


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{name}: {CONFIG} is not a JSON object: {error}") from error
    refusals.check_adapter(name, settings)
    return settings


class Adapter:
    def __init__(self, name: str, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        self.name, self.settings, self._checkpoint = name, settings, checkpoint
        # For each module's path, this has the stored name of the tensor in each role.
        self.modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
        copies = settings.get("modules_to_save") or ()
        for stored in sorted(checkpoint.names):
            if (bare := unwrapped(stored)) is None:
                continue
            if (ending := next((ending for ending in _ROLES if bare.endswith(f".{ending}")), None)) is None:
                raise self.unexplained(stored)
            if 0 in checkpoint.shape(stored):
                raise UserError(
                    f"{name}: the adapter's tensor {stored} is empty, as happens when DeepSpeed's ZeRO-3 saves without "
                    "gathering the weights; save it again with stage3_gather_16bit_weights_on_model_save"
                )
            path, role = bare.removeprefix("base_model.model.").removesuffix(f".{ending}"), _ROLES[ending]
            if ending in ("weight", "bias") and any(f"{copy}." in f"{path}." for copy in copies):
                role = f"saved {ending}"
            self.modules[path][role] = stored
        if not self.modules:
            raise UserError(f"{name}: the adapter has no tensors for a text model, so it would change nothing")

    def unexplained(self, stored: str) -> UserError:
        return UserError(f"{self.name}: the adapter has a tensor that its base model does not explain: {stored}")

    def table(self, layout: Layout, ours: str) -> str | None:
        """Returns the path of the "embedding" or the "unembedding", if the adapter changes it."""
        names = (layout.outer["embedding"],) if ours == "embedding" else HEADS
        return next((path for path in self.modules if path.rpartition(".")[2] in names), None)

    def vocab(self, layout: Layout) -> int | None:
        """Returns the length of the adapter's own tables, which it has if tokens were added."""
        tables = [self.modules[path] for ours in ("embedding", "unembedding") if (path := self.table(layout, ours))]
        stored = (roles[role] for roles in tables for role in ("saved weight", "base weight") if role in roles)
        return next((self._checkpoint.shape(name)[0] for name in stored), None)

    def read(self, path: str | None, role: str) -> np.ndarray | None:
        stored = self.modules[path].get(role) if path else None
        return None if stored is None else self._checkpoint.read(stored).astype(np.float32)

    def scale(self, path: str) -> float:
        """Returns the factor on a module's update. Its tensors tell its rank, so `rank_pattern` is not needed."""
        rank, alphas = self._checkpoint.shape(self.modules[path]["down"])[0], self.settings.get("alpha_pattern") or {}
        try:
            key = next((key for key in alphas if re.fullmatch(rf"(.*\.)?({key})", path)), None)
        except re.error as error:
            raise UserError(f"{self.name}: alpha_pattern has a key that is no regular expression: {error}") from error
        alpha = self.settings.get("lora_alpha", 8) if key is None else alphas[key]
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def updated(self, path: str, matrix: np.ndarray) -> np.ndarray:
        """Returns a module's float32 matrix [output, input] with the low-rank update, if it has one."""
        down, up, magnitude = (self.read(path, role) for role in ("down", "up", "magnitude"))
        if down is None and up is None:
            return matrix
        if down is None or up is None or (self.settings.get("use_dora") and magnitude is None):
            raise UserError(f"{self.name}: the adapter lacks one of the tensors for {path}")
        fits = (up.shape, down.shape) == ((len(matrix), len(down)), (len(down), matrix.shape[1]))
        if not fits or (magnitude is not None and magnitude.size != len(matrix)):
            raise self.misfit(path)
        merged = (self.scale(path) * up) @ down
        merged += matrix
        if magnitude is not None:  # DoRA keeps only the direction of each output's weights.
            merged *= (magnitude.ravel() / np.sqrt(np.einsum("oi,oi->o", merged, merged, dtype=np.float64)))[:, None]
        return merged

    def with_tokens(self, path: str | None, table: np.ndarray) -> np.ndarray:
        """Returns the table with the rows of the tokens that were trained one by one in the module at `path`."""
        if path is None or (rows := self.read(path, "tokens")) is None:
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
