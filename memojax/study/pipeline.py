"""The stages of a study, in order."""

import functools

from memojax import devices
from memojax.config import Config
from memojax.errors import UserError
from memojax.lm.model import sizing_here
from memojax.probe.grid import taxonomies_per_device
from memojax.samples.code import load_fasttext
from memojax.study import choosing, extraction, localizing, scoring, settings, tables, training
from memojax.study.folder import RunFolder
from memojax.study.job import Job
from memojax.study.results import Study

STAGES = ("scan", "label", "extract", "train", "localize", "report")


def run(config: Config | None = None, until: str = "report") -> Study:
    """Do what the run folder lacks, up to and including the stage `until`. With no config, the quick start."""
    config = config or Config()
    if until not in STAGES:
        raise UserError(f"unknown stage {until!r}; the stages are {', '.join(STAGES)}")
    if until == "scan" and config.samples:
        raise UserError("scan reads a corpus, not samples; `memojax label` takes both, and counts duplicates")
    devices.start(config.coordinator, config.processes, config.process_index)
    folder = RunFolder(settings.run_folder_path(config))
    with folder.locked():
        job = Job(config, folder)
        _check(job)
        if until in ("scan", "label"):
            _label(job, every_row=until == "label")
        else:
            _study(job, STAGES[: STAGES.index(until) + 1])
    return Study(folder)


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
        if every_row:
            tables.label_every_row(job)
        _remember(job, "model", *(["taxonomies"] if job.asked.taxonomies else []))


def _study(job: Job, stages: tuple[str, ...]) -> None:
    with job.stage("label" if job.config.samples else "scan"):
        tables.prepare(job, functools.partial(choosing.refuse_hopeless, job))
    with job.stage("extract"):
        choosing.select_and_extract(job)
        _remember(job, "model", "taxonomies")
    job.unload()
    if "train" in stages:
        with job.stage("train"):
            training.train(job)
            scoring.score(job)
    if "localize" in stages:
        with job.stage("localize"):
            localizing.localize(job)
    if "report" in stages:
        with job.stage("report"):
            localizing.draw(job)


def _remember(job: Job, *names: str) -> None:
    before = dict(job.record["config"])
    job.remember(*names)
    if job.record["config"] != before:
        job.save()
