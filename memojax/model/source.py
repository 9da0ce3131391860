"""What a model's name stands for: its config, its weights, its tokenizer and, for an adapter, its base."""

import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any, cast

from memojax.errors import UserError
from memojax.model import adapter
from memojax.model.architecture import (
    STORED_KEYS,
    Architecture,
    ModelOutline,
    Unsupported,
    load_text_config,
    read_architecture,
    read_outline,
)
from memojax.model.checkpoint import Checkpoint
from memojax.model.location import PATH_STARTS, Location
from memojax.model.tokenizer import Tokenizer

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
# A trainer gives such names to the folders in which it saves a model.
CHECKPOINT_NAME = re.compile(r"checkpoint|ckpt|epoch|step|final|last|best|merged|fsdp", re.IGNORECASE)

# Each file with its size and the time of its last change. Equal stamps mean equal weights, without reading them.
Stamp = tuple[tuple[Path, int, int], ...]


@dataclasses.dataclass(frozen=True)
class Source(Location):
    """A model or an adapter, and all that can be known of it without loading it."""

    tokenizer_name: str | None = None  # a Hub id or folder whose tokenizer takes the place of the model's own
    base: "Source | None" = None  # If this is an adapter, it is the model that the adapter changes.

    @property
    def refusal(self) -> str | None:
        """Why our decoder cannot run the model, as a short clause, or None if it can. Only configs are read."""
        return self._unsupported.reason if self._unsupported else None

    @functools.cached_property
    def architecture(self) -> Architecture:
        """What our decoder needs to know. Asking for it refuses a model that the decoder cannot run."""
        if self._unsupported:
            raise Unsupported(f"{self.name}: {self.refusal}", self._unsupported.advice)
        return cast(Architecture, self._outline)

    @functools.cached_property
    def _unsupported(self) -> Unsupported | None:
        if self.base and self.base._unsupported:
            reason = f"in the adapter's base, which --base_model can replace, {self.base.refusal}"
            return Unsupported(reason, self.base._unsupported.advice)
        try:
            if self.base:
                adapter.require_mergeable(self.adapter_settings)
            else:
                read_architecture(self.folder, self.name)
        except Unsupported as error:
            return error
        return None

    @functools.cached_property
    def _outline(self) -> ModelOutline:
        """This is an `Architecture` if our decoder can run the model."""
        if self.base:
            base = self.base._outline
            # Only the adapter's tensors tell whether tokens were added. A learned prompt takes up some of the context.
            context = base.context - (self.adapter_settings.get("num_virtual_tokens") or 0)
            vocab = self.adapter.vocab or base.vocab
            return dataclasses.replace(base, vocab=vocab, context=context, weight_type="float32")
        if self.refusal:
            return read_outline(load_text_config(self.folder, self.name))
        return read_architecture(self.folder, self.name)

    @property
    def vocab_size(self) -> int:
        return self._outline.vocab

    @property
    def context_length(self) -> int:
        return self._outline.context

    @property
    def num_layers(self) -> int:
        return self._outline.layers

    @property
    def config_end_ids(self) -> tuple[int, ...]:
        """The ids that end a text by the model's config."""
        return self._outline.end_of_text

    @property
    def description(self) -> dict[str, Any]:
        """The settings that decide what the weights compute, as run.json stores them."""
        described = {STORED_KEYS.get(name, name): value for name, value in vars(self._outline).items()}
        if self.refusal:  # transformers may act on any setting.
            described["settings_sha256"] = _sha256(repr(self._settings))
        return described

    @property
    def _settings(self) -> tuple:
        """What the backend reads of the model's config, and the adapter's settings if it is one."""
        config = ((self.base or self).folder / "config.json").read_bytes() if self.refusal else self.architecture
        return config, self.adapter_settings if self.base else None

    @functools.cached_property
    def adapter(self) -> adapter.Adapter:
        """Only a source that has a `base` has this."""
        return adapter.Adapter(self.name, self.adapter_settings, Checkpoint(self._own_files))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """This is None if the model comes without a tokenizer and the user named none."""
        if self.tokenizer_name:
            return _find_tokenizer(self.tokenizer_name)
        if self.find("tokenizer.json", "tokenizer.model") or (self.find("vocab.json") and self.find("merges.txt")):
            for filename in _TOKENIZER_SETTINGS:  # This downloads those that a Hub repository has.
                self.find(filename)
            return Tokenizer(self.folder, self.name)
        # A Trainer may save the tokenizer only once, in the folder above its checkpoints.
        is_checkpoint = not self.commit and CHECKPOINT_NAME.search(self.folder.name)
        above = Source(self.name, self.folder.parent).tokenizer if is_checkpoint else None
        return above or (self.base.tokenizer if self.base else None)

    @property
    def bos_ids(self) -> tuple[int, ...]:
        """The ids that the model's tokenizer puts before a text. There are none if the model has no tokenizer."""
        return self.tokenizer.bos_ids if self.tokenizer else ()

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The ids that end a text: first the tokenizer's, which trainers add, and then those of the config."""
        own = self.tokenizer.end_id if self.tokenizer else None
        return self.config_end_ids if own is None else (own, *self.config_end_ids)

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        """Returns the tokenizer, or tells the user for which purpose one is needed."""
        if self.tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer, which is needed to {purpose}; name one with --tokenizer")
        return self.tokenizer

    @property
    def weight_files(self) -> list[Path]:
        """All the files that loading reads. They are downloaded now, unless the model's config is damaged."""
        _ = self._outline
        return [*(self.base.weight_files if self.base else ()), *self._own_files]

    @functools.cached_property
    def stamp(self) -> Stamp:
        return tuple((path, path.stat().st_size, path.stat().st_ctime_ns) for path in self.weight_files)

    @functools.cached_property
    def digest(self) -> str:
        """The weights' SHA-256. For an adapter, it stands for the adapter and its base together."""
        if self.base is None:
            return _digest(self.stamp)
        return _sha256(f"{self.base.digest} {self.adapter_digest}")

    @functools.cached_property
    def adapter_digest(self) -> str | None:
        """The SHA-256 of an adapter's tensors and of the settings that say how they are merged."""
        if self.base is None:
            return None
        settings = [self.adapter_settings.get(key) or None for key in adapter.MERGE_SETTINGS]
        settings[0] = sorted(settings[0] or ())  # peft writes `modules_to_save` in no fixed order.
        return _sha256(json.dumps([Checkpoint(self._own_files).digest(), settings]))

    @property
    def fingerprint(self) -> str:
        """Changes whenever the weights, the config or the tokenizer may have, wherever each of them lies."""
        parts = self.stamp, *self._settings, self.tokenizer and self.tokenizer.digest
        return _sha256(repr(parts))

    @property
    def is_adapter(self) -> bool:
        """It has no `base` all the same, if the weights beside it have it merged in."""
        return self.find(adapter.CONFIG) is not None

    @property
    def weights_beside(self) -> "Source | None":
        """The full model that stands in an adapter's own folder, if there is one. A Hub repository is not searched."""
        is_there = not self.commit and self.find("config.json") and self.find(*_WEIGHT_FILES)
        return dataclasses.replace(self, base=None) if is_there else None

    def has_merged(self, full: "Source") -> bool | None:
        """Tells whether this adapter is already part of the weights of `full`, or returns None if nothing shows it."""
        is_merged = self.adapter.is_merged_into(Checkpoint(full.weight_files))
        # peft always writes `inference_mode`. torchtune does not, and it saves merged weights beside their adapter.
        if is_merged is None and "inference_mode" not in self.adapter_settings:
            return True
        return is_merged

    @functools.cached_property
    def adapter_settings(self) -> dict[str, Any]:
        return adapter.read_settings(self.folder, self.name)

    @functools.cached_property
    def _own_files(self) -> list[Path]:
        """The files of weights, without those of an adapter's base."""
        return self.find_weights(adapter.WEIGHT_FILES if self.base else _WEIGHT_FILES)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _digest(stamp: Stamp) -> str:
    """Returns the hash of the weights in some files. Many adapters may share a base, which is then read once."""
    return Checkpoint([path for path, _, _ in stamp]).digest()


