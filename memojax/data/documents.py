"""Decides what each file of a corpus is to the corpus, and yields its documents.

A file is read, or stops the job, or is passed over and named in the counts. Nothing is dropped in silence.
"""

import collections
import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from memojax.data import arrays, files, hub
from memojax.data.examples import Document, Example
from memojax.data.formats import SOURCE_CODE, Kind, Unreadable, identify, open_text, opening, shown, suffix
from memojax.data.leftovers import Gap
from memojax.data.listing import METADATA, Listing, find_files
from memojax.data.records import Reading, id_examples, id_of, read_examples, to_documents
from memojax.errors import UserError
from memojax.options import HUB_PREFIX

_PART = 1 << 20  # characters
_NAMES_SHOWN = 3
_FIRST_IDS = 1 << 16  # of a stream, in which chats are looked for
_STREAM_OF_CHATS = Gap("files hold rendered chats in one stream, and were tested only as plain text")
# These hold no text that a model could have been trained on. Any other binary file may, and so it stops the job.
_NO_TEXT = re.compile(
    r"\.(png|jpe?g|gif|bmp|tiff?|webp|avif|heic|ico|icns|psd|wav|mp[34]|flac|ogg|m4a|mov|avi|mkv|webm|[ot]tf|eot|woff2?"
    r"|py[cod]|[oa]|so(\.\d+)*|dll|dylib|exe|lib|obj|class|jar|whl|wasm|node|mo|safetensors)$",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"(package|package-lock|composer|deno|manifest|([jt]sconfig|.*[._-](config|schema)).*)\.json")
_DATASET_CARD = re.compile(r"---\s.*^(dataset_info|configs|task_categories|size_categories):", re.DOTALL | re.MULTILINE)
# A JSON or CSV file with a value this long holds documents, and not settings. Source code has longer settings.
_LONG_VALUE, _LONG_VALUE_IN_CODE = 80, 200


class _Role(enum.Enum):
    """The value is what the counts say of a file in that role, if they mention it."""

    DATA = enum.auto()
    TEXT = enum.auto()
    INDEX = enum.auto()
    SETTINGS = "JSON or CSV files of source code, read as plain text"
    METADATA = "files that describe a data set, left out"
    NO_TEXT = "pictures, programs and other files without text, left out"
    NO_FIELDS = Gap("files that have no field of text, left out")


def read_corpus(specs: Iterable[str], reading: Reading, counts: collections.Counter[str]) -> Iterator[Document]:
    """Each spec is a file, a folder, a glob or an `hf:` data set."""
    for on_hub, group in itertools.groupby(specs, lambda spec: spec.startswith(HUB_PREFIX)):
        some = list(group)
        yield from read_documents(some if on_hub else find_files(some), reading, counts)


def read_documents(
    origin: Listing | list[str], reading: Reading, counts: collections.Counter[str]
) -> Iterator[Document]:
    """Yields the documents of some files or `hf:` data sets. When it ends, `counts` has what was passed over."""
    reader = _Reader(origin if isinstance(origin, Listing) else Listing(), reading)
    try:
        for one in origin.files if isinstance(origin, Listing) else origin:
            if isinstance(one, Path):
                yield from reader.read(one)
            else:
                yield from reader.from_records(one, enumerate(files.as_records(hub.read_corpus(one)), 1))
    finally:
        for what, count in reader.counts.items():
            counts[with_names(what, reader.names[what], count)] += count


def with_names(what: str, names: list[str], count: int) -> str:
    """Adds the first few of `count` files or records to what is said of them."""
    shortened = ("/".join(Path(name).parts[-2:]) for name in names[:_NAMES_SHOWN])
    more = ", ..." if count > _NAMES_SHOWN else ""
    return type(what)(f"{what} ({', '.join(shortened)}{more})")  # A `Gap` stays one.


