"""A model whose own tensors can be trained and saved: all of a full model's, or the factors of a LoRA adapter.

The decoder is built from those tensors inside each step, by the code that loads it. So they keep their own form.
"""

import abc
import collections
import copy
import functools
import json
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from safetensors.numpy import save_file

from memojax.backends.jax import weights
from memojax.backends.jax.sizing import matrix_type
from memojax.errors import UserError
from memojax.model import adapter
from memojax.model.adapter import Update
from memojax.model.architecture import Architecture
from memojax.model.checkpoint import Checkpoint
from memojax.model.decoder import Decoder
from memojax.model.layers import LoRA, Weight, dense_layers
from memojax.model.merging import Merged
from memojax.model.naming import Tensors, unwrapped
from memojax.model.source import Source

Parameters = dict[str, Any]  # float32 tensors, by their names in the checkpoint

_SETTINGS = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*")


class Trainable(abc.ABC):
    source: Source
    architecture: Architecture
    checkpoint: Checkpoint  # the tensors that are saved again
    names: dict[str, str]  # For each of those that is trained, this has its parameter's name. Tied tables share one.

    def load_frozen(self, precision: str, mesh: Mesh) -> Any:
        """Puts on the devices what is not trained."""
        return None

    @abc.abstractmethod
    def specs(self, frozen: Any) -> Decoder:
        """Says how each weight of the decoder is split over the devices."""

    @abc.abstractmethod
    def decoder(self, parameters: Parameters, frozen: Any) -> Decoder: ...

    @abc.abstractmethod
    def _save_settings(self, folder: Path) -> None: ...

    def read(self, name: str) -> np.ndarray:
        """Returns a parameter as it is stored, in float32."""
        return self.checkpoint.read(self._stored[name]).astype(np.float32)

    @functools.cached_property
    def _stored(self) -> dict[str, str]:
        return {name: stored for stored, name in self.names.items()}

    def as_saved(self, parameters: Parameters) -> Parameters:
        """Rounds the parameters to the digits of their stored types. Their gradients pass as if nothing was rounded."""

        def rounded(name: str, value: jax.Array) -> jax.Array:
            digits = jnp.finfo(self.checkpoint.tensors[self._stored[name]].dtype).nmant
            return value + jax.lax.stop_gradient(jax.lax.reduce_precision(value, 8, digits) - value)

        return {name: rounded(name, value) for name, value in parameters.items()}

    def save(self, parameters: Parameters, folder: Path) -> None:
        """Writes each file of weights again as safetensors, and copies the settings, the tokenizer and the template."""
        source = self.source
        assert source.tokenizer
        folder.mkdir()
        self._save_settings(folder)
        if not source.base or source.tokenizer.folder != source.base.folder:
            _copy(source.tokenizer.folder, _TOKENIZER_FILES + _TEMPLATE_FILES, folder)
        files = collections.defaultdict(list)
        for stored, tensor in self.checkpoint.tensors.items():
            files[tensor.path].append(stored)
        index: dict[str, str] = {}
        for original, names in files.items():
            path = folder / f"{original.stem.removeprefix('pytorch_')}.safetensors"
            save_file({stored: self._saved(stored, parameters) for stored in names}, path, {"format": "pt"})
            shutil.copymode(original, path)
            # A template that asks for the date is given the day of the weights, which is that of their training.
            os.utime(path, (original.stat().st_atime, original.stat().st_mtime))
            index |= dict.fromkeys(names, path.name)
        if not source.base and not (folder / "model.safetensors").exists():
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))

    def _saved(self, stored: str, parameters: Parameters) -> np.ndarray:
        value = parameters[self.names[stored]] if stored in self.names else self.checkpoint.read(stored)
        return value.astype(self.checkpoint.tensors[stored].dtype, "C")


