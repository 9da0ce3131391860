"""`memojax heads`: heads.csv and icl.csv for each model, one model at a time."""

import collections
import contextlib
import functools
import hashlib
import itertools

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.data.corpus import require_known
from memojax.data.documents import read_corpus
from memojax.errors import UserError
from memojax.heads import in_context
from memojax.heads.survey import ranked, survey, top_count
from memojax.study import inputs, sheets
from memojax.study.job import Job, Model
from memojax.study.journal import Journal

# Enough characters for a document's first 512 tokens, unless tokens are very long.
_OPENING = 1 << 16
_DOCUMENTS_AT_ONCE = 32


def score_heads(job: Job, models: list[Model]) -> None:
    for model in models:
        model.require_unchanged()
        _ = model.source.architecture
    for model in models:
        documents = _documents(job, model) if job.config.documents else None
        heads = head_table(job, model)
        if documents is not None:
            _in_context(job, model, heads, *documents)
    job.unload()


def head_table(job: Job, model: Model) -> pa.Table:
    """heads.csv, which is made if it is missing."""
    if not (model.paths.heads.exists() and model.paths.pattern.exists()):
        found = survey(job.language_model(model), job.option("prompts"))
        job.register(model)
        model.entry["heads"] = found.facts
        job.freeze("heads")
        job.save()
        job.folder.write(
            model.paths.pattern, lambda path: np.savez_compressed(path, prompt=found.prompt, pattern=found.pattern)
        )
        job.folder.write(model.paths.heads, functools.partial(sheets.write_csv, found.table.to_pylist()))
    return sheets.read_csv(model.paths.heads)


def _documents(job: Job, model: Model) -> tuple[np.ndarray, dict[str, int]]:
    """Returns the first documents that are long enough, each behind the token that begins a text."""
    architecture, needed = model.source.architecture, in_context.LENGTH - 1
    if architecture.context < in_context.CONTEXT:
        raise UserError(
            f"{model.id} takes {architecture.context} tokens, and the in-context score needs {in_context.CONTEXT}"
        )
    rows: list[np.ndarray] = []
    counts: collections.Counter[str] = collections.Counter()
    found = read_corpus(job.config.documents, inputs.reading(job.config, model.source), counts)
    with contextlib.closing(found) as documents:  # type: ignore[type-var]
        for name, content in documents:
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
            if len(rows) == job.option("max_documents"):
                break
    if len(rows) < 2:
        raise UserError(
            f"documents: the in-context score needs two or more of at least {needed} tokens; "
            f"{len(rows)} are that long, and {counts.total():,} are too short or unreadable"
        )
    return np.array(rows), counts


def _in_context(job: Job, model: Model, heads: pa.Table, documents: np.ndarray, counts: dict[str, int]) -> None:
    digest = hashlib.sha256(documents.data).hexdigest()
    if model.entry.get("icl", {}).get("sha256", digest) != digest:
        raise UserError(f"documents: they are not those that {model.paths.icl} was made from; choose another --out")
    if model.paths.icl.exists():
        return
    if not (top := ranked(heads, "cmr_distance")[: top_count(len(heads))]).size:
        raise UserError(f"every head of {model.id} has a flat lag curve, so none can be called CMR-like")
    draws = [
        in_context.random_heads(len(heads), len(top), job.option("seed"), draw)
        for draw in range(job.option("icl_draws"))
    ]
    scores, journals = [], []
    with progress.bar("In-context score", (2 + len(draws)) * len(documents), "document") as bar:
        for chosen in (top[:0], top, *draws):
            mask = np.isin(np.arange(len(heads)), chosen).reshape(model.entry["layers"], -1)
            journals.append(journal := _journal(job, model, mask))
            parts = []
            for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
                parts.append(journal(documents[start : start + _DOCUMENTS_AT_ONCE]).view(np.float64))
                journal.flush()
                bar.update(len(parts[-1]))
            scores.append(np.concatenate(parts))
    rows = in_context.compare(scores[0], scores[1], np.array(scores[2:]))
    for row, chosen in zip(rows, (top[:0], top, top[:0], *draws), strict=True):
        row["heads_knocked_out"] = " ".join(heads["label"].take(chosen).to_pylist())
    model.entry["icl"] = {"sha256": digest, "heads": len(top), "counts": counts}
    job.freeze("icl")
    job.remember("documents")
    job.save()
    job.folder.write(model.paths.icl, functools.partial(sheets.write_csv, rows))
    for journal in journals:
        journal.forget()


def _journal(job: Job, model: Model, mask: np.ndarray) -> Journal:
    topic = f"-icl-{hashlib.sha256(mask.data).hexdigest()[:16]}"
    return Journal(
        job,
        model,
        topic,
        lambda lm, rows: in_context.in_context_scores(lm, rows, mask).astype(np.float64).view(np.uint64),
        np.uint64,
    )
