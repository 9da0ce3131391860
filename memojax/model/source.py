"""Where a model's files are: a folder, or one commit of a Hub repository."""

import dataclasses
import functools
import json
from pathlib import Path

from memojax.errors import UserError, first_line
from memojax.model.architecture import Architecture, read_architecture
from memojax.model.checkpoint import Checkpoint
from memojax.model.tokenizer import Tokenizer

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER = "adapter_config.json"
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    folder: Path
    commit: str | None = None  # None for a local folder
    tokenizer_name: str | None = None  # a Hub id or folder whose tokenizer takes the place of the model's own

    @functools.cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.folder, self.name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """This is None if the model comes without a tokenizer and the user named none."""
        if self.tokenizer_name:
            return _find_tokenizer(self.tokenizer_name)
        vocabulary = self._find("tokenizer.json") or self._find("tokenizer.model")
        if not (vocabulary or (self._find("vocab.json") and self._find("merges.txt"))):
            return None
        for filename in _TOKENIZER_SETTINGS:
            self._find(filename)
        return Tokenizer(self.folder, self.name)

    @property
    def lead(self) -> tuple[int, ...]:
        """The ids that the model's tokenizer puts before a text. There are none if the model has no tokenizer."""
        return self.tokenizer.lead if self.tokenizer else ()

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{self.name} has no tokenizer, which is needed to {purpose}; name one with --tokenizer")
        return self.tokenizer

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        # Weights beside an adapter are those of the model before it was tuned.
        _refuse_adapter(self.name, self._find(_ADAPTER) is not None)
        path = next(filter(None, map(self._find, _WEIGHT_FILES)), None)
        if path is None:
            raise UserError(f"{self.name} has no model.safetensors or pytorch_model.bin{self._offline_hint}")
        if path.suffix != ".json":
            return [path]
        try:
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise UserError(f"{self.name}: cannot read {path.name}: {error}") from error
        for shard in shards:
            if Path(shard).name != shard or not self._find(shard):
                raise UserError(f"{self.name}: the shard {shard} is missing{self._offline_hint}")
        return [self.folder / shard for shard in shards]

    @functools.cached_property
    def digest(self) -> str:
        """The weights' SHA-256."""
        return Checkpoint(self.weight_files).digest()

    @property
    def _offline_hint(self) -> str:
        return f"; if you are offline, first run `memojax fetch --model={self.name}` online" if self.commit else ""

    def _find(self, filename: str) -> Path | None:
        if self.commit:
            return _download(self.name, filename, self.commit)
        return self.folder / filename if (self.folder / filename).is_file() else None


def find_model(name: str, commit: str | None = None, tokenizer: str | None = None) -> Source:
    """Finds a folder, or a Hub id with an optional @revision, without downloading anything large yet.

    `commit` pins a Hub model. `tokenizer` names another folder or Hub id to take the tokenizer from.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            _refuse_adapter(name, (folder / _ADAPTER).is_file())
            raise UserError(f"{name} is not a model folder: it has no config.json")
        return Source(name, folder.resolve(), tokenizer_name=tokenizer)
    if name.startswith(("/", ".", "~")):
        raise UserError(f"unknown model {name}: there is no such folder")
    config = _download(name, "config.json", commit or name.partition("@")[2] or None)
    if config is None:
        _refuse_adapter(name, _download(name, _ADAPTER, name.partition("@")[2] or None) is not None)
        raise UserError(
            f"unknown model {name}: it is not a folder, not in the cache and not reachable on the Hub; "
            f"to work offline, first run `memojax fetch --model={name}` online"
        )
    return Source(name, config.parent, config.parent.name, tokenizer)


def _find_tokenizer(name: str) -> Tokenizer:
    source = None
    if (folder := Path(name).expanduser()).is_dir():
        source = Source(name, folder.resolve())
    elif not name.startswith(("/", ".", "~")):
        revision = name.partition("@")[2] or None
        files = (_download(name, file, revision) for file in ("config.json", "tokenizer_config.json", "tokenizer.json"))
        if found := next(filter(None, files), None):
            source = Source(name, found.parent, found.parent.name)
    if source is None or source.tokenizer is None:
        raise UserError(f"tokenizer: {name} is not a folder or a reachable Hub id that holds a tokenizer")
    return source.tokenizer


def _refuse_adapter(name: str, is_adapter: bool) -> None:
    if is_adapter:
        raise UserError(
            f"{name} holds an adapter that is not merged into a model; merge it with "
            "peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(MERGED), "
            "and save the tokenizer there too"
        )


def _download(name: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name.partition("@")[0], filename, revision=revision))
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise UserError(f"unknown model {name}: the Hub has no revision {revision!r} of it") from error
    except errors.GatedRepoError as error:
        raise UserError(f"{name} is gated: accept its terms on the Hub and run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(f"unknown model {name}: it is neither a folder nor a model on the Hub") from error
    except Exception as error:  # A broken connection raises the errors of whichever HTTP library the Hub's uses.
        raise UserError(f"cannot download {filename} of {name}: {first_line(error)}; run the command again") from error
