"""`memojax scan`: tests a corpus's windows, all or a sample, and writes what was found."""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from memojax import devices, progress
from memojax.audit import listings
from memojax.audit.outcome import Outcome, categorize
from memojax.audit.rates import rates
from memojax.audit.windows import Cutting, Windows, choose_windows, near_miss_floor
from memojax.data.corpus import Corpus
from memojax.errors import UserError
from memojax.memorization import greedy
from memojax.model.model import LanguageModel
from memojax.shapes import PREFIX, SUFFIX
from memojax.study import inputs, scanning, sheets, tables
from memojax.study.job import Job, Model
from memojax.study.journal import Journal, blocks

# Raise this whenever the same corpus and options would give other numbers.
RULES = 2
# samples.parquet has the hits, and this many other windows for a study to draw Non-Memo from.
_BACKGROUND = 20_000


def audit(job: Job) -> None:
    config = job.config
    signature = [inputs.corpus_signature(config, paths) for paths in (config.corpus, config.heldout)]
    for model in job.models:
        model.require_unchanged()
        reference = Model(config.reference_model, "reference", job.folder, {}) if config.reference_model else None
        own = [*signature, model.signature(), *([reference.id, reference.signature()] if reference else [])]
        stored = model.entry.get("audit", {})
        done = all(model.paths.audit(name).exists() for name in ("windows", "documents", "passages", "near_misses"))
        if not done or stored.get("rules") != RULES or None in own or stored["signature"] != own:
            lengths = config.prefix_length, config.suffix_length, config.stride
            cutting = Cutting(*lengths, model.source.lead, bool(config.chat_template))
            _check(model, reference, cutting)
            _audit(job, model, reference, cutting, own)


def _check(model: Model, reference: Model | None, cutting: Cutting) -> None:
    for one in filter(None, (model, reference)):
        _ = one.source.weight_files
        if (length := len(cutting.lead) + cutting.length) > (context := one.source.architecture.context):
            raise UserError(f"a window of {length} tokens does not fit the context of {one.id}, which is {context}")
    # Fine-tuning often adds a few tokens; any other difference changes what the ids mean.
    ours, theirs = model.source.tokenizer, reference and reference.source.tokenizer
    if reference and ours and theirs and theirs.vocabulary.items() - ours.vocabulary.items():
        raise UserError(f"reference_model: {reference.id} has another tokenizer than {model.id}")


def _require_same(job: Job, model: Model, what: str, digest: str) -> str:
    stored = model.entry.get("audit", {})
    if stored.get("rules") == RULES and stored["sha256"].get(what, digest) != digest:
        raise UserError(
            f"{what} is not the one that the audit in {job.folder.root} was made with; choose another --out"
        )
    return digest


def _ask(lm: LanguageModel, packed: np.ndarray) -> np.ndarray:
    """Each row holds the lengths of its context and its continuation, then their tokens, then padding."""
    contexts = [row[2 : 2 + row[0]] for row in packed]
    continuations = [row[2 + row[0] :][: row[1]] for row in packed]
    return greedy.matches(lm, contexts, continuations, near_miss_floor(packed[:, 1])) + 1


def _matches(job: Job, model: Model, windows: Windows, cutting: Cutting, title: str) -> np.ndarray:
    """The journal is kept, so a reference model or held-out text can be added without testing the rest again."""
    journal, matches = Journal(job, model, f"-audit-{RULES}", _ask, np.int32), np.full(len(windows), -1, np.int32)
    with progress.bar(title, len(windows)) as bar:
        for rows in blocks(np.arange(len(windows)), times=2):
            packed = np.zeros((len(rows), 2 + len(cutting.lead) + cutting.length), np.int32)
            for row, given, wanted in zip(packed, *windows[rows].pairs(), strict=True):
                row[: 2 + len(given) + len(wanted)] = np.r_[len(given), len(wanted), given, wanted]
            known = packed[:, 2:].max(1) < model.source.architecture.vocab  # A reference model lacks added tokens.
            matches[rows[known]] = journal(packed[known]) - 1
            journal.flush()
            bar.update(len(rows))
    return matches


def _test(job: Job, model: Model, corpus: Corpus, cutting: Cutting, audited: Corpus, title: str) -> Outcome:
    windows = choose_windows(corpus, cutting, job.config.sample, job.option("seed"))
    matches = _matches(job, model, windows, cutting, title)
    categories = categorize(windows, matches == windows.suffixes, model.source.tokenizer)
    return Outcome(windows, matches, categories, windows.copies_in(audited))


