"""run.json as typed records, and the step that brings an older one up to date."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3


def stored_as(key: str, **settings: Any) -> Any:
    """Declares a field whose key in the file is not its name. The key "*" takes all keys that no other field has."""
    return dataclasses.field(metadata={"key": key}, **settings)


def _key(field: dataclasses.Field) -> str:
    return field.metadata.get("key", field.name)


def dump(value: Any) -> Any:
    """Returns a record as plain JSON values. An optional field that is None is left out."""
    if dataclasses.is_dataclass(value):
        plain = {}
        for field in dataclasses.fields(value):
            part = getattr(value, field.name)
            if part is not None or field.default is not None:
                plain[_key(field)] = dump(part)
        other_keys = plain.pop("*", {})
        return plain | other_keys
    if isinstance(value, Mapping):
        return {key: dump(part) for key, part in value.items()}
    return list(map(dump, value)) if isinstance(value, list | tuple) else value


def load(kind: Any, value: Any) -> Any:
    """Reverses `dump`, for a value of the type `kind`."""
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if value is None:
        return None
    if origin is types.UnionType:
        return load(parts[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {_key(field): field for field in dataclasses.fields(kind)}
        value = value | {"*": {key: part for key, part in value.items() if key not in fields}}
        return kind(**{field.name: load(field.type, value[key]) for key, field in fields.items() if key in value})
    if origin is dict:
        return {key: load(parts[1], part) for key, part in value.items()}
    return origin(load(parts[0], part) for part in value) if origin in (list, tuple) else value


@dataclasses.dataclass
class AdapterRecord:
    sha256: str
    base: str
    base_commit: str | None
    base_sha256: str


@dataclasses.dataclass
class ModelRecord:
    id: str
    commit: str | None
    weights_sha256: str
    tokenizer_sha256: str | None
    architecture: dict[str, Any]
    layers: int
    file_signature: str | None
    facts: dict[str, Any] = stored_as("*")  # Each `Stage` reads and writes its own.
    adapter: AdapterRecord | None = None  # With one, `weights_sha256` stands for it and its base together.

    @property
    def own_sha256(self) -> str:
        """The digest of the model's own weights, without those of an adapter's base."""
        return self.adapter.sha256 if self.adapter else self.weights_sha256

    def is_same(self, other: "ModelRecord") -> bool:
        """Tells whether the weights are the same, and those fields of the architecture that both records have."""
        ours, theirs = self.architecture, other.architecture
        return self.weights_sha256 == other.weights_sha256 and all(ours[n] == theirs[n] for n in ours.keys() & theirs)


@dataclasses.dataclass
class RunRecord:
    format_version: int = FORMAT_VERSION
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # the options that jobs have run with
    later: dict[str, Any] = dataclasses.field(default_factory=dict)  # options given for stages that are still to come
    frozen: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # each stage's options
    models: dict[str, ModelRecord] = dataclasses.field(default_factory=dict)
    outputs: dict[str, str] = dataclasses.field(default_factory=dict)  # a digest of what each derived file came from
    gate: dict[str, Any] | None = None  # what the last scan was asked to decide
    secret_patterns: int | None = None  # how many the folder keeps in a file of their own, as they may spell secrets
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    libraries: dict[str, str | None] = dataclasses.field(default_factory=dict)
    devices: dict[str, Any] = dataclasses.field(default_factory=dict)


def upgraded(stored: dict[str, Any]) -> RunRecord:
    """Brings the record of an older format up to date.

    Format 1 had only windows of 32 + 32 tokens, audited by the first rules, and had a key for each repeat's skipped
    taxonomies. Format 2 kept one way of sampling for all its audits.
    """
    record: RunRecord = load(RunRecord, stored)
    config = record.config
    if record.format_version == 1 and "label" in record.frozen:
        record.frozen["label"] |= {"prefix_length": 32, "suffix_length": 32}
    for model in record.models.values():
        audit = model.facts.get("audit", {})
        audit.setdefault("rules", 1)
        if record.format_version == 2 and "attempts" in config:
            audit["sampled"] = {name: config[name] for name in ("temperature", "top_k", "attempts")}
        for key in list(model.facts):
            _, is_repeat, repeat = key.partition("skipped_in_repeat_")
            if is_repeat:
                model.facts.setdefault("skipped_in_repeats", {})[repeat] = model.facts.pop(key)
    record.format_version = FORMAT_VERSION
    return record
