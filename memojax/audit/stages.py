"""`memojax scan`: tests a corpus with each model, and writes what was found."""

import collections
import contextlib
import functools
import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.audit import checkpoints, handover, listings, membership, rates
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner
from memojax.audit.options import ALL, NONE, AuditOptions
from memojax.audit.outcome import Outcome, Questions, examine
from memojax.audit.records import AUDIT, RULES, TABLES, Audited, Cut, Heldout, table_path
from memojax.audit.secrets import read_listed
from memojax.audit.spans import Cutting
from memojax.data.corpus import Corpus
from memojax.data.documents import with_names
from memojax.errors import NothingToTest, UserError
from memojax.memorization.greedy import near_miss_floor
from memojax.runs import inputs, sheets
from memojax.runs.folder import RunFolder, Writer
from memojax.runs.job import Given, Job
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.shapes import PAPER

_MEASURING = ("temperature", "top_k", "attempts", "secret_pattern", "secrets")  # Another value makes the audit anew.


class AuditJob(Job[AuditOptions]):
    kind = AuditOptions
    stages = (AUDIT,)

    def __init__(self, folder: RunFolder, given: Given, beside: Job | None = None) -> None:
        models = tuple(one for id_ in given.get("model", ()) for one in checkpoints.expanded(id_))
        super().__init__(folder, {**given, "model": models} if models else given, beside)


def audit(job: AuditJob, is_studied: Callable[[Model], bool]) -> None:
    """The table of windows of a model that `is_studied` is left as it is."""
    options = job.options
    if not options.corpus:
        raise UserError("scan needs --corpus, the text to audit; `memojax search` finds windows for a study")
    detector = Detector(options.secret_pattern, read_listed(options.secrets))
    asked = [*(getattr(options, name) for name in _MEASURING), detector.listed]
    shared = [
        *map(inputs.corpus_signature, (options.corpus, options.heldout)),
        hashlib.sha256(repr(asked).encode()).hexdigest(),
    ]
    models, due = checkpoints.in_order(job.models), {}
    references, named = dict[str, Model](), job.named_models() if "model" in job.given else []
    for model in models:
        stored, gone = AUDIT.of(model), Path(model.id).is_absolute() and not Path(model.id).exists()
        if gone and model not in named and stored and stored.signature[:3] == shared:
            continue  # A Trainer deletes its older checkpoints, and their results stand.
        model.require_unchanged()
        reference = _reference(job, model, references)
        signature = [*shared, model.signature(), *([reference.id, reference.signature()] if reference else [])]
        lacks = job.is_due(AUDIT, model, [table_path(model, name) for name in TABLES])
        if lacks or not stored or (stored.rules, stored.signature) != (RULES, signature) or None in signature:
            due[model] = reference, signature, _cutting(options, model, reference)
    for model, (reference, signature, cutting) in due.items():
        stored = AUDIT.of(model)
        replaces = not model.table.exists() or bool(stored and stored.rules != RULES and not is_studied(model))
        _audit(job, model, reference, cutting, detector, signature, replaces)
    if len(models) > 1:
        path, source = table_path(models[-1], checkpoints.FIRST_LEAKS), [(one.id, AUDIT.of(one)) for one in models]
        job.folder.derive(path, source, lambda to: pq.write_table(checkpoints.first_leaks(models), to))


def _reference(job: AuditJob, model: Model, known: dict[str, Model]) -> Model | None:
    """Returns the model that the user named, or else an adapter's base."""
    named = job.options.reference_model
    if named and named.lower() != NONE:
        return known.setdefault(named, Model(named, job.folder.root))
    if named or not (base := model.source.base):
        return None
    reference = known.setdefault(base.name, Model(base.name, job.folder.root))
    reference.source = base
    return reference


def _cutting(options: AuditOptions, model: Model, reference: Model | None) -> Cutting:
    """Also refuses models that cannot be audited so, before any is loaded."""
    prefix, both = (
        PAPER.prefix if options.prefix_length == ALL else int(options.prefix_length),
        [model, reference or model],
    )
    for one in both:
        _ = one.source.weight_files
        if (length := len(model.source.lead) + prefix + options.suffix_length) > (
            context := one.source.architecture.context
        ):
            raise UserError(f"a window of {length} tokens does not fit the context of {one.id}, which is {context}")
    # Fine-tuning often adds a few tokens; any other difference changes what the ids mean.
    ours, theirs = (one.source.tokenizer for one in both)
    if reference and ours and theirs and theirs.vocabulary.items() - ours.vocabulary.items():
        raise UserError(f"reference_model: {reference.id} has another tokenizer than {model.id}")
    shown = model.source.lead, options.chat_template, min(one.source.architecture.context for one in both)
    return Cutting(prefix, options.suffix_length, options.stride, *shown, options.prefix_length == ALL)