class _Reader:
    def __init__(self, listing: Listing, reading: Reading) -> None:
        self._listing, self._reading = listing, reading
        self._has_code = any(SOURCE_CODE.search(path.name) and path.suffix != ".lock" for path in listing.files)
        self._role = functools.cache(self._find_role)
        self.counts: collections.Counter[str] = collections.Counter()
        self.names: dict[str, list[str]] = collections.defaultdict(list)
        for what, names in listing.passed_over.items():
            for name in names:
                self._note(what, name)

    def _note(self, what: str, name: str) -> None:
        self.counts[what] += 1
        if self.counts[what] <= _NAMES_SHOWN:
            self.names[what].append(name)

    def read(self, path: Path) -> Iterator[Document]:
        started = False
        try:
            for document in self._read(path):
                started = True
                yield document
        except Unreadable as error:
            if not self._reading.skip_unreadable:
                raise Unreadable(f"{error} (--skip_unreadable goes on without it)") from error
            extent = " from their first fault on" if started else ""
            self._note(Gap(f"unreadable files, left out{extent}"), shown(path))

    def from_records(self, name: str, records: Iterable[tuple[int, files.Record]]) -> Iterator[Document]:
        for number, record in records:
            try:
                examples = read_examples(f"{name}:{number}", record, self._reading)
                yield from self._documents(examples, id_of(record))
            except UserError as error:
                raise type(error)(f"{name}:{number}: {error}") from error
            if not examples:
                self._note("records whose text is null, left out", f"{name}:{number}")

    def _documents(self, examples: Iterable[Example], id_: Any = None) -> Iterator[Document]:
        for example in examples:
            for document in to_documents(example, self._reading, id_):
                for what in document.untested if self._reading.accounts and not document.continues else ():
                    self._note(what, document.name)
                yield document

    def _read(self, path: Path) -> Iterator[Document]:
        name, reading, found = shown(path), self._reading, path not in self._listing.named
        role = _Role.METADATA if found and self._describes_data(path) else self._role(path)
        if found and role in (_Role.TEXT, _Role.SETTINGS) and (reading.named_fields or reading.chat):
            role = _Role.NO_FIELDS
        if isinstance(role.value, str):
            self._note(role.value, name)
        if role in (_Role.TEXT, _Role.SETTINGS):
            # All is read once, since a fault must show before any of the text is used.
            has_chats = [self._has_chats(part) for part in _parts(path)]
            if any(has_chats) and not SOURCE_CODE.search(path.name):
                self._note(_STREAM_OF_CHATS, name)
            yield Document(name, _parts(path))
        elif role is _Role.DATA and (kind := identify(path, reading.headings)) in (Kind.NPY, Kind.BIN):
            vocab = reading.renderer.source.vocab_size
            for number, ids in arrays.read_ids(path, kind, vocab, reading.bin_type):
                if number:
                    yield from self._documents(id_examples(f"{name}:{number}", ids, reading, {}))
                else:
                    tokenizer = reading.renderer.source.tokenizer
                    if tokenizer and self._has_chats(tokenizer.decode([ids[:_FIRST_IDS].clip(0, vocab)])[0]):
                        self._note(_STREAM_OF_CHATS, name)
                    yield Document(name, ids)
        elif role is _Role.DATA:
            yield from self.from_records(name, files.read_records(path, kind, reading.headings))

    def _has_chats(self, text: str) -> bool:
        return self._reading.accounts and self._reading.renderer.markup.has_own_header(text)

    def _find_role(self, path: Path) -> _Role:
        found = path not in self._listing.named
        if path.suffix == ".idx" and path.with_suffix(".bin").is_file():
            return _Role.INDEX
        if found and _NO_TEXT.search(path.name):
            return _Role.NO_TEXT
        if (kind := identify(path, self._reading.headings)) is Kind.BINARY:
            with opening(path), path.open("rb") as file:
                if found and file.read(4) in (b"\x7fELF", b"\xcf\xfa\xed\xfe"):  # a program for Linux or macOS
                    return _Role.NO_TEXT
            raise Unreadable(
                f"{shown(path)} is neither text nor a kind of data file that memojax reads; unpack or convert it"
            )
        if found and kind in (Kind.JSON, Kind.CSV) and not self._holds_documents(path, kind):
            return _Role.SETTINGS if self._has_code else _Role.NO_FIELDS
        return _Role.TEXT if kind is Kind.TEXT else _Role.DATA

    def _holds_documents(self, path: Path, kind: Kind) -> bool:
        """Tells a JSON or CSV file of records from one of settings or figures, as source code and data sets have."""
        if self._has_code and _SETTINGS.fullmatch(path.name):
            return False
        if suffix(path) not in ("json", "csv", "tsv") or not path.name.lower().endswith(suffix(path)):
            return True  # Nobody compresses or renames settings, or writes them as JSON Lines.
        least = _LONG_VALUE_IN_CODE if self._has_code else _LONG_VALUE
        return any(
            self._reading.fields_of(record)
            or "text" in record
            or self._reading.is_dialogue(record, strictly=self._has_code)
            or _longest(record) >= least
            for _, record in files.read_records(path, kind, self._reading.headings)
        )

    def _describes_data(self, path: Path) -> bool:
        """A README is text in a folder of source code or of notes, and is metadata beside or above data files."""
        if not METADATA.fullmatch(path.name):
            return False
        with contextlib.suppress(Unreadable):
            if path.suffix == ".json" and identify(path) is Kind.JSON:
                with contextlib.closing(files.read_records(path, Kind.JSON, ())) as records:  # type: ignore[type-var]
                    first = next(records, (0, {}))[1]
                    if self._reading.fields_of(first) or self._reading.is_dialogue(first):
                        return path.name == "vocab.json"
            if path.name == "README.md" and path.is_file() and _DATASET_CARD.match(next(_parts(path), "")):
                return True
        return path.parent in self._data_folders

    @functools.cached_property
    def _data_folders(self) -> set[Path]:
        """Returns the folders that have a data file in or below them."""
        folders: set[Path] = set()
        for path in self._listing.files:
            if path.parent not in folders and not METADATA.fullmatch(path.name):
                with contextlib.suppress(Unreadable):
                    folders.update(path.parents if self._role(path) is _Role.DATA else ())
        return folders


def _longest(value: Any) -> int:
    """Returns the length of the longest string or list of integers, at any depth."""
    if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int):
        return len(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max(map(_longest, parts), default=0)


def _parts(path: Path) -> Iterator[str]:
    with opening(path), open_text(path) as file:
        while part := file.read(_PART):
            if "\0" in part:
                raise ValueError("it has null characters, so it is not plain text")
            yield part
