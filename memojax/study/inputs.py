"""The study's input: reading it, and noticing that it has changed."""

import collections
import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memojax.config import HUB_PREFIX, Config
from memojax.errors import UserError
from memojax.lm.source import Source
from memojax.samples import documents, hub, listing
from memojax.samples.corpus import Corpus
from memojax.samples.features import complete_features
from memojax.samples.read import open_tables, read_samples
from memojax.samples.table import Samples
from memojax.study.job import file_signature
from memojax.taxonomy.conditions import bind
from memojax.taxonomy.taxonomy import Taxonomy


class Input(NamedTuple):
    samples: Samples
    digest: str
    counts: dict[str, int]  # what was done to rows and files, and how often


def kind(config: Config) -> str:
    return "table" if config.samples else "corpus" if config.corpus else "installation"


def table_specs(config: Config, model: str) -> list[str]:
    return [hub.fill_size(spec, model) for spec in config.samples]


def signature(config: Config, model: str) -> list[str]:
    """Also the first check of the input: a file that is missing is named here."""
    specs = table_specs(config, model)
    files = [Path(spec) for spec in specs if not spec.startswith(HUB_PREFIX)]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is a folder; give a table's file" if file.is_dir() else f"no such file: {file}")
    datasets = [spec for spec in specs if spec.startswith(HUB_PREFIX) and hub.parse(spec)]
    return [file_signature(files), file_signature(listing.list_files(config.corpus)), *datasets]


def corpus_signature(config: Config, paths: Sequence[str]) -> str | None:
    """Hashes the names and bytes of a corpus's files. It is None if they are on the Hub, where we cannot know them."""
    if any(path.startswith(HUB_PREFIX) for path in paths):
        return None
    digest = hashlib.sha256()
    for path in listing.list_files(paths):
        with path.open("rb") as file:
            digest.update(os.fsencode(path) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def input_files(config: Config) -> list[Path]:
    """Returns every local file that the job reads text or ids from."""
    specs = [spec for model in config.model for spec in table_specs(config, model)]
    specs += [*config.corpus, *config.heldout, *config.documents]
    return listing.list_files(spec for spec in specs if not spec.startswith(HUB_PREFIX) and Path(spec).exists())


def reading(config: Config, source: Source, paths: Iterable[str]) -> documents.Reading:
    render = source.need_tokenizer("apply a chat template").render_chat if config.chat_template else None
    return documents.Reading(source.architecture.vocab, config.text_field, render, frozenset(map(Path, paths)))


def open_corpus(config: Config, source: Source, counts: collections.Counter[str], paths: Sequence[str] = ()) -> Corpus:
    """The config's, unless other `paths` are given."""
    paths = paths or config.corpus
    files = listing.list_files(paths) if paths else listing.own_installation()
    found = documents.read_documents(files, reading(config, source, paths), counts)
    corpus = Corpus(found, source.need_tokenizer("read a corpus"))
    if not corpus.names:
        left_out = "".join(f"; {count:,} {what}" for what, count in counts.items())
        raise UserError(f"the corpus {', '.join(paths)} holds no UTF-8 text{left_out}")
    return corpus


def read_table(config: Config, source: Source) -> Input:
    """With a corpus, its counts of duplicates replace the table's."""
    blocks = open_tables(table_specs(config, source.name), config.max_rows)
    samples, counts = read_samples(blocks, source, str(config.code_detector))
    if config.corpus:
        skipped: collections.Counter[str] = collections.Counter()
        with open_corpus(config, source, skipped) as corpus:
            samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens)
        counts |= skipped
    return Input(samples, samples.digest(), counts)


def add_features(samples: Samples, source: Source, config: Config, every_row: bool = False) -> None:
    """Nodes apply to memorized windows only, so a row known not to be one needs no text features."""
    complete_features(
        samples,
        (samples.columns["memorized"] != 0) | every_row,
        lambda windows: source.need_tokenizer("compute the features of a window's text").decode(windows),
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
