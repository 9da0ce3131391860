"""The first stage: each model's samples.parquet, from a table, a search or an audit."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from memojax import progress
from memojax.data.table import CATEGORIES, LOSSES, stamp_of, write_samples
from memojax.errors import UserError, reading
from memojax.runs import inputs as corpora
from memojax.runs.folder import Writer
from memojax.runs.job import names_input
from memojax.runs.models import Model
from memojax.runs.stage import require_same_input
from memojax.shapes import Mask
from memojax.study import answers, inputs
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.records import LABEL, READ, SEARCH, Input, Labelled, RowCounts
from memojax.study.search import search
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, PRIVATE_STOCK

AUDIT_SIGNATURE: list[str | None] = [None]  # of the input, if an audit has left the table

NewTables = dict[Model, inputs.Found]


def check_inputs(job: StudyJob) -> None:
    """Refuses a model or an input that is missing or has changed. A study that has all its tables needs no input."""
    needs_input = names_input(job.given) or not all(model.table.exists() for model in job.models)
    for model in job.models:
        model.require_unchanged()
        _adopt_audit_table(job, model)
        if needs_input:
            signature = inputs.signature(job.options, model.id)
            stored = LABEL.of(model)
            if stored and (stored.input.signature != signature or None in signature):
                _require_same_content(job, model, stored.input.sha256)


def _adopt_audit_table(job: StudyJob, model: Model) -> None:
    """Takes the table that an audit has left, if there is one, as the study's own."""
    with reading(model.table):
        stamp = stamp_of(pq.read_schema(model.table)) if model.table.exists() else None
    if not stamp or not stamp.corpus_sha256:
        return
    prefix, suffix = stamp.shape
    if job.options.samples or (prefix, suffix) != job.shape:
        raise UserError(
            f"{model.table} holds an audit's windows of {prefix} + {suffix} tokens; "
            "to study any others, choose another --out"
        )
    origin = Input("corpus", AUDIT_SIGNATURE, stamp.corpus_sha256, {})
    samples = job.table(model)
    if answers.COLUMN in samples.carried:
        with progress.bar("Labelling", len(samples)) as bar:
            Labeller(job, model).label(samples, np.arange(len(samples)), bar.update)
        samples, counts = answers.confirmed(samples)
        if job.taxonomies == [PRIVATE_STOCK]:
            answers.require_classes(model.name, samples, job.seed(0), job.options.split)
        job.tables[model] = samples
        origin = dataclasses.replace(origin, kind=answers.KIND, counts=counts)
    if job.options.code_detector != "builtin":
        samples.columns["is_code"][:] = np.nan
    inputs.add_features(samples, model.source, job.options, every_row=True)
    save(job, model, origin)


def _require_same_content(job: StudyJob, model: Model, stored_digest: str) -> None:
    """Reads the input, and refuses it unless it has the content that the model's table was made from.

    A column that the job names must also be as it was. If the stored table lacks it, it is taken in.
    """
    options = job.options
    if not options.samples:
        with corpora.open_corpus(
            options.corpus, corpora.reading(options, model.source), corpora.PassedOver()
        ) as corpus:
            require_same_input(job.folder, "corpus", stored_digest, corpus.digest)
        return
    found = inputs.read_table(options, model.source)
    require_same_input(job.folder, "samples", stored_digest, found.digest)
    columns = found.samples.carried
    named = columns.keys() & {*inputs.named_columns(job.taxonomies), options.match_on}
    if named and model.table.exists():
        stored = job.table(model).carried
        for name in named & stored.keys():
            require_same_input(job.folder, "samples", repr(stored[name].to_pylist()), repr(columns[name].to_pylist()))
        added = sorted(named - stored.keys())
        if added:
            stored |= {name: columns[name] for name in added}
            save(job, model)


def read_new(job: StudyJob) -> NewTables:
    """Reads --samples for each model that has no table yet. Nothing is stored, so they can still be refused."""
    tables = {}
    for model in job.models:
        if job.options.samples and not LABEL.is_done(model, model.table):
            tables[model] = inputs.read_table(job.options, model.source)
            inputs.add_features(tables[model].samples, model.source, job.options)
    return tables


def store_new(job: StudyJob, tables: NewTables) -> None:
    """Gives each model that lacks a table the one that was read for it, or else searches the corpus for one."""
    for model in job.models:
        if LABEL.is_done(model, model.table):
            continue
        if job.options.samples:
            found = tables.pop(model)
        else:
            found = search(job, model)
            job.freeze(SEARCH)
        job.tables[model] = found.samples
        job.remember("samples", "corpus", "skip_unreadable")
        signature = inputs.signature(job.options, model.id)
        save(job, model, Input(inputs.kind(job.options), signature, found.digest, found.counts))


def save(job: StudyJob, model: Model, origin: Input | None = None, beside: Mapping[Path, Writer] = {}) -> None:
    """Commits the table that is in memory, with its counts and any files `beside` it. A new one names its `origin`."""
    samples = job.table(model)
    columns = samples.columns
    categories = GUESS_RECALL.classify(columns)
    rows = RowCounts(
        len(samples),
        int(columns["verified"].sum(dtype=np.int64)),
        int((abs(columns["memorized"] - columns["claimed_memorized"]) == 1).sum()),
        int(np.isnan(columns["sequence_duplicates"]).sum()),
        *np.bincount(categories[categories >= 0], minlength=len(CATEGORIES)).tolist(),
    )
    if not origin:
        stored = LABEL.of(model)
        assert stored
        origin = stored.input
    has_model_run = rows.verified or samples.carried.keys() & LOSSES
    job.freeze(LABEL if has_model_run else READ, model, Labelled(origin, rows, job.policy(model).bos_ids))
    stamp = model.stamp(job.shape)
    job.folder.commit({model.table: lambda path: write_samples(path, samples, categories, stamp), **beside})
    Labeller(job, model).journal.forget()


def label(job: StudyJob, model: Model, wanted: Mask) -> None:
    """Has the model label these rows, and saves the table."""
    rows = np.flatnonzero(wanted)
    if rows.size:
        with progress.bar("Labelling", len(rows)) as bar:
            Labeller(job, model).label(job.table(model), rows, bar.update)
        save(job, model)