def find_model(
    name: str,
    commit: str | None = None,
    tokenizer: str | None = None,
    base_model: str | None = None,
    base_commit: str | None = None,
) -> Source:
    """Finds a model or an adapter, as a folder or a Hub id with an optional @revision. No weights are downloaded.

    `commit` pins a Hub model. `tokenizer` names another folder or Hub id to take the tokenizer from. `base_model`
    replaces the base that an adapter's config names, and `base_commit` pins the base. A full model uses neither.
    """
    source = dataclasses.replace(_locate_model(name, commit), tokenizer_name=tokenizer)
    if not source.is_adapter:
        return source
    beside = source.weights_beside
    try:
        base = _find_base(source, base_model, base_commit)
    except UserError:
        if base_model or not beside:
            raise
        base = None
    if not beside or (base and base.folder != source.folder):
        return dataclasses.replace(source, base=base)
    # The weights in the adapter's own folder are the only base that it could have.
    adapted = dataclasses.replace(source, base=beside)
    is_merged = adapted.has_merged(beside)
    if is_merged is None and base is None:
        raise UserError(
            f"{name} holds an adapter and full weights, which may or may not have it merged in. If they do, move "
            "the adapter's files away; if not, name their folder with --base_model"
        )
    return beside if is_merged else adapted