def _heldout(
    job: Job, model: Model, cutting: Cutting, audited: Corpus, paths: Sequence[str]
) -> tuple[str, dict[str, Any]]:
    counts: collections.Counter[str] = collections.Counter()
    with inputs.open_corpus(job.config, model.source, counts, paths) as corpus:
        digest = _require_same(job, model, "heldout", corpus.digest)
        outcome = _test(job, model, corpus, cutting, audited, "Held-out text")
        leaks = {"also_in_corpus": int((outcome.duplicates > 0).sum()), "counts": counts}
        found = rates(outcome, cutting.length)
        return digest, {name: value for name, value in found.items() if name != "by_duplicates"} | leaks


def _set_aside(job: Job, model: Model) -> None:
    """Keeps an audit that was made by older rules beside the new one, in a folder of its own."""
    old, folder = model.entry.pop("audit"), model.paths.audit("").parent
    job.folder.write(folder / "rates.json", functools.partial(sheets.write_json, old))
    studied = model.paths.attention.exists() or not model.paths.samples.exists()

    def move() -> None:
        if not studied:
            model.paths.samples.replace(folder / model.paths.samples.name)
        folder.rename(Path(f"{folder}-rules-{old.get('rules', 1)}"))

    devices.on_leader(move)


def _audit(job: Job, model: Model, reference: Model | None, cutting: Cutting, signature: list[str | None]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    with inputs.open_corpus(job.config, model.source, counts) as corpus:
        digests = {"corpus": _require_same(job, model, "corpus", corpus.digest)}
        shape = {"prefix": cutting.prefix, "suffix": cutting.suffix, "stride": cutting.stride}
        facts: dict[str, Any] = {
            "rules": RULES,
            "signature": signature,
            "sha256": digests,
            "shape": shape | {"near": near_miss_floor(cutting.suffix)},
            "counts": counts,
        }
        if reference:
            digests["reference_model"] = _require_same(job, model, "reference_model", reference.source.digest)
        if job.config.heldout:
            digests["heldout"], facts["heldout"] = _heldout(job, model, cutting, corpus, job.config.heldout)
        outcome = _test(job, model, corpus, cutting, corpus, "Auditing")
        if reference:
            windows = outcome.windows
            outcome.before = _matches(job, reference, windows, cutting, "Reference model") == windows.suffixes
            facts["reference_model"] = reference.id
        job.unload()

        job.register(model)
        if "audit" in model.entry and model.entry["audit"].get("rules") != RULES:
            _set_aside(job, model)
        job.freeze("audit")
        job.remember("model", "corpus", "reference_model", "heldout", "skip_unreadable")
        job.save()
        listed = {
            "windows": listings.window_table(outcome),
            "documents": listings.document_table(outcome),
            "passages": listings.passage_table(outcome, model.source.tokenizer),
            "near_misses": listings.near_miss_table(outcome, model.source.tokenizer),
        }
        for name, table in listed.items():
            job.folder.write(model.paths.audit(name), functools.partial(pq.write_table, table, compression="zstd"))
        if cutting[:2] == (PREFIX, SUFFIX) and model.source.tokenizer and not model.paths.samples.exists():
            _store_samples(job, model, outcome, counts)
        model.entry["audit"] = facts | rates(outcome, cutting.length) | {"passages": len(listed["passages"])}
        job.save()


def _store_samples(job: Job, model: Model, outcome: Outcome, counts: dict[str, int]) -> None:
    """A study takes only whole windows, and it bars end-of-text, so a hit whose suffix holds that is left out."""
    windows, corpus = outcome.windows, outcome.windows.corpus
    whole = windows.prefixes + windows.suffixes == PREFIX + SUFFIX
    hits = np.flatnonzero(whole & outcome.memorized)
    hits = hits[~np.isin(corpus.windows(windows.splits[hits], SUFFIX), model.source.architecture.end_of_text).any(1)]
    others = np.random.default_rng(job.option("seed")).permutation(np.flatnonzero(whole & ~outcome.memorized))
    if not (rows := np.sort(np.r_[hits, others[:_BACKGROUND]])).size:
        return
    samples = scanning.table_at(corpus, model.source, job.config, windows.positions[rows], outcome.memorized[rows])
    samples.columns["sequence_duplicates"][:] = outcome.duplicates[rows]
    scanning.describe(samples, corpus, model.source)
    model.entry["lead"] = list(model.source.lead)
    tables.store(job, model, inputs.Input(samples, corpus.digest, counts))
    model.samples = None
