"""`memojax heads`: heads.csv and icl.csv for each model, one model at a time."""

import collections
import contextlib
import functools
import hashlib
import itertools
from pathlib import Path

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
from memojax.runs import inputs, sheets
from memojax.runs.folder import Writer
from memojax.runs.job import Job
from memojax.runs.journal import Journal
from memojax.runs.models import Model

# Enough characters for a document's first 512 tokens, unless tokens are very long.
_OPENING = 1 << 16
_DOCUMENTS_AT_ONCE = 32


class HeadsJob(Job[HeadsOptions]):
    kind = HeadsOptions
    stages = (HEADS, ICL)


def score_heads(job: HeadsJob) -> None:
    for model in job.named_models():
        model.require_unchanged()
        _ = model.source.architecture
    for model in job.named_models():
        documents = _documents(job, model) if job.options.documents else None
        heads = _head_table(job, model)
        if documents is not None:
            _in_context(job, model, heads, *documents)


def _head_table(job: HeadsJob, model: Model) -> pa.Table:
    """Returns heads.csv, which is made if it is missing."""
    if job.is_due(HEADS, model, [model.root / TABLE, model.root / PATTERN]):
        found = survey(job.language_model(model), job.options.prompts)
        files: dict[Path, Writer] = {
            model.root / PATTERN: functools.partial(np.savez_compressed, prompt=found.prompt, pattern=found.pattern),
            model.root / TABLE: functools.partial(sheets.write_csv, found.table.to_pylist()),
        }
        job.commit(HEADS, model, found.facts, files)
    return sheets.read_csv(model.root / TABLE)


def top_heads(job: HeadsJob, model: Model, by: str, count: int | None = None) -> np.ndarray:
    """Returns the numbers of the heads that rank highest by a column of heads.csv. The default count is a tenth."""
    heads = _head_table(job, model)
    if not (top := ranked(heads, by)[: count or top_count(len(heads))]).size:
        raise UserError(f"every head of {model.id} has a flat lag curve, so none can be called CMR-like")
    return top


def _documents(job: HeadsJob, model: Model) -> tuple[np.ndarray, dict[str, int]]:
    """Returns the first documents that are long enough, each behind the token that begins a text."""
    architecture, needed = model.source.architecture, in_context.LENGTH - 1
    if architecture.context < in_context.CONTEXT:
        raise UserError(
            f"{model.id} takes {architecture.context} tokens, and the in-context score needs {in_context.CONTEXT}"
        )
    rows: list[np.ndarray] = []
    counts: collections.Counter[str] = collections.Counter()
    found = read_corpus(job.options.documents, inputs.reading(job.options, model.source), counts)
    with contextlib.closing(found) as documents:  # type: ignore[type-var]
        for name, content, *_ in documents:
            if not isinstance(content, np.ndarray):
                text = (
                    content[:_OPENING] if isinstance(content, str) else "".join(itertools.islice(content, 1))[:_OPENING]
                )
                (content,) = model.source.need_tokenizer("read documents").encode([text])
            if len(content) < needed:
                counts[f"documents of fewer than {needed} tokens, left out"] += 1
                continue
            require_known(name, content[:needed], architecture.vocab)
            rows.append(np.r_[architecture.beginning_of_text, content[:needed]].astype(np.int32))
            if len(rows) == job.options.max_documents:
                break
    if len(rows) < 2:
        raise UserError(
            f"documents: the in-context score needs two or more of at least {needed} tokens; "
            f"{len(rows)} are that long, and {counts.total():,} are too short or unreadable"
        )
    return np.array(rows), counts


def _in_context(job: HeadsJob, model: Model, heads: pa.Table, documents: np.ndarray, counts: dict[str, int]) -> None:
    digest, options = hashlib.sha256(documents.data).hexdigest(), job.options
    if not job.is_due(ICL, model, [model.root / ICL_TABLE], documents=digest):
        return

    def ask(part: np.ndarray, mask: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
        return [in_context.in_context_scores(job.language_model(model), part[new], mask)]

    top = top_heads(job, model, "cmr_distance")
    draws = [in_context.random_heads(len(heads), len(top), options.seed, draw) for draw in range(options.icl_draws)]
    scores, journals = [], []
    with progress.bar("In-context score", (2 + len(draws)) * len(documents), "document") as bar:
        for chosen in (top[:0], top, *draws):
            mask = np.isin(np.arange(len(heads)), chosen).reshape(model.record.layers, -1)
            journals.append(journal := Journal(job, model, ("in context", *chosen.tolist()), score=np.float64))
            parts = []
            for part in np.split(documents, range(_DOCUMENTS_AT_ONCE, len(documents), _DOCUMENTS_AT_ONCE)):
                parts.append(journal(window_hashes(part), functools.partial(ask, part, mask)).score)
                journal.flush()
                bar.update(len(part))
            scores.append(np.concatenate(parts))
    rows = in_context.compare(scores[0], scores[1], np.array(scores[2:]))
    for row, chosen in zip(rows, (top[:0], top, top[:0], *draws), strict=True):
        row["heads_knocked_out"] = " ".join(heads["label"].take(chosen).to_pylist())
    job.remember("documents")
    files = {model.root / ICL_TABLE: functools.partial(sheets.write_csv, rows)}
    job.commit(ICL, model, InContext(digest, len(top), dict(counts)), files)
    for journal in journals:
        journal.forget()
