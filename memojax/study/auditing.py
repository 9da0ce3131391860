"""`memojax scan`: tests a corpus's windows, all or a sample, and writes what was found."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from memojax import progress
from memojax.audit import listings
from memojax.audit.rates import rates
from memojax.audit.windows import Shape, Tested, categorize, choose_windows
from memojax.errors import UserError
from memojax.samples.corpus import Corpus
from memojax.samples.listing import list_files
from memojax.shapes import PREFIX, SUFFIX
from memojax.study import inputs, scanning, tables
from memojax.study.job import Job, Model, file_signature
from memojax.study.journal import Journal, blocks

# samples.parquet has the hits, and this many other windows for a study to draw Non-Memo from.
_BACKGROUND = 20_000


def audit(job: Job) -> None:
    shape = Shape(*map(job.option, ("prefix_length", "suffix_length", "stride")))
    for model in job.models:
        reference = (
            Model(job.config.reference_model, "reference", job.folder, {}) if job.config.reference_model else None
        )
        signature = [file_signature(list_files(paths)) for paths in (job.config.corpus, job.config.heldout)]
        signature += [reference.id, reference.signature() or ""] if reference else []
        done = all(model.paths.audit(name).exists() for name in ("windows", "documents", "passages", "near_misses"))
        if not done or model.entry.get("audit", {}).get("signature") != signature:
            _check(model, reference, shape)
            _audit(job, model, reference, shape, signature)


def _check(model: Model, reference: Model | None, shape: Shape) -> None:
    ours = model.source.need_tokenizer("read a corpus")
    for one in filter(None, (model, reference)):
        _ = one.source.weight_files
        if shape.length > (context := one.source.architecture.context):
            raise UserError(
                f"a window of {shape.length} tokens does not fit the context of {one.id}, which is {context}"
            )
    # Fine-tuning often adds a few tokens; any other difference changes what the ids mean.
    if reference and (theirs := reference.source.tokenizer) and theirs.vocabulary.items() - ours.vocabulary.items():
        raise UserError(f"reference_model: {reference.id} has another tokenizer than {model.id}")


def _require_same(job: Job, model: Model, what: str, digest: str) -> str:
    if model.entry.get("audit", {}).get("sha256", {}).get(what, digest) != digest:
        raise UserError(
            f"{what} is not the one that the audit in {job.folder.root} was made with; choose another --out"
        )
    return digest


def _matches(job: Job, model: Model, corpus: Corpus, shape: Shape, positions: np.ndarray, title: str) -> np.ndarray:
    """The journal is kept, so a reference model or held-out text can be added without testing the rest again."""
    journal = Journal(
        job,
        model,
        f"-audit-{shape.prefix}-{shape.suffix}",
        lambda lm, rows: lm.matches(rows, shape.prefix, shape.near) + 1,
        np.int32,
    )
    matches = np.full(len(positions), -1, np.int32)
    with progress.bar(title, len(positions)) as bar:
        for rows in blocks(np.arange(len(positions)), times=2):
            windows = corpus.windows(positions[rows], shape.length)
            known = windows.max(1) < model.source.architecture.vocab  # A reference model lacks added tokens.
            matches[rows[known]] = journal(windows[known]) - 1
            journal.flush()
            bar.update(len(rows))
    return matches


def _test(job: Job, model: Model, corpus: Corpus, shape: Shape, audited: Corpus, title: str) -> Tested:
    positions = choose_windows(corpus, shape, job.config.sample, job.option("seed"))
    matches = _matches(job, model, corpus, shape, positions, title)
    categories = categorize(
        corpus, model.source.need_tokenizer("read a corpus"), shape, positions, matches == shape.suffix
    )
    duplicates = audited.count_runs(corpus.hashes(positions + shape.prefix, shape.suffix), shape.suffix)
    return Tested(corpus, shape, positions, matches, categories, duplicates)


def _heldout(job: Job, model: Model, shape: Shape, audited: Corpus, paths: Sequence[str]) -> tuple[str, dict[str, Any]]:
    counts: collections.Counter[str] = collections.Counter()
    with inputs.open_corpus(job.config, model.source, counts, paths) as corpus:
        digest = _require_same(job, model, "heldout", corpus.digest)
        tested = _test(job, model, corpus, shape, audited, "Held-out text")
        leaks = {"also_in_corpus": int((tested.duplicates > 0).sum()), "counts": counts}
        return digest, {name: value for name, value in rates(tested).items() if name != "by_duplicates"} | leaks


def _audit(job: Job, model: Model, reference: Model | None, shape: Shape, signature: list[str]) -> None:
    tokenizer = model.source.need_tokenizer("read a corpus")
    counts: collections.Counter[str] = collections.Counter()
    with inputs.open_corpus(job.config, model.source, counts) as corpus:
        digests = {"corpus": _require_same(job, model, "corpus", corpus.digest)}
        facts: dict[str, Any] = {
            "signature": signature,
            "sha256": digests,
            "shape": shape._asdict() | {"near": shape.near},
            "counts": counts,
        }
        if reference:
            digests["reference_model"] = _require_same(job, model, "reference_model", reference.source.digest)
        if job.config.heldout:
            digests["heldout"], facts["heldout"] = _heldout(job, model, shape, corpus, job.config.heldout)
        tested = _test(job, model, corpus, shape, corpus, "Auditing")
        if reference:
            tested.before = _matches(job, reference, corpus, shape, tested.positions, "Reference model") == shape.suffix
            facts["reference_model"] = reference.id
        job.unload()

        job.register(model)
        job.freeze("audit")
        job.remember("model", "corpus", "reference_model", "heldout")
        job.save()
        listed = {
            "windows": listings.window_table(tested),
            "documents": listings.document_table(tested),
            "passages": listings.passage_table(tested, tokenizer),
            "near_misses": listings.near_miss_table(tested, tokenizer),
        }
        for name, table in listed.items():
            job.folder.write(model.paths.audit(name), functools.partial(pq.write_table, table, compression="zstd"))
        if (shape.prefix, shape.suffix) == (PREFIX, SUFFIX) and not model.paths.samples.exists():
            _store_samples(job, model, tested, counts)
        model.entry["audit"] = facts | rates(tested) | {"passages": len(listed["passages"])}
        job.save()


def _store_samples(job: Job, model: Model, tested: Tested, counts: dict[str, int]) -> None:
    others = np.random.default_rng(job.option("seed")).permutation(np.flatnonzero(~tested.memorized))[:_BACKGROUND]
    rows = np.sort(np.r_[np.flatnonzero(tested.memorized), others])
    samples = scanning.table_at(tested.corpus, model.source, job.config, tested.positions[rows], tested.memorized[rows])
    samples.columns["sequence_duplicates"][:] = tested.duplicates[rows]
    scanning.describe(samples, tested.corpus, model.source)
    tables.store(job, model, inputs.Input(samples, tested.corpus.digest, counts))
    model.samples = None
