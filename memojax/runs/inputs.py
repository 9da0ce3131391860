"""A job's corpora: opening them, and noticing that they have changed."""

import collections
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from memojax import options
from memojax.data import documents, hub, listing
from memojax.data.corpus import Corpus
from memojax.data.formats import shown
from memojax.data.leftovers import Gap, tally
from memojax.data.records import CorpusFormat
from memojax.data.rendering import Renderer
from memojax.errors import NothingToTest, UserError
from memojax.model.source import Source
from memojax.options import HUB_PREFIX

PassedOver = collections.Counter[str]  # what was done to files and records, and how often


def corpus_signature(paths: Sequence[str]) -> str | None:
    """Hashes the names and bytes of a corpus's files. It is None if they are on the Hub, where we cannot know them."""
    if [hub.parse(path) for path in paths if path.startswith(HUB_PREFIX)]:
        return None
    digest = hashlib.sha256()
    found = listing.find_files(paths)
    for what, names in found.passed_over.items():
        digest.update(repr(names).encode() if isinstance(what, Gap) else b"")
    for path in found.files:
        digest.update(os.fsencode(path) + b"\0")
        if path.is_file():  # It is for the reader to report a file that cannot be read.
            with contextlib.suppress(OSError), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def local_files(specs: Iterable[str]) -> Iterator[Path]:
    """Yields every file that these files, folders and globs stand for."""
    for spec in dict.fromkeys(specs):
        with contextlib.suppress(UserError):  # A finished run goes on after its input is gone.
            yield from listing.list_files([spec])


def reading(how: options.ReadingOptions, source: Source) -> CorpusFormat:
    """Says how records become text for this model, by the options `how`."""
    return CorpusFormat(Renderer(source), how.text_field, how.chat_template, how.bin_type, how.skip_unreadable)


def open_corpus(paths: Sequence[str], how: CorpusFormat, counts: PassedOver) -> Corpus:
    """Reads and tokenizes a corpus, or with no paths the Python installation. `counts` is told what is left out."""
    if paths:
        found = documents.read_corpus(paths, how, counts)
    else:
        lenient = dataclasses.replace(how, skip_unreadable=True)
        found = documents.read_documents(listing.FileListing(listing.own_installation()), lenient, counts)
    source = how.renderer.source
    corpus = Corpus(found, source.tokenizer, source.vocab_size)
    if not corpus.names:
        left_out = "".join(f"; {tally(count, what)}" for what, count in counts.items())
        raise NothingToTest(f"the corpus {shown(', '.join(paths))} holds no text or ids{left_out}")
    return corpus