def _find_base(source: Source, base_model: str | None, base_commit: str | None) -> Source:
    """Finds the model that an adapter changes: the user's `base_model`, or else the one that its config names."""
    settings = source.adapter_settings
    base_name = base_model or settings.get("base_model_name_or_path")
    if not isinstance(base_name, str) or not base_name:
        raise UserError(f"{source.name} is an adapter that does not name its base model; name it with --base_model")
    if not base_model and settings.get("revision") and not Path(base_name).expanduser().is_dir():
        base_name += f"@{settings['revision']}"
    try:
        base = _locate_model(base_name, base_commit)
        if not base.find("config.json") or (base.is_adapter and base.folder != source.folder):
            raise UserError(f"{base_name} is an adapter itself, and must first be merged into its own base")
        _ = base._outline
    except UserError as error:
        raise UserError(
            f"{source.name} is an adapter whose base model cannot be used; name a full model "
            f"with --base_model ({error})"
        ) from error
    return base


def _locate_model(name: str, commit: str | None) -> Source:
    """Finds the folder or the Hub commit that has a model's or an adapter's config."""
    folder = Path(name).expanduser()
    if folder.suffix == ".gguf" or (any(folder.glob("*.gguf")) and not any(folder.glob("*.json"))):
        raise UserError(f"{name} is in the GGUF format, which is not supported; use the model that it was made from")
    configs = ("config.json", adapter.CONFIG)
    source = Source.locate(name, commit, configs)
    if source is None and name.startswith(PATH_STARTS):
        raise UserError(f"unknown model {name}: there is no such folder")
    if source is None:
        raise UserError(
            f"unknown model {name}: it is not a folder, not in the cache and not reachable on the Hub with a "
            f"config.json; to work offline, first run `memojax fetch --model={name}` online"
        )
    if not source.commit and not source.find(*configs):
        raise UserError(f"{name} is not a model folder: it has no config.json")
    return source


def _find_tokenizer(name: str) -> Tokenizer:
    source = Source.locate(name, None, ("config.json", "tokenizer_config.json", "tokenizer.json"))
    if source is None or source.tokenizer is None:
        raise UserError(f"tokenizer: {name} is not a folder or a reachable Hub id that holds a tokenizer")
    return source.tokenizer
