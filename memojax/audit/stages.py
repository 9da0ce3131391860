"""`memojax scan`: decides which models need an audit, and stores what each audit has found."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from memojax.audit import checkpoints, handover
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner
from memojax.audit.findings import Findings, findings
from memojax.audit.gate import Gate
from memojax.audit.job import AuditJob, is_gone
from memojax.audit.options import ALL, NONE, SETTINGS, AuditOptions
from memojax.audit.outcome import examine
from memojax.audit.records import AUDIT, RULES, TABLES, Fingerprint, table_path
from memojax.audit.secrets import read_listed
from memojax.audit.spans import Cutting
from memojax.audit.trials import Trials
from memojax.errors import NothingToTest, UserError
from memojax.runs import inputs, sheets
from memojax.runs.folder import Writer
from memojax.runs.models import Model
from memojax.runs.record import dump
from memojax.shapes import PAPER


class _Task(NamedTuple):
    model: Model
    reference: Model | None
    cutting: Cutting
    fingerprint: Fingerprint


def audit(job: AuditJob, is_studied: Callable[[Model], bool], cases_changed: Callable[[Model], None]) -> None:
    """Audits each named model whose stored audit is not current, and records what the scan was asked to decide.

    A model's table of windows is replaced with its audit, unless the model `is_studied`. If the cases that an audit
    leaves for knock-outs are about to be replaced by others, `cases_changed` is told.
    """
    options = job.options
    if not options.corpus:
        raise UserError("scan needs --corpus, the text to audit; `memojax search` finds windows for a study")
    if bool(options.prompt_field) != bool(options.answer_field):
        raise UserError("--prompt_field and --answer_field go together: give both or neither")
    detector = Detector(options.secret_pattern, read_listed(options.secrets))
    gate = Gate(options.fail_above, named=job.named, gaps=job.gaps)
    tasks = _tasks(job, detector, gate)
    gate.models = [task.model.name for task in tasks]
    for task in itertools.filterfalse(_is_current, tasks):
        # If this scan is killed, the verdict of the one before must not stand for it.
        job.folder.record.gate = dump(dataclasses.replace(gate, gaps=["the last scan did not finish"]))
        if job.folder.exists:
            job.folder.commit()
        model, cases = task.model, table_path(task.model, "cases")
        with _audit(job, task, detector) as found:
            if cases.exists() and sheets.read_table(cases).to_pylist() != found.tables["cases"].to_pylist():
                cases_changed(model)
            _store(job, model, found, not model.table.exists() or bool(AUDIT.of(model) and not is_studied(model)))
    job.folder.record.gate = dump(gate)
    job.folder.commit()

    models = checkpoints.comparable(checkpoints.in_order(job.folder.models), tasks[-1].model)
    if len(models) > 1:
        path, source = table_path(models[-1], checkpoints.FIRST_LEAKS), [(one.id, AUDIT.of(one)) for one in models]
        job.folder.derive(path, source, lambda to: pq.write_table(checkpoints.first_leaks(models), to))


def _tasks(job: AuditJob, detector: Detector, gate: Gate) -> list[_Task]:
    """Returns a task for each model that the scan is about. The gate is told of any that must be passed over."""
    options = job.options
    files = {"corpus": inputs.corpus_signature(options.corpus), "heldout": inputs.corpus_signature(options.heldout)}
    settings = _digest(RULES, files, [getattr(options, name) for name in SETTINGS], detector.listed, job.jinja)
    models = checkpoints.in_order(job.named_models())
    if "model" not in job.given:  # A Trainer deletes its older checkpoints. Their results stand, and decide nothing.
        models = [one for one in models if not is_gone(one.id)] or models
    tasks, refusals, references = [], [], dict[str, Model]()
    for model in models:
        try:
            reference = _reference(job, model, references)
            cutting = _cutting(options, model, reference)
        except UserError as error:
            if model.id not in job.found_models:
                raise
            refusals.append(error)
            gate.gaps.append(f"a model was passed over ({error})")
            continue
        gate.gaps += _weights_beside(model)
        both = model.source.fingerprint, reference and (reference.id, reference.source.fingerprint)
        tasks.append(_Task(model, reference, cutting, Fingerprint(files, settings, _digest(settings, both))))
    if not tasks:
        raise refusals[-1]
    return tasks


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _is_current(task: _Task) -> bool:
    """We cannot know whether a corpus on the Hub has changed without reading it."""
    stored = AUDIT.of(task.model)
    is_same = stored and stored.fingerprint == task.fingerprint and None not in task.fingerprint.files.values()
    return bool(is_same) and all(table_path(task.model, name).exists() for name in TABLES)


def _weights_beside(model: Model) -> list[str]:
    """Full weights beside an adapter are a model of their own, unless they are its base or have it merged in."""
    source = model.source
    beside = source.weights_beside
    if not source.base or not beside or beside.folder == source.base.folder:
        return []
    with contextlib.suppress(UserError):
        if beside.digest == source.base.digest or source.has_merged(beside):
            return []
    return [f"the full weights beside the adapter in {model.id} were passed over"]


def _reference(job: AuditJob, model: Model, known: dict[str, Model]) -> Model | None:
    """Returns the model that the user named, or else an adapter's base."""
    named, base = job.options.reference_model, model.source.base
    if named and named.lower() != NONE:
        return known.setdefault(named, Model(named, job.folder.root))
    if named or not base:
        return None
    reference = known.setdefault(base.name, Model(base.name, job.folder.root))
    reference.source = base
    return reference