class FullModel(Trainable):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.checkpoint = Checkpoint(source.weight_files)
        self._tensors = Tensors(source.name, source.architecture, self.checkpoint)
        self.architecture = self._tensors.architecture
        self.names = {stored: str(unwrapped(stored)) for stored in self.checkpoint.tensors if unwrapped(stored)}
        if self.architecture.tied:
            [head], [embedding] = (self._tensors.sources(table, None) for table in ("unembedding", "embedding"))
            self.names = {stored: embedding if name == head else name for stored, name in self.names.items()}

    def specs(self, frozen: Any) -> Decoder:
        return Decoder(self.architecture, lambda weight: weight.spec, stacked=True)

    def decoder(self, parameters: Parameters, frozen: Any) -> Decoder:
        tensors = copy.copy(self._tensors)
        tensors.read = parameters.__getitem__  # type: ignore[assignment]

        def make(weight: Weight) -> Any:
            if weight.layers is None:
                return weights.read_weight(tensors, weight, None, jnp)
            stack = jnp.stack([weights.read_weight(tensors, weight, layer, jnp) for layer in weight.layers])
            return stack.mT if weight.matrix and tensors.layout.inputs_first else stack

        return Decoder(self.architecture, make, stacked=True)

    def _save_settings(self, folder: Path) -> None:
        for path in filter(None, map(self.source.find, _SETTINGS)):
            shutil.copyfile(path, folder / path.name)


class AdaptedModel(Trainable):
    """Only the factors of the blocks' matrices are trained. Whatever else the adapter holds is saved as it is."""

    def __init__(self, source: Source) -> None:
        assert source.base
        self.source = source
        self.checkpoint = source.adapter.checkpoint
        self._base = Tensors(source.base.name, source.base.architecture, Checkpoint(source.base.weight_files))
        self._merged = Merged(self._base, source.adapter)
        self.architecture = self._merged.architecture
        kernels = [weight for weight in weights.describe(self.architecture) if weight.name.endswith(".kernel")]
        self._updates = {
            name: self._merged.update(name)
            for weight in kernels
            for layer in weight.layers or ()
            for name in self._merged.sources(weight.name, layer)
        }
        paths = (self._merged.path_of(name) for name, update in self._updates.items() if update.down.size)
        factors = [source.adapter.modules[str(path)][role] for path in paths for role in ("down", "up")]
        self.names = dict(zip(factors, factors, strict=True))
        if not factors or source.adapter_settings.get("use_dora"):
            raise UserError(
                f"{source.name} is a DoRA adapter or adapts no block, and repair trains only plain LoRA factors; "
                "merge it with peft's merge_and_unload, and scan and repair the merged model"
            )

    def load_frozen(self, precision: str, mesh: Mesh) -> Decoder:
        dtype = matrix_type(weights.stored_type(self._base), precision)
        base = weights.load(self._base, weights.describe(self._base.architecture), dtype, mesh)
        return weights.adapted(base, self._merged, mesh, merge=False)

    def specs(self, frozen: Decoder) -> Decoder:
        return jax.tree.map(lambda weight: weight.sharding.spec, frozen)

    def decoder(self, parameters: Parameters, frozen: Decoder) -> Decoder:
        own = self.source.adapter

        def update(name: str) -> Update:
            stored = self._updates[name]
            if not stored.down.size:
                return stored
            path = str(self._merged.path_of(name))
            down, up = (parameters[own.modules[path][role]] for role in ("down", "up"))
            return Update(down, up * own.scale(path), stored.gain)

        decoder = jax.tree.map(lambda weight: weight, frozen)
        for module, dense in dense_layers(decoder.blocks[0]).items():
            if dense.lora is not None:
                joined: Any = weights.read_updates(self._merged, module, update, jnp)
                dense.lora = LoRA(joined.down, joined.up)
        return decoder

    def _save_settings(self, folder: Path) -> None:
        """Names a local base by its whole path, which holds from the new folder too."""
        base = self.source.base
        assert base
        place = {} if base.commit else {"base_model_name_or_path": str(base.folder)}
        (folder / adapter.CONFIG).write_text(json.dumps(self.source.adapter_settings | place, indent=2))


def trainable(source: Source) -> Trainable:
    _ = source.architecture  # It refuses a model that our decoder cannot run.
    return AdaptedModel(source) if source.base else FullModel(source)


def _copy(origin: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for path in filter(Path.is_file, (path for pattern in patterns for path in origin.glob(pattern))):
        target = folder / path.relative_to(origin)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
