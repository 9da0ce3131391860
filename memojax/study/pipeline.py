"""What each verb does, stage by stage."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memojax import cmr, devices
from memojax.config import Config
from memojax.errors import UserError
from memojax.memorization.model import sizing_here
from memojax.probe.grid import taxonomies_per_device
from memojax.samples.code import load_fasttext
from memojax.study import (
    ablating,
    auditing,
    choosing,
    classifying,
    columns,
    controls,
    examples,
    extraction,
    localizing,
    reporting,
    scoring,
    settings,
    surveying,
    tables,
    training,
)
from memojax.study.folder import RunFolder
from memojax.study.job import Job, Model
from memojax.study.results import Study

STAGES = ("scan", "label", "extract", "train", "localize", "report")


@contextlib.contextmanager
def _working(config: Config) -> Iterator[Job]:
    devices.start(config.coordinator, config.processes, config.process_index)
    folder = RunFolder(settings.run_folder_path(config))
    with folder.locked():
        yield Job(config, folder)


def run(config: Config | None = None, until: str = "report", nodes: columns.PythonNodes | None = None) -> Study:
    """Do what the run folder lacks, up to and including the stage `until`. With no config, the quick start.

    `nodes` maps names that the taxonomies use to functions, each from a table of memorized windows to a flag a row.
    """
    config = columns.with_node_columns(config or Config(), nodes) if nodes else config or Config()
    if until not in STAGES:
        raise UserError(f"unknown stage {until!r}; the stages are {', '.join(STAGES)}")
    if until == "scan" and config.samples:
        raise UserError("scan reads a corpus, not samples; `memojax label` takes both, and counts duplicates")
    with _working(config) as job:
        if until == "scan" and _is_audit(job):
            tables.check_inputs(job)
            with job.stage("scan"):
                auditing.audit(job)
            _report(job)
        elif until in ("scan", "label"):
            _check(job)
            _label(job, every_row=until == "label")
        else:
            _check(job)
            _study(job, STAGES[: STAGES.index(until) + 1], nodes or {})
    return Study(job.folder)


def report(config: Config) -> Study:
    """`run`, but for a folder that holds results and no study, whose report is only written again."""
    frozen = RunFolder(settings.run_folder_path(config)).record["frozen"]
    if config.given().keys() - {"out"} or "extract" in frozen or not frozen.keys() & {"audit", "heads"}:
        return run(config)
    with _working(config) as job:
        _report(job)
    return Study(job.folder)


def score_heads(config: Config | None = None) -> Study:
    """Induction scores and CMR fits for every head of each model and, with `documents`, the in-context score."""
    config = config or Config()
    with _working(dataclasses.replace(config, out=config.out or "runs/heads")) as job:
        with job.stage("heads"):
            surveying.score_heads(job, job.named_models())
        _report(job)
    return Study(job.folder)


def ablate(config: Config) -> Study:
    """Knock out `config.heads` in the study that is in `config.run`."""
    with _working(_on_run(config, "ablate")) as job:
        with job.stage("ablate"):
            ablating.ablate(job, _models_of_run(job))
        _report(job)
    return Study(job.folder)


def classify(config: Config) -> list[dict[str, Any]]:
    """A row for each window of `config.text` or `config.samples`, by the study that is in `config.run`."""
    own = dataclasses.replace(_on_run(config, "classify"), samples=(), max_rows=None, text_field=None)
    devices.start(config.coordinator, config.processes, config.process_index)
    job = Job(own, RunFolder(str(own.out)))
    return classifying.classify(job, _models_of_run(job), config)


def write_crp_table(config: Config) -> str:
    path = Path(config.out or "crp_table.npz").expanduser()
    if path.exists():
        raise UserError(f"{path} exists; choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    table = cmr.compute_table(seed=config.seed or 0)
    with path.open("xb") as file:
        table.save(file)
    gap = abs(table.mean - cmr.shipped_table().mean).max()
    return f"The CRP table is in {path}; it differs from the shipped one by at most {gap:.2g}"


def _on_run(config: Config, verb: str) -> Config:
    if not (path := config.run or config.out):
        raise UserError(f"{verb} needs --run=DIR, the folder of a study")
    if not RunFolder(path).exists:
        raise UserError(f"{path} is not a run folder: it has no run.json")
    return dataclasses.replace(config, out=path)


def _models_of_run(job: Job) -> list[Model]:
    for model in (models := job.named_models()):
        if not model.entry:
            raise UserError(f"{job.folder.root} has no results for {model.id}")
    return models


def _is_audit(job: Job) -> bool:
    """Asking for a number of windows, or giving no corpus, asks for the search that tries the likeliest first."""
    asked = job.asked
    searching = not job.config.corpus or asked.scan_limit or asked.train_per_class or asked.eval_per_class
    if searching and (names := sorted(asked.given().keys() & settings.AUDIT_ONLY)):
        raise UserError(f"{names[0]} is for an audit, which needs a corpus and takes no scan_limit or class sizes")
    return not searching


def _check(job: Job) -> None:
    """All that can be refused in a moment."""
    config = job.config
    tables.check_inputs(job)
    extraction.check_reuse(job)
    if config.code_detector == "column" and not config.samples:
        raise UserError("code_detector=column needs a table (--samples) with an `is_code` or `nl_scores` column")
    for model in job.models:
        if not model.paths.selection.exists():
            sizing_here(model.source.architecture, job.option("precision"), config.model_shards, config.batch_size)
            taxonomies_per_device(model.source.architecture.layers, devices.memory(), devices.on_cpu())
        if not model.paths.samples.exists() and config.code_detector == "fasttext":
            load_fasttext()


def _label(job: Job, every_row: bool) -> None:
    with job.stage("label" if job.config.samples else "scan"):
        tables.prepare(job)
        for model in job.models if every_row else ():
            tables.label_every_row(job, model)
            if job.option("losses"):
                columns.add_losses(job, model)
            model.samples = None
        _remember(job, "model", *(["taxonomies"] if job.asked.taxonomies else []))


def _study(job: Job, stages: tuple[str, ...], nodes: columns.PythonNodes) -> None:
    with job.stage("label" if job.config.samples else "scan"):
        tables.prepare(job, lambda model, samples: choosing.refuse_hopeless(job, model, samples, nodes))
        for model in job.models if nodes else ():
            columns.add_nodes(job, model, nodes)
    with job.stage("extract"):
        choosing.select_and_extract(job)
        _remember(job, "model", "taxonomies")
        for repeat in job.repeats()[1:]:
            choosing.select_and_extract(repeat)
        _remember(job, *job.asked.given().keys() & {"repeats", "controls"})
    job.unload()
    if "train" in stages:
        with job.stage("train"):
            training.train(job)
            for repeat in job.repeats()[1:]:
                training.train(repeat)
            scoring.score(job)
            if job.config.controls:
                controls.score_controls(job)
    if "localize" in stages:
        with job.stage("localize"):
            localizing.localize(job)
            if job.config.controls:
                controls.localize_controls(job)
    if "report" in stages:
        _report(job)


def _report(job: Job) -> None:
    with job.stage("report"):
        for model in job.models:
            if "localized" in model.entry:
                examples.write_examples(job, model)
        reporting.report(job)


def _remember(job: Job, *names: str) -> None:
    job.remember(*names)
    if job.record["config"] != job.saved_config:
        job.save()
