"""Decides what each file of a corpus is to the corpus, and yields its documents.

A file is read, or stops the job, or is passed over and named in the counts. Nothing is dropped in silence.
"""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from memojax.data import arrays, cells, files, hub
from memojax.data.examples import Document, Example
from memojax.data.formats import SOURCE_CODE, FileKind, Malformed, Unreadable, identify, open_text, opening, shown
from memojax.data.leftovers import Gap
from memojax.data.listing import METADATA, FileListing, find_files
from memojax.data.records import CorpusFormat, id_examples, id_of, read_examples
from memojax.errors import UserError
from memojax.options import HUB_PREFIX

_CHARACTERS_AT_ONCE = 1_048_576
_NAMES_SHOWN = 3
_IDS_SEARCHED_FOR_CHATS = 65_536  # at the start of a stream
_STREAM_OF_CHATS = Gap("files have rendered chats in one stream, and were tested only as plain text")
# These hold no text that a model could have been trained on. Any other binary file may, and so it stops the job.
_NO_TEXT = (
    r"(?i)\.(png|jpe?g|gif|bmp|tiff?|webp|avif|heic|ico|icns|psd|wav|mp[34]|flac|ogg|m4a|mov|avi|mkv|webm|[ot]tf|eot"
    r"|woff2?|py[cod]|[oa]|so(\.\d+)*|dll|dylib|exe|lib|obj|class|jar|whl|wasm|node|mo|safetensors)$"
)
_SETTINGS = r"(package|package-lock|composer|deno|manifest|([jt]sconfig|.*[._-](config|schema)).*)\.json"
_DATASET_CARD = r"(?ms)---\s.*^(dataset_info|configs|task_categories|size_categories):"
# A JSON or CSV file with a value this long holds documents, and not settings. Source code has longer settings.
_LONG_VALUE = 80
_LONG_VALUE_AMONG_CODE = 200


def read_corpus(specs: Iterable[str], reading: CorpusFormat, counts: collections.Counter[str]) -> Iterator[Document]:
    """Yields the documents of files, folders, globs and `hf:` data sets, in the order given."""
    for is_on_hub, group in itertools.groupby(specs, lambda spec: spec.startswith(HUB_PREFIX)):
        neighbours = list(group)
        listing = FileListing(datasets=neighbours) if is_on_hub else find_files(neighbours)
        yield from read_documents(listing, reading, counts)


def read_documents(listing: FileListing, reading: CorpusFormat, counts: collections.Counter[str]) -> Iterator[Document]:
    """Yields the documents of all that is listed. When it ends, `counts` has what was passed over."""
    reader = _CorpusReader(listing, reading)
    try:
        for spec in listing.datasets:
            yield from reader.read_records(spec, files.as_records(hub.read_splits(spec, hub.EVERY_COLUMN)))
        for path in listing.files:
            yield from reader.read_file(path)
    finally:
        for what, names in listing.passed_over.items():
            counts[with_names(what, names, len(names))] += len(names)


def with_names(what: str, names: list[str], count: int) -> str:
    """Adds the first few of `count` files or records to what is said of them."""
    shortened = ("/".join(Path(name).parts[-2:]) for name in names[:_NAMES_SHOWN])
    more = ", ..." if count > _NAMES_SHOWN else ""
    return type(what)(f"{what} ({', '.join(shortened)}{more})")  # A `Gap` stays one.


