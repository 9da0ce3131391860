"""The study's input: reading it, and noticing that it has changed."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memojax.data import hub
from memojax.data.features import complete_features
from memojax.data.read import open_tables, read_samples, table_files
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.options import HUB_PREFIX
from memojax.runs.inputs import PassedOver, corpus_signature, open_corpus, reading
from memojax.runs.models import file_signature
from memojax.shapes import Windows
from memojax.study.job import shape_of
from memojax.study.options import StudyOptions
from memojax.study.taxonomy.conditions import bind
from memojax.study.taxonomy.taxonomy import Taxonomy


class Found(NamedTuple):
    """The windows that reading a table or searching a corpus has given."""

    samples: Samples
    digest: str
    counts: dict[str, int]  # what was done to rows and files, and how often


def kind(options: StudyOptions) -> str:
    """Says where the study's windows come from."""
    if options.samples:
        return "table"
    return "corpus" if options.corpus else "installation"


def table_specs(samples: Sequence[str], model: str) -> list[str]:
    """Returns the tables' names, with the model's size filled in where they leave room for it."""
    return [hub.fill_size(spec, model) for spec in samples]


def signature(options: StudyOptions, model: str) -> list[str | None]:
    """Returns a value that changes whenever the input may have, and that holds None if we cannot know.

    This is also the first check of the input, so a file that is missing is named here.
    """
    specs = table_specs(options.samples, model)
    files = [file for spec in specs if not spec.startswith(HUB_PREFIX) for file in table_files(spec)]
    datasets = [spec for spec in specs if spec.startswith(HUB_PREFIX) and hub.parse(spec)]
    return [file_signature(filter(Path.is_file, files)), corpus_signature(options.corpus), *datasets]


def read_table(options: StudyOptions, source: Source) -> Found:
    """Reads the windows of --samples.

    With a corpus, its counts of duplicates replace the table's, and `text_field` may be the corpus's alone.
    """
    specs = table_specs(options.samples, source.name)
    shape = shape_of(options)
    blocks = open_tables(specs, options.max_rows, options.text_field, bool(options.corpus), shape.length)
    samples, counts = read_samples(blocks, source, options.code_detector, shape)
    if options.corpus:
        skipped: PassedOver = collections.Counter()
        with open_corpus(options.corpus, reading(options, source), skipped) as corpus:
            samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens[:, shape.prefix :])
        counts |= skipped
    return Found(samples, samples.digest(), counts)


def add_features(samples: Samples, source: Source, options: StudyOptions, every_row: bool = False) -> None:
    """Fills in the features of the windows' text. Only a row that may be memorized needs them for a taxonomy."""

    def decode(windows: Windows) -> list[str]:
        if source.tokenizer or options.samples:
            return source.need_tokenizer("compute the features of a window's text").decode(windows)
        # Each id stands as a character of its own, so repeats are still found, but not counting.
        return ["".join(chr(0x20000 + id_) for id_ in row) for row in windows.tolist()]

    complete_features(samples, (samples.columns["memorized"] != 0) | every_row, decode, options.code_detector)


def named_columns(taxonomies: Iterable[Taxonomy]) -> set[str]:
    return {condition.column for taxonomy in taxonomies for condition in taxonomy.conditions}


def require_columns(samples: Samples, taxonomies: list[Taxonomy]) -> None:
    """Refuses a table that lacks a column that a taxonomy needs, and binds their conditions to its columns."""
    bind(samples, (condition for taxonomy in taxonomies for condition in taxonomy.conditions))
    needing = [taxonomy for taxonomy in taxonomies if "sequence_duplicates" in taxonomy.needs]
    if needing and np.isnan(samples.columns["sequence_duplicates"]).all():
        raise UserError(
            f'the table has no `sequence_duplicates` column, which "{needing[0].name}" needs; '
            "add it, or give --corpus to count duplicates in"
        )