def _questions(
    job: AuditJob, model: Model, corpus: Corpus, cutting: Cutting, detector: Detector | None, counts: inputs.Counts
) -> Questions:
    """`counts` is told what cannot be tested."""
    questions = Questions(corpus, cutting, job.options, model.source.tokenizer, detector)
    layout = questions.layout
    untested = {
        f"records longer than the model's context of {cutting.context:,} tokens, of which only the start was tested": (
            corpus.answers[~layout.fits(), 0]
        ),
        "records of fewer than two tokens, not tested": np.flatnonzero(layout.ends - layout.starts < 2),
    }
    for what, documents in untested.items():
        if names := list(dict.fromkeys(corpus.names[document] for document in documents)):
            counts[with_names(what, names, len(names))] = len(names)
    if detector and not model.source.tokenizer:
        counts["records not searched for secrets, since the model has no tokenizer"] = len(corpus.ids)
    elif detector and (lacking := set(detector.listed) - set(questions.secrets.texts)):
        counts["of the secrets in --secrets were not found in what was searched, and so not tested"] = len(lacking)
    if not len(questions.windows):
        raise NothingToTest(
            "nothing could be tested" + "".join(f"; {count:,} {what}" for what, count in counts.items())
        )
    return questions


def _audit(
    job: AuditJob,
    model: Model,
    reference: Model | None,
    cutting: Cutting,
    detector: Detector,
    signature: list[str | None],
    replaces: bool,
) -> None:
    options, digests = job.options, {"reference_model": reference.source.digest} if reference else {}
    counts: dict[str, inputs.Counts] = collections.defaultdict(collections.Counter)
    with contextlib.ExitStack() as stack:
        asked = {}
        for name, paths in {"corpus": options.corpus, "heldout": options.heldout}.items():
            if paths:
                corpus = stack.enter_context(inputs.open_corpus(paths, options, model.source, counts[name]))
                digests[name] = corpus.digest
                job.is_due(AUDIT, model, (), **digests)
                asked[name] = _questions(
                    job, model, corpus, cutting, detector if name == "corpus" else None, counts[name]
                )
        before = _examine(job, reference, asked, "Reference model") if reference else {}
        found = _examine(job, model, asked, "Auditing")
        for name, one in before.items():
            found[name].before = one

        outcome, heldout, corpus = found["corpus"], found.get("heldout"), asked["corpus"].corpus
        duplicates = outcome.questions.windows.copies_in(corpus)
        tables = {
            "windows": listings.window_table(outcome, duplicates),
            "documents": listings.document_table(outcome),
            "passages": listings.passage_table(outcome, duplicates),
            "near_misses": listings.near_miss_table(outcome, duplicates),
            "answers": listings.answer_table(outcome),
            "secrets": listings.secret_table(outcome),
            "cases": handover.case_table(outcome, heldout),
        }
        facts = Audited(
            **vars(rates.window_rates(outcome, counts["corpus"])),
            rules=RULES,
            signature=signature,
            sha256=digests,
            shape=Cut(options.prefix_length, cutting.suffix, cutting.stride, near_miss_floor(cutting.suffix)),
            by_duplicates=rates.by_duplicates(outcome, duplicates),
            passages=len(tables["passages"]),
            reference_model=reference.id if reference else None,
            records=rates.record_counts(outcome),
            secrets=rates.secret_counts(outcome),
        )
        if heldout:
            seen, own = int((heldout.questions.windows.copies_in(corpus) > 0).sum()), rates.record_counts(heldout)
            facts.heldout = Heldout(
                **vars(rates.window_rates(heldout, counts["heldout"])), also_in_corpus=seen, records=own
            )
            tables["membership"], keys = listings.membership_table(outcome, heldout)
            facts.membership = _separations(tables["membership"].take(np.unique(keys, return_index=True)[1]))
        files = _set_aside(model) | (handover.study_table(model, outcome, duplicates) if replaces else {})
    files |= {
        table_path(model, name): functools.partial(pq.write_table, one, compression="zstd")
        for name, one in tables.items()
    }
    job.remember("model", "reference_model", "heldout", "skip_unreadable", *_MEASURING, *["corpus"] * replaces)
    job.commit(AUDIT, model, facts, files)


def _examine(job: AuditJob, model: Model, asked: dict[str, Questions], title: str) -> dict[str, Outcome]:
    examiner = Examiner(job, model)
    return {
        name: examine(examiner, one, title + ", held-out text" * (name == "heldout")) for name, one in asked.items()
    }


def _separations(distinct: pa.Table) -> dict[str, membership.Separation]:
    found, members = {}, np.array(distinct["member"], bool)
    for name in distinct.column_names[3:]:
        values = membership.SCORES[name][1] * np.array(distinct[name], np.float64)
        sides: Sequence[np.ndarray] = [values[side & np.isfinite(values)] for side in (members, ~members)]
        if all(map(len, sides)):
            found[name] = membership.separation(sides[0], sides[1], name == membership.TEXT_ONLY)
    return found


def _set_aside(model: Model) -> dict[Path, Writer]:
    """An audit that was made by older rules is kept beside the new one, in a folder of its own."""
    if not (old := AUDIT.of(model)) or old.rules == RULES:
        return {}
    folder = model.root / f"audit-rules-{old.rules}"
    paths = filter(Path.exists, [model.table, *(table_path(model, name) for name in TABLES)])
    files: dict[Path, Writer] = {folder / path.name: functools.partial(shutil.copyfile, path) for path in paths}
    return files | {folder / "rates.json": functools.partial(sheets.write_json, dump(old))}
