"""`memojax heads`: heads.csv and icl.csv for each model, one model at a time."""

import contextlib
import functools
import hashlib

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.data.corpus import require_known
from memojax.data.documents import read_corpus
from memojax.data.hashing import window_hashes
from memojax.errors import UserError
from memojax.heads import in_context
from memojax.heads.options import HeadsOptions
from memojax.heads.records import HEADS, ICL, ICL_TABLE, PATTERN, TABLE, InContext
from memojax.heads.survey import ranked, survey, top_count
from memojax.runs import csv_io, inputs
from memojax.runs.job import Job
from memojax.runs.journal import Journal
from memojax.runs.models import Model
from memojax.runs.stage import require_same_input

# Enough characters for a document's first 512 tokens, unless tokens are very long.
_OPENING = 1 << 16
_DOCUMENTS_AT_ONCE = 32


class HeadsJob(Job[HeadsOptions]):
    kind = HeadsOptions
    stages = (HEADS, ICL)


def score_heads(job: HeadsJob) -> None:
    """Gives each named model its table of heads and, with --documents, its in-context scores."""
    for model in job.named_models():  # Any model that cannot be used is refused before the first is loaded.
        model.require_unchanged()
        _ = model.source.architecture  # It refuses a model that our decoder cannot run, before any is loaded.
    for model in job.named_models():
        if job.options.documents:
            _score_in_context(job, model)
        _head_table(job, model)


def _head_table(job: HeadsJob, model: Model) -> pa.Table:
    """Returns heads.csv, which is made if it is missing."""
    table = model.root / TABLE
    pattern = model.root / PATTERN
    if not HEADS.is_done(model, table, pattern):
        found = survey(job.language_model(model), job.options.prompts)
        write_pattern = functools.partial(np.savez_compressed, prompt=found.prompt, pattern=found.pattern)
        write_table = functools.partial(csv_io.write_csv, found.table.to_pylist())
        job.freeze(HEADS, model, found.facts)
        job.folder.commit({pattern: write_pattern, table: write_table})
    return csv_io.read_csv(table)


def top_heads(job: HeadsJob, model: Model, by: str, count: int | None = None) -> np.ndarray:
    """Returns the numbers of the heads that rank highest by a column of heads.csv. The default count is a tenth."""
    heads = _head_table(job, model)
    top = ranked(heads, by)[: count or top_count(len(heads))]
    if not top.size:
        raise UserError(f"every head of {model.id} has a flat lag curve, so none can be called CMR-like")
    return top


def _documents(job: HeadsJob, model: Model, counts: inputs.PassedOver) -> np.ndarray:
    """Returns the first documents that are long enough, each behind the token that begins a text.

    `counts` is told what was left out.
    """
    architecture = model.source.architecture
    needed = in_context.LENGTH - 1
    if architecture.context < in_context.CONTEXT:
        raise UserError(
            f"{model.id} takes {architecture.context} tokens, and the in-context score needs {in_context.CONTEXT}"
        )
    rows = []
    found = read_corpus(job.options.documents, inputs.reading(job.options, model.source), counts)
    with contextlib.closing(found) as documents:  # type: ignore[type-var]
        for name, content, *_ in documents:
            if not isinstance(content, np.ndarray):
                text = content if isinstance(content, str) else next(iter(content), "")  # A long file comes in parts.
                (content,) = model.source.need_tokenizer("read documents").encode([text[:_OPENING]])
            if len(content) < needed:
                counts[f"documents of fewer than {needed} tokens, left out"] += 1
                continue
            require_known(name, content[:needed], architecture.vocab)
            rows.append(np.r_[architecture.beginning_of_text, content[:needed]])
            if len(rows) == job.options.max_documents:
                break
    if len(rows) < 2:
        raise UserError(
            f"documents: the in-context score needs two or more of at least {needed} tokens; "
            f"{len(rows)} are that long, and {counts.total():,} are too short or unreadable"
        )
    return np.array(rows, np.int32)


def _score_in_context(job: HeadsJob, model: Model) -> None:
    """Writes icl.csv: the in-context score of the intact model, without its CMR-like heads, and without random ones."""
    counts = inputs.PassedOver()
    documents = _documents(job, model, counts)
    digest = hashlib.sha256(documents.data).hexdigest()
    path = model.root / ICL_TABLE
    stored = ICL.of(model)
    if stored:
        require_same_input(job.folder, "documents", stored.sha256, digest)
    if ICL.is_done(model, path):
        return

    def ask(part: np.ndarray, mask: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
        return [in_context.in_context_scores(job.language_model(model), part[new], mask)]

    labels = _head_table(job, model)["label"]
    top = top_heads(job, model, "cmr_distance")
    no_heads = top[:0]
    options = job.options
    draws = [in_context.random_heads(len(labels), len(top), options.seed, draw) for draw in range(options.icl_draws)]
    conditions = no_heads, top, *draws
    journals = [Journal(job, model, ("in context", *heads.tolist()), score=np.float64) for heads in conditions]
    scores = np.empty((len(conditions), len(documents)))
    with progress.bar("In-context score", scores.size, "document") as bar:
        for heads, journal, own_scores in zip(conditions, journals, scores, strict=True):
            mask = np.isin(np.arange(len(labels)), heads).reshape(model.record.layers, -1)
            for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
                block = slice(start, start + _DOCUMENTS_AT_ONCE)
                part = documents[block]
                own_scores[block] = journal(window_hashes(part), functools.partial(ask, part, mask)).score
                journal.flush()
                bar.update(len(part))
    rows = in_context.compare(scores[0], scores[1], scores[2:])
    # The third row is the mean over the draws, and has no heads of its own.
    for row, heads in zip(rows, (no_heads, top, no_heads, *draws), strict=True):
        row["heads_knocked_out"] = " ".join(labels.take(heads).to_pylist())
    job.remember("documents")
    job.freeze(ICL, model, InContext(digest, len(top), counts))
    job.folder.commit({path: functools.partial(csv_io.write_csv, rows)})
    for journal in journals:
        journal.forget()