def _cutting(options: AuditOptions, model: Model, reference: Model | None) -> Cutting:
    """Says how the corpus is cut for this model, and refuses one that cannot be audited so before any is loaded."""
    prefix = PAPER.prefix if options.prefix_length == ALL else int(options.prefix_length)
    both, length = [model, reference or model], len(model.source.lead) + prefix + options.suffix_length
    for one in both:
        _ = one.source.weight_files
        context = one.source.context_length
        if length > context:
            raise UserError(f"a window of {length} tokens does not fit the context of {one.id}, which is {context}")
    # Fine-tuning often adds a few tokens; any other difference changes what the ids mean.
    ours, theirs = (one.source.tokenizer for one in both)
    if reference and ours and theirs and theirs.vocabulary.items() - ours.vocabulary.items():
        raise UserError(f"reference_model: {reference.id} has another tokenizer than {model.id}")
    return Cutting(
        prefix,
        options.suffix_length,
        options.stride,
        model.source.lead,
        options.chat_template,
        min(one.source.context_length for one in both),
        options.prefix_length == ALL,
        model.source.end_ids,
    )


@contextlib.contextmanager
def _audit(job: AuditJob, task: _Task, detector: Detector) -> Iterator[Findings]:
    """Tests the corpus with one model and its reference. The findings can read the corpus until the context ends."""
    model, reference, options = task.model, task.reference, job.options
    model.describe_again(may_differ=set(model.record.facts) <= {AUDIT.key, "ablation"})
    with contextlib.ExitStack() as stack:
        trials = Trials(Examiner(job, model), job.reading(model.source), task.cutting, options, stack)
        readers = {"corpus": trials.read(options.corpus)}
        if options.heldout:
            try:
                readers["heldout"] = trials.read(options.heldout)
            except NothingToTest as error:
                raise UserError(f"heldout: {error}") from error
        digests = {name: reader.corpus.digest for name, reader in readers.items()}
        _require_same_text(job, task, digests)
        outcomes = {"corpus": readers["corpus"].examine(detector, "Auditing")}
        if options.heldout:
            outcomes["heldout"] = readers["heldout"].examine(None, "Auditing, held-out text")
        if reference:
            examiner = Examiner(job, reference, tuned=model)
            for outcome in outcomes.values():
                outcome.before = examine(examiner, outcome.questions, "Reference model")
        found = findings(outcomes, readers, detector, task.fingerprint, digests)
        found.facts.reference_model = reference.id if reference else None
        yield found


def _require_same_text(job: AuditJob, task: _Task, digests: dict[str, str]) -> None:
    """The audits of a folder compare only on one corpus. It is the same if its files are, or its tokens."""
    stored = AUDIT.of(task.model)
    if stored and stored.rules == RULES and stored.fingerprint:
        for name, digest in digests.items():
            files = stored.fingerprint.files[name]
            if stored.sha256.get(name, digest) != digest and (files is None or files != task.fingerprint.files[name]):
                raise UserError(
                    f"{name}: the input is not the one that {job.folder.root} was made from; choose another --out"
                )


def _store(job: AuditJob, model: Model, found: Findings, replaces_table: bool) -> None:
    files = _set_aside(model)
    if replaces_table:
        files |= handover.study_table(model, found.outcome, found.duplicates)
        job.remember("corpus")
    for name, table in found.tables.items():
        files[table_path(model, name)] = functools.partial(pq.write_table, table, compression="zstd")
    job.remember("model", "reference_model", "heldout", "secret_pattern", "secrets")
    job.commit(AUDIT, model, found.facts, files)


def _set_aside(model: Model) -> dict[Path, Writer]:
    """An audit that was made by older rules is kept beside the new one, in a folder of its own."""
    old = AUDIT.of(model)
    if not old or old.rules == RULES:
        return {}
    folder = model.root / f"audit-rules-{old.rules}"
    paths = filter(Path.exists, [model.table, *(model.root / "audit").iterdir()])
    files: dict[Path, Writer] = {folder / path.name: functools.partial(shutil.copyfile, path) for path in paths}
    return files | {folder / "rates.json": functools.partial(sheets.write_json, model.record.facts[AUDIT.key])}
