"""The first stage: each model's samples.parquet, from a table, a search or an audit."""

import collections
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from memojax import progress
from memojax.data.table import CATEGORIES, LOSSES, Samples, stamp_of, write_samples
from memojax.errors import UserError, reading
from memojax.runs.folder import Writer
from memojax.runs.inputs import open_corpus
from memojax.runs.inputs import reading as corpus_reading
from memojax.runs.models import Model
from memojax.shapes import Mask
from memojax.study import inputs
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.records import LABEL, READ, SEARCH, Input, Labelled, RowCounts
from memojax.study.search import search
from memojax.study.taxonomy.taxonomy import GUESS_RECALL


def check_inputs(job: StudyJob) -> None:
    """Refuses what is missing, unknown or changed, before anything long."""
    new = [model for model in job.models if not model.table.exists()]
    for model in job.models:
        model.require_unchanged()
        _import_audit(job, model)
    for model in job.models if new or job.given.keys() & {"samples", "corpus"} else ():
        signature, stored = inputs.signature(job.options, model.id), LABEL.of(model)
        if stored and (stored.input.signature != signature or None in signature):
            digest = _digest(job, model) if stored.input.kind == inputs.kind(job.options) else None
            job.is_due(LABEL, model, (), **{"samples" if job.options.samples else "corpus": digest})
    for model in new:
        _ = model.source.architecture


def _import_audit(job: StudyJob, model: Model) -> None:
    """Takes the table that an audit has left as the study's own."""
    with reading(model.table):
        stamp = stamp_of(pq.read_schema(model.table)) if model.table.exists() else None
    if stamp and stamp.corpus_sha256:
        if job.options.samples or tuple(stamp.shape) != job.shape:
            raise UserError(
                f"{model.table} holds an audit's windows of {stamp.shape[0]} + {stamp.shape[1]} tokens; "
                "to study any others, choose another --out"
            )
        if job.options.code_detector != "builtin":
            job.table(model).columns["is_code"][:] = np.nan
            inputs.add_features(job.table(model), model.source, job.options, every_row=True)
        save(job, model, Input("corpus", [None], stamp.corpus_sha256, {}))


def _digest(job: StudyJob, model: Model) -> str | None:
    """A column that the job names must also be as it was. If it is new in the table, it is taken in."""
    if not job.options.samples:
        with open_corpus(
            job.options.corpus, corpus_reading(job.options, model.source), collections.Counter()
        ) as corpus:
            return corpus.digest
    now = inputs.read_table(job.options, model.source)
    named = now.samples.carried.keys() & {*inputs.named_columns(job.taxonomies), job.options.match_on}
    if named and not job.is_due(LABEL, model, [model.table], samples=now.digest):
        before, after = job.table(model).carried, now.samples.carried
        if any(repr(before[name].to_pylist()) != repr(after[name].to_pylist()) for name in named & before.keys()):
            return None
        if added := named - before.keys():
            before |= {name: after[name] for name in sorted(added)}
            save(job, model)
    return now.digest


def prepare(job: StudyJob, check: Callable[[Model, Samples], None] = lambda *_: None) -> None:
    """Gives each model its table. `check` may refuse a table before any is stored."""
    options, read = job.options, {}
    new = [model for model in job.models if job.is_due(LABEL, model, [model.table])]
    for model in new if options.samples else ():
        read[model] = inputs.read_table(options, model.source)
        inputs.add_features(read[model].samples, model.source, options)
        check(model, read[model].samples)
    for model in new:
        found = read.pop(model) if options.samples else search(job, model)
        job.tables[model] = found.samples
        job.remember("samples", "corpus", "skip_unreadable")
        if not options.samples:
            job.freeze(SEARCH)
        save(job, model, Input(inputs.kind(options), inputs.signature(options, model.id), found.digest, found.counts))


def save(job: StudyJob, model: Model, origin: Input | None = None, beside: Mapping[Path, Writer] | None = None) -> None:
    """Commits the table that is in memory, with its counts and any files that go `beside` it."""
    samples, stored = job.table(model), LABEL.of(model)
    columns, categories = samples.columns, GUESS_RECALL.classify(samples.columns)
    rows = RowCounts(
        len(samples),
        int(columns["verified"].sum(dtype=np.int64)),
        int((abs(columns["memorized"] - columns["claimed_memorized"]) == 1).sum()),
        int(np.isnan(columns["sequence_duplicates"]).sum()),
        *np.bincount(categories[categories >= 0], minlength=len(CATEGORIES)).tolist(),
    )
    if origin is None:
        assert stored
        facts = Labelled(stored.input, rows, stored.lead)
    else:
        facts = Labelled(origin, rows, model.source.lead)
    files = {
        model.table: lambda path: write_samples(path, samples, categories, model.stamp(job.shape)),
        **(beside or {}),
    }
    job.commit(LABEL if rows.verified or samples.carried.keys() & set(LOSSES) else READ, model, facts, files)
    Labeller(job, model).journal.forget()


def label(job: StudyJob, model: Model, wanted: Mask) -> None:
    """Has the model label these rows, and saves the table."""
    if (rows := np.flatnonzero(wanted)).size:
        with progress.bar("Labelling", len(rows)) as bar:
            Labeller(job, model).label(job.table(model), rows, bar.update)
        save(job, model)
