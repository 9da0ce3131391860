"""`memojax scan`: decides which models need an audit, and stores what each audit has found."""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from memojax.audit import checkpoints, exports
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner
from memojax.audit.findings import Findings, findings
from memojax.audit.gate import Gate
from memojax.audit.job import AuditJob, is_gone
from memojax.audit.options import ALL, NONE, NOT_SETTINGS
from memojax.audit.outcome import examine
from memojax.audit.records import AUDIT, RULES, TABLES, Fingerprint, table_path
from memojax.audit.secrets import read_listed
from memojax.audit.spans import Cutting
from memojax.audit.trials import Trials
from memojax.backends.choice import Backend, choose_backend
from memojax.data.prompt_formats import FORMATS
from memojax.errors import NothingToTest, UserError
from memojax.report.files import withdraw_pages
from memojax.runs import csv_io, inputs
from memojax.runs.folder import Writer
from memojax.runs.models import Model, short_digest
from memojax.runs.record import dump
from memojax.runs.stage import require_same_input
from memojax.shapes import PAPER

SCAN = "scan"  # In run.json's config, this has the options with which the last scan can be repeated.


class _Task(NamedTuple):
    """One model that a scan is about, and how it is to be audited."""

    model: Model
    reference: Model | None
    backend: Backend
    cutting: Cutting
    fingerprint: Fingerprint


def audit(job: AuditJob, is_studied: Callable[[Model], bool], cases_changed: Callable[[Model], None]) -> None:
    """Audits each named model whose stored audit is not current, and records what the scan was asked to decide.

    An audit also leaves a table of windows for a study. It replaces an earlier one, unless the model `is_studied`.
    If the cases that it leaves for knock-outs are about to be replaced by others, `cases_changed` is told.
    """
    options = job.options
    if not options.corpus:
        raise UserError("scan needs --corpus, the text to audit; `memojax search` finds windows for a study")
    if bool(options.prompt_field) != bool(options.answer_field):
        raise UserError("--prompt_field and --answer_field go together: give both or neither")
    detector = Detector(options.secret_pattern, read_listed(options.secrets))
    gate = Gate(options.fail_above, named=job.named, gaps=job.gaps)
    tasks = _tasks(job, detector, gate)
    for task in tasks:
        if _is_current(task):
            continue
        # If this scan is killed, the verdict of the one before must not stand for it.
        job.folder.record.gate = dump(dataclasses.replace(gate, gaps=["the last scan did not finish"]))
        if job.folder.exists:
            job.folder.commit()
            withdraw_pages(job.folder)
        model = task.model
        with contextlib.ExitStack() as open_corpora:
            found = _examine(job, task, detector, open_corpora)
            cases = table_path(model, "cases")
            if cases.exists() and csv_io.read_table(cases).to_pylist() != found.tables["cases"].to_pylist():
                cases_changed(model)
            has_audit_table = AUDIT.is_done(model) and not is_studied(model)
            _store(job, model, found, writes_table=has_audit_table or not model.table.exists())
    job.folder.record.gate = dump(gate)
    job.remember(**{SCAN: _repeatable(job)})
    job.folder.commit()

    models = checkpoints.comparable(checkpoints.in_order(job.folder.models), tasks[-1].model)
    if len(models) > 1:
        path = table_path(models[-1], checkpoints.FIRST_LEAKS)
        audits = [(model.id, AUDIT.of(model)) for model in models]
        job.folder.derive(path, audits, lambda to: pq.write_table(checkpoints.first_leaks(models), to))


def reopen(job: AuditJob, open_corpora: contextlib.ExitStack) -> tuple[Model, Findings]:
    """Returns the job's model with the findings of its stored audit, which follow from the journals."""
    detector = Detector(job.options.secret_pattern, read_listed(job.options.secrets))
    task = _tasks(job, detector, Gate())[-1]
    facts = AUDIT.of(task.model)
    if not facts or facts.fingerprint != task.fingerprint:
        raise UserError(f"the audit of {task.model.name} in {job.folder.root} is out of date; scan again first")
    return task.model, _examine(job, task, detector, open_corpora)


def _repeatable(job: AuditJob) -> dict[str, Any]:
    """Returns the given options that decide an audit's results, but for the inputs, which a later job inherits."""
    names = (job.given.keys() - {*NOT_SETTINGS, "secret_pattern"}) | {"base_model", "tokenizer"}
    return {name: value for name, value in vars(job.options).items() if name in names and value is not None}


def _tasks(job: AuditJob, detector: Detector, gate: Gate) -> list[_Task]:
    """Returns a task for each model that the scan is about. The gate is told of any that must be passed over."""
    options = job.options
    files = {"corpus": inputs.corpus_signature(options.corpus), "heldout": inputs.corpus_signature(options.heldout)}
    values = {name: value for name, value in vars(options).items() if name not in NOT_SETTINGS}
    values["is_exact"] = job.given.get("precision") == "float32"  # By default, a CPU may score in 16 bits first.
    settings = short_digest((RULES, files, values, detector.listed, read_listed(options.allow), job.jinja))
    named_reference = Model(options.reference_model, job.folder.root) if options.reference_model else None
    models = checkpoints.in_order(job.named_models())
    if "model" not in job.given:  # A Trainer deletes its older checkpoints. Their results stand, and decide nothing.
        models = [model for model in models if not is_gone(model.id)] or models
    tasks: list[_Task] = []
    for model in models:
        try:
            reference = _reference(model, named_reference)
            backend = choose_backend(options.backend, model.source, (reference or model).source)
            cutting = _cutting(job, model, reference)
        except UserError as error:
            is_last_chance = model is models[-1] and not tasks
            if model.id not in job.found_models or is_last_chance:
                raise
            gate.gaps.append(f"a model was passed over ({error})")
            continue
        gate.models.append(model.name)
        gate.gaps += _weights_beside(model)
        of_reference = reference and (reference.id, reference.source.fingerprint)
        whole = short_digest((settings, model.source.fingerprint, of_reference))
        tasks.append(_Task(model, reference, backend, cutting, Fingerprint(files, settings, whole)))
    return tasks