class _CorpusReader:
    """Reads the files of a listing, and adds the files and records that it passes over to the listing's own.

    A file is *found* if it was in a folder or matched a glob. One that the user named is never passed over.
    """

    def __init__(self, listing: FileListing, reading: CorpusFormat) -> None:
        self._listing = listing
        self._reading = reading
        self._notes = listing.passed_over
        self._is_among_code = any(SOURCE_CODE.search(path.name) and path.suffix != ".lock" for path in listing.files)

    def read_file(self, path: Path) -> Iterator[Document]:
        """Yields a file's documents. A fault in the file stops the job, unless the user has said to skip such files."""
        extent = ""
        try:
            for document in self._read_or_pass_over(path):
                extent = " from their first fault on"
                yield document
        except Unreadable as error:
            if not self._reading.skip_unreadable:
                raise Unreadable(f"{error} (--skip_unreadable goes on without it)") from error
            self._notes[Gap(f"unreadable files, left out{extent}")].append(shown(path))

    def read_records(self, origin: str, records: files.NumberedRecords) -> Iterator[Document]:
        """Yields the documents of each record of a file or a data set, and names the record in any error."""
        for number, record in records:
            name = f"{origin}:{number}"
            try:
                examples = read_examples(name, record, self._reading)
                yield from self._documents(examples, id_of(record))
            except UserError as error:
                raise type(error)(f"{name}: {error}") from error
            if not examples:
                self._notes["records whose text is null, left out"].append(name)

    def _documents(self, examples: Iterable[Example], record_id: Any = None) -> Iterator[Document]:
        """Yields the documents of one record's examples, in each rendering that the reading chooses.

        For an audit, it notes what they leave untested.
        """
        for example in examples:
            for rendering in self._reading.choose(example):
                documents = example.documents(rendering)
                if self._reading.accounts:
                    for what in documents[0].untested:
                        self._notes[what].append(example.name)
                for number, document in enumerate(documents):
                    yield document._replace(id=record_id, continues=number > 0)

    def _read_or_pass_over(self, path: Path) -> Iterator[Document]:
        """Reads a file as data or as plain text, or notes why it is left out."""
        name = shown(path)
        is_found = path not in self._listing.named
        if path.suffix == ".idx" and path.with_suffix(".bin").is_file():
            return  # It is read with its .bin.
        if is_found and self._describes_data(path):
            self._notes["files that describe a data set, left out"].append(name)
            return
        kind = "program" if is_found and re.search(_NO_TEXT, path.name) else identify(path, self._reading.headings)
        is_settings = self._is_settings(path, kind)
        needs_fields = self._reading.named_fields or self._reading.chat

        if kind == "program" and is_found:
            self._notes["pictures, programs and other files without text, left out"].append(name)
        elif kind in ("program", "binary"):
            raise Unreadable(f"{name} is neither text nor a kind of data file that memojax reads; unpack or convert it")
        elif kind in ("npy", "bin"):
            yield from self._read_array(path, kind)
        elif kind != "text" and not is_settings:
            yield from self.read_records(name, files.read_records(path, kind, self._reading.headings))
        elif (is_found and needs_fields) or (is_settings and not self._is_among_code):
            self._notes[Gap("files that have no field of text, left out")].append(name)
        else:
            if is_settings:
                self._notes["JSON or CSV files of source code, read as plain text"].append(name)
            # All is read once, since a fault must show before any of the text is used.
            if sum(map(self._has_chats, _text_parts(path))) and not SOURCE_CODE.search(path.name):
                self._notes[_STREAM_OF_CHATS].append(name)
            yield Document(name, _text_parts(path))

    def _read_array(self, path: Path, kind: FileKind) -> Iterator[Document]:
        """Yields the documents of a .npy or .bin file. Its rows may be chats, and one stream of ids is plain text."""
        name = shown(path)
        source = self._reading.renderer.source
        for number, ids in arrays.read_ids(path, kind, source.vocab_size, self._reading.bin_type):
            if number:
                yield from self._documents(id_examples(f"{name}:{number}", ids, self._reading, {}))
                continue
            opening_ids = ids[:_IDS_SEARCHED_FOR_CHATS].clip(0, source.vocab_size)
            if source.tokenizer and self._has_chats(source.tokenizer.decode([opening_ids])[0]):
                self._notes[_STREAM_OF_CHATS].append(name)
            yield Document(name, ids)

    def _has_chats(self, text: str) -> bool:
        """Tells an audit whether the text has chats that were rendered already. No other job looks for them."""
        return self._reading.accounts and self._reading.renderer.markup.has_own_header(text)

    def _is_settings(self, path: Path, kind: FileKind) -> bool:
        """Tells whether this is a found JSON or CSV file that holds only settings or figures, and no documents."""
        # Nobody compresses or renames settings, or writes them as JSON Lines.
        has_plain_name = path.suffix.lower() in (".json", ".csv", ".tsv")
        if path in self._listing.named or kind not in ("json", "csv") or not has_plain_name:
            return False
        if self._is_among_code and re.fullmatch(_SETTINGS, path.name):
            return True
        long_value = _LONG_VALUE_AMONG_CODE if self._is_among_code else _LONG_VALUE
        return not any(
            self._reading.fields_of(record)
            or "text" in record
            or self._reading.is_dialogue(record, strictly=self._is_among_code)
            or _longest_value(record) >= long_value
            for _, record in files.read_records(path, kind, self._reading.headings)
        )

    def _describes_data(self, path: Path) -> bool:
        """Tells whether a file such as a README describes data files, by standing beside or above them.

        In a folder of source code or of notes, it is text like any other.
        """
        if not METADATA.fullmatch(path.name):
            return False
        with contextlib.suppress(Unreadable, StopIteration):
            kind = identify(path)
            if path.name == "README.md" and re.match(_DATASET_CARD, next(_text_parts(path))):
                return True
            if kind == "json" and path.suffix == ".json":
                _, first = next(files.read_records(path, kind))
                if self._reading.fields_of(first) or self._reading.is_dialogue(first):
                    return path.name == "vocab.json"  # It has every word as a field. Any other holds records.
        return path.parent in self._data_folders

    @functools.cached_property
    def _data_folders(self) -> set[Path]:
        """The folders that have a data file in or below them."""
        folders: set[Path] = set()
        for path in self._listing.files:
            if path.parent in folders or METADATA.fullmatch(path.name) or re.search(_NO_TEXT, path.name):
                continue
            with contextlib.suppress(Unreadable):
                kind = identify(path, self._reading.headings)
                if kind not in ("text", "program", "binary") and not self._is_settings(path, kind):
                    folders.update(path.parents)
        return folders


def _longest_value(value: Any) -> int:
    """Returns the length of the longest string or list of integers, at any depth of a record."""
    if isinstance(value, str) or cells.is_id_list(value):
        return len(value)
    if not isinstance(value, dict | list):
        return 0
    parts = value.values() if isinstance(value, dict) else value
    return max(map(_longest_value, parts), default=0)


def _text_parts(path: Path) -> Iterator[str]:
    """Yields a text file in parts, so that it need not fit in memory."""
    with opening(path), open_text(path) as file:
        for part in iter(functools.partial(file.read, _CHARACTERS_AT_ONCE), ""):
            if "\0" in part:
                raise Malformed("it has null characters, so it is not plain text")
            yield part
