"""`memojax scan`: tests a corpus's windows, all or a sample, and writes what was found."""

import collections
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from memojax import progress
from memojax.audit import listings
from memojax.audit.options import AuditOptions
from memojax.audit.outcome import Outcome, categorize
from memojax.audit.rates import by_duplicates, rates
from memojax.audit.records import AUDIT, RULES, TABLES, Audited, Cut, Heldout, table_path
from memojax.audit.windows import Cutting, Windows, choose_windows
from memojax.data.corpus import Corpus
from memojax.data.features import complete_features
from memojax.data.hashing import pair_hashes
from memojax.data.table import write_samples
from memojax.errors import UserError
from memojax.memorization import greedy
from memojax.runs import inputs, sheets
from memojax.runs.folder import Writer
from memojax.runs.job import Job
from memojax.runs.journal import Journal, blocks
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.shapes import Rows, Shape

# samples.parquet has the hits, and this many other windows for a study to draw Non-Memo from.
_BACKGROUND = 20_000


class AuditJob(Job[AuditOptions]):
    kind = AuditOptions
    stages = (AUDIT,)


def audit(job: AuditJob, is_studied: Callable[[Model], bool]) -> None:
    """The table of a model that `is_studied` is left as it is."""
    options = job.options
    if not options.corpus:
        raise UserError("scan needs --corpus, the text to audit; `memojax search` finds windows for a study")
    corpora = [inputs.corpus_signature(paths) for paths in (options.corpus, options.heldout)]
    reference = Model(options.reference_model, job.folder.root) if options.reference_model else None
    for model in job.models:
        model.require_unchanged()
        signature = [*corpora, model.signature(), *([reference.id, reference.signature()] if reference else [])]
        stored, due = AUDIT.of(model), job.is_due(AUDIT, model, [table_path(model, name) for name in TABLES])
        if due or not stored or (stored.rules, stored.signature) != (RULES, signature) or None in signature:
            _check(job, model, reference)
            replaces = not model.table.exists() or (stored and stored.rules != RULES and not is_studied(model))
            _audit(job, model, reference, signature, bool(replaces))


def _cutting(job: AuditJob, model: Model) -> Cutting:
    options = job.options
    return Cutting(
        options.prefix_length, options.suffix_length, options.stride, model.source.lead, options.chat_template
    )


def _check(job: AuditJob, model: Model, reference: Model | None) -> None:
    length = len(model.source.lead) + _cutting(job, model).length
    for one in filter(None, (model, reference)):
        _ = one.source.weight_files
        if length > (context := one.source.architecture.context):
            raise UserError(f"a window of {length} tokens does not fit the context of {one.id}, which is {context}")
    # Fine-tuning often adds a few tokens; any other difference changes what the ids mean.
    ours, theirs = model.source.tokenizer, reference and reference.source.tokenizer
    if reference and ours and theirs and theirs.vocabulary.items() - ours.vocabulary.items():
        raise UserError(f"reference_model: {reference.id} has another tokenizer than {model.id}")


def _matches(job: AuditJob, model: Model, windows: Windows, title: str) -> np.ndarray:
    """The journal is kept, so a reference model or held-out text can be added without testing the rest again."""

    def ask(some: Windows, new: Rows) -> list[np.ndarray]:
        lm, found = job.language_model(model), np.full(len(new), -1)
        known = np.array(
            [max(map(np.max, pair)) < lm.architecture.vocab for pair in zip(*some[new].pairs(), strict=True)]
        )
        asked = some[new[known]]  # A reference model may lack tokens that were added in fine-tuning.
        found[known] = greedy.matches(lm, *asked.pairs(), greedy.near_miss_floor(asked.suffixes))
        return [found]

    journal, matches = Journal(job, model, ("matches", RULES), matches=np.int32), np.empty(len(windows), np.int32)
    with progress.bar(title, len(windows)) as bar:
        for rows in blocks(np.arange(len(windows)), times=2):
            matches[rows] = journal(pair_hashes(*windows[rows].pairs()), functools.partial(ask, windows[rows])).matches
            journal.flush()
            bar.update(len(rows))
    return matches


def _test(job: AuditJob, model: Model, corpus: Corpus, audited: Corpus, title: str) -> Outcome:
    windows = choose_windows(corpus, _cutting(job, model), job.options.sample, job.options.seed)
    matches = _matches(job, model, windows, title)
    categories = categorize(windows, matches == windows.suffixes, model.source.tokenizer)
    return Outcome(windows, matches, categories, windows.copies_in(audited))