def _is_current(task: _Task) -> bool:
    """Tells whether the stored audit is whole and has the task's fingerprint. That of a Hub corpus cannot be known."""
    stored = AUDIT.of(task.model)
    if not stored or stored.fingerprint != task.fingerprint or None in task.fingerprint.files.values():
        return False
    return all(table_path(task.model, name).exists() for name in TABLES)


def _weights_beside(model: Model) -> list[str]:
    """Returns a gap if full weights stand beside an adapter, and are neither its base nor have it merged in."""
    source = model.source
    beside = source.weights_beside
    if not source.base or not beside or beside.folder == source.base.folder:
        return []
    with contextlib.suppress(UserError):
        if beside.digest == source.base.digest or source.has_merged(beside):
            return []
    return [f"the full weights beside the adapter in {model.id} were passed over"]


def _reference(model: Model, named: Model | None) -> Model | None:
    """Returns the model to compare with: the one that the user has `named`, or else an adapter's base."""
    if named:
        return None if named.id.lower() == NONE else named
    base = model.source.base
    if not base:
        return None
    reference = Model(base.name, model.root.parent)
    reference.source = base
    return reference


def _cutting(job: AuditJob, model: Model, reference: Model | None) -> Cutting:
    """Says how the corpus is cut for this model, and refuses one that cannot be audited so before any is loaded."""
    options = job.options
    prefix = PAPER.prefix if options.prefix_length == ALL else int(options.prefix_length)
    length = len(model.source.bos_ids) + prefix + options.suffix_length
    both = model, reference or model
    for one in both:
        _ = one.source.weight_files  # It refuses a model that lacks them.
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
        model.source.bos_ids,
        options.chat_template,
        min(one.source.context_length for one in both),
        options.prefix_length == ALL,
        model.source.end_ids,
        _markup(job, model),
    )


def _markup(job: AuditJob, model: Model) -> str:
    """Returns the words of all templates, and two more roles. An escaped line break is a space, and joins no word."""
    tokenizer = model.source.tokenizer
    saved = tokenizer and (tokenizer.chat_template(), tokenizer.chat_template(with_tools=True))
    formats = [(one.section, one.labels, one.preambles) for one in FORMATS.values()]
    return re.sub(r"\\+n", " ", f"{saved} {job.jinja} {formats} system tool")


def _examine(job: AuditJob, task: _Task, detector: Detector, open_corpora: contextlib.ExitStack) -> Findings:
    """Tests the corpus with one model and its reference. The findings can read it until `open_corpora` is closed."""
    model, reference, backend, cutting, fingerprint = task
    options = job.options
    model.describe_again(may_differ=model.record.facts.keys() <= {AUDIT.key, "ablation"})
    trials = Trials(Examiner(job, model, backend.name), job.reading(model.source), cutting, options, open_corpora)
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
        examiner = Examiner(job, reference, backend.name, tuned=model)
        for outcome in outcomes.values():
            outcome.before = examine(examiner, outcome.questions, "Reference model")
    found = findings(outcomes, readers, detector, fingerprint, digests)
    found.facts.reference_model = reference.id if reference else None
    found.facts.backend, found.facts.backend_reason = backend
    return found


def _require_same_text(job: AuditJob, task: _Task, digests: dict[str, str]) -> None:
    """Refuses a corpus that has neither the files nor the tokens of the one that the model was audited on."""
    stored = AUDIT.of(task.model)
    if stored and stored.rules == RULES and stored.fingerprint:
        for name in sorted(digests.keys() & stored.sha256):
            files = task.fingerprint.files[name]
            if not files or files != stored.fingerprint.files[name]:
                require_same_input(job.folder, name, stored.sha256[name], digests[name])


def _store(job: AuditJob, model: Model, found: Findings, writes_table: bool) -> None:
    """Commits an audit's tables and facts and, if it `writes_table`, its windows for a study."""
    files = _copies_of_older_audit(model)
    if writes_table:
        files |= exports.study_table(model, found.outcome, found.tables["cases"])
        job.remember("corpus")
    for name, table in found.tables.items():
        files[table_path(model, name)] = functools.partial(pq.write_table, table, compression="zstd")
    job.remember("model", "reference_model", "heldout", "secret_pattern", "secrets", "allow")
    job.freeze(AUDIT, model, found.facts)
    job.folder.commit(files)


def _copies_of_older_audit(model: Model) -> dict[Path, Writer]:
    """Returns the files that keep an audit by older rules, if the model has one, in a folder of its own."""
    old = AUDIT.of(model)
    if not old or old.rules == RULES:
        return {}
    folder = model.root / f"audit-rules-{old.rules}"
    paths = filter(Path.exists, [model.table, *model.root.glob("audit/*")])
    copies = {folder / path.name: functools.partial(shutil.copyfile, path) for path in paths}
    return {**copies, folder / "rates.json": functools.partial(csv_io.write_json, model.record.facts[AUDIT.key])}
