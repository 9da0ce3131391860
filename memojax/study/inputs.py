"""The study's input: reading it, and noticing that it has changed."""

import collections
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memojax.config import Config
from memojax.data import documents, hub, listing
from memojax.data.corpus import Corpus
from memojax.data.features import complete_features
from memojax.data.formats import shown
from memojax.data.read import open_tables, read_samples, table_files
from memojax.data.records import Reading
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.options import HUB_PREFIX
from memojax.shapes import Windows
from memojax.study.job import file_signature
from memojax.study.taxonomy.conditions import bind
from memojax.study.taxonomy.taxonomy import Taxonomy


class Input(NamedTuple):
    samples: Samples
    digest: str
    counts: dict[str, int]  # what was done to rows and files, and how often


def kind(config: Config) -> str:
    return "table" if config.samples else "corpus" if config.corpus else "installation"


def table_specs(config: Config, model: str) -> list[str]:
    return [hub.fill_size(spec, model) for spec in config.samples]


def signature(config: Config, model: str) -> list[str | None]:
    """Returns a value that changes when the input may have, and holds None if that cannot be known.

    This is also the first check of the input, so a file that is missing is named here.
    """
    specs = table_specs(config, model)
    files = [file for spec in specs if not spec.startswith(HUB_PREFIX) for file in table_files(spec)]
    datasets = [spec for spec in specs if spec.startswith(HUB_PREFIX) and hub.parse(spec)]
    return [file_signature(filter(Path.is_file, files)), corpus_signature(config, config.corpus), *datasets]


def corpus_signature(config: Config, paths: Sequence[str]) -> str | None:
    """Hashes the names and bytes of a corpus's files. It is None if they are on the Hub, where we cannot know them."""
    if [hub.parse(path) for path in paths if path.startswith(HUB_PREFIX)]:
        return None
    digest = hashlib.sha256()
    for path in listing.find_files(paths).files:
        digest.update(os.fsencode(path) + b"\0")
        if path.is_file():  # It is for the reader to report a file that cannot be read.
            with contextlib.suppress(OSError), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def input_files(config: Config) -> list[Path]:
    """Returns every local file that the job reads text or ids from."""
    specs = [spec for model in config.model for spec in table_specs(config, model)]
    files = []
    for spec in dict.fromkeys([*specs, *config.corpus, *config.heldout, *config.documents]):
        with contextlib.suppress(UserError):  # A finished run goes on after its input is gone.
            local = hub.local_folder(spec) if spec.startswith(HUB_PREFIX) else Path(spec).expanduser()
            files += listing.list_files([local]) if local else []
    return list(dict.fromkeys(files))


def reading(config: Config, source: Source) -> Reading:
    return Reading(source, config.text_field, bool(config.chat_template), config.bin_type, bool(config.skip_unreadable))


def open_corpus(config: Config, source: Source, counts: collections.Counter[str], paths: Sequence[str] = ()) -> Corpus:
    """Reads the config's corpus, or the one at `paths`. `counts` is told what was passed over."""
    if paths := paths or config.corpus:
        found = documents.read_corpus(paths, reading(config, source), counts)
    else:
        how = dataclasses.replace(reading(config, source), skip_unreadable=True)
        found = documents.read_documents(listing.Listing(listing.own_installation()), how, counts)
    corpus = Corpus(found, source.tokenizer, source.architecture.vocab)
    if not corpus.names:
        left_out = "".join(f"; {count:,} {what}" for what, count in counts.items())
        raise UserError(f"the corpus {shown(', '.join(paths))} holds no text or ids{left_out}")
    return corpus


def read_table(config: Config, source: Source) -> Input:
    """With a corpus, its counts of duplicates replace the table's, and `text_field` may be the corpus's alone."""
    specs = table_specs(config, source.name)
    blocks = open_tables(specs, config.max_rows, config.text_field, optional=bool(config.corpus))
    samples, counts = read_samples(blocks, source, str(config.code_detector))
    if config.corpus:
        skipped: collections.Counter[str] = collections.Counter()
        with open_corpus(config, source, skipped) as corpus:
            samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens)
        counts |= skipped
    return Input(samples, samples.digest(), counts)


def text_for_features(source: Source, windows: Windows) -> list[str]:
    """Without a tokenizer each id stands as a character of its own, so repeats are still found, but not counting."""
    if source.tokenizer:
        return source.tokenizer.decode(windows)
    return ["".join(chr(0x20000 + id_) for id_ in row) for row in windows.tolist()]


def add_features(samples: Samples, source: Source, config: Config, every_row: bool = False) -> None:
    """Nodes apply to memorized windows only, so a row known not to be one needs no text features."""
    complete_features(
        samples,
        (samples.columns["memorized"] != 0) | every_row,
        lambda windows: (
            source.need_tokenizer("compute the features of a window's text").decode(windows)
            if config.samples
            else text_for_features(source, windows)
        ),
        str(config.code_detector),
    )


def named_columns(taxonomies: Iterable[Taxonomy]) -> set[str]:
    return {condition.column for taxonomy in taxonomies for condition in taxonomy.conditions}


def require_columns(samples: Samples, taxonomies: list[Taxonomy]) -> None:
    """Also settles the taxonomies' conditions on the table's columns."""
    bind(samples, (condition for taxonomy in taxonomies for condition in taxonomy.conditions))
    needing = [taxonomy for taxonomy in taxonomies if "sequence_duplicates" in taxonomy.needs]
    if needing and np.isnan(samples.columns["sequence_duplicates"]).all():
        raise UserError(
            f'the table has no `sequence_duplicates` column, which "{needing[0].name}" needs; '
            "add it, or give --corpus to count duplicates in"
        )