def _audit(job: AuditJob, model: Model, reference: Model | None, signature: list[str | None], replaces: bool) -> None:
    options, cutting, heldout = job.options, _cutting(job, model), None
    counts: inputs.Counts = collections.Counter()
    with inputs.open_corpus(options.corpus, options, model.source, counts) as corpus:
        digests = {"corpus": corpus.digest} | ({"reference_model": reference.source.digest} if reference else {})
        job.is_due(AUDIT, model, (), **digests)
        if options.heldout:
            its_counts: inputs.Counts = collections.Counter()
            with inputs.open_corpus(options.heldout, options, model.source, its_counts) as other:
                job.is_due(AUDIT, model, heldout=other.digest)
                digests["heldout"], found = other.digest, _test(job, model, other, corpus, "Held-out text")
                seen = int((found.duplicates > 0).sum())
                heldout = Heldout(**vars(rates(found, cutting.length, its_counts)), also_in_corpus=seen)
        outcome = _test(job, model, corpus, corpus, "Auditing")
        if reference:
            outcome.before = _matches(job, reference, outcome.windows, "Reference model") == outcome.windows.suffixes
        job.unload()
        tables = {
            "windows": listings.window_table(outcome),
            "documents": listings.document_table(outcome),
            "passages": listings.passage_table(outcome, model.source.tokenizer),
            "near_misses": listings.near_miss_table(outcome, model.source.tokenizer),
        }
        files = _set_aside(model) | (_samples(job, model, outcome) if replaces else {})
        files |= {
            table_path(model, n): functools.partial(pq.write_table, t, compression="zstd") for n, t in tables.items()
        }
        facts = Audited(
            **vars(rates(outcome, cutting.length, counts)),
            rules=RULES,
            signature=signature,
            sha256=digests,
            shape=Cut(*cutting[:3], greedy.near_miss_floor(cutting.suffix)),
            by_duplicates=by_duplicates(outcome),
            passages=len(tables["passages"]),
            heldout=heldout,
            reference_model=options.reference_model,
        )
    job.remember("model", "reference_model", "heldout", "skip_unreadable", *["corpus"] * replaces)
    job.commit(AUDIT, model, facts, files)


def _set_aside(model: Model) -> dict[Path, Writer]:
    """An audit that was made by older rules is kept beside the new one, in a folder of its own."""
    if not (old := AUDIT.of(model)) or old.rules == RULES:
        return {}
    folder = model.root / f"audit-rules-{old.rules}"
    paths = filter(Path.exists, [model.table, *(table_path(model, name) for name in TABLES)])
    files: dict[Path, Writer] = {folder / path.name: functools.partial(shutil.copyfile, path) for path in paths}
    return files | {folder / "rates.json": functools.partial(sheets.write_json, dump(old))}


def _samples(job: AuditJob, model: Model, outcome: Outcome) -> dict[Path, Writer]:
    """A study takes only whole windows, and it bars end-of-text, so a hit whose suffix holds that is left out."""
    windows, corpus, source = outcome.windows, outcome.windows.corpus, model.source
    shape = Shape(job.options.prefix_length, job.options.suffix_length)
    whole = windows.prefixes + windows.suffixes == shape.length
    hits = np.flatnonzero(whole & outcome.memorized)
    hits = hits[~np.isin(corpus.windows(windows.splits[hits], shape.suffix), source.architecture.end_of_text).any(1)]
    others = np.random.default_rng(job.options.seed).permutation(np.flatnonzero(whole & ~outcome.memorized))
    if not source.tokenizer or not (rows := np.sort(np.r_[hits, others[:_BACKGROUND]])).size:
        return {}
    samples = corpus.table(windows.positions[rows], shape, source.tokenizer, source.architecture.vocab)
    samples.record_verdicts(np.arange(len(rows)), outcome.memorized[rows])
    samples.columns["sequence_duplicates"][:] = outcome.duplicates[rows]
    complete_features(samples, np.ones(len(rows), bool), source.tokenizer.decode, "builtin")
    stamp = model.stamp(shape)._replace(corpus_sha256=corpus.digest)
    return {model.table: lambda path: write_samples(path, samples, outcome.categories[rows], stamp)}
