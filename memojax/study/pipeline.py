"""What each verb does, stage by stage."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from memojax import devices, progress
from memojax.config import OPTIONS, VERBS, Config
from memojax.data.code import load_fasttext
from memojax.errors import UserError
from memojax.heads import cmr
from memojax.kernels.tuning import tuning_for
from memojax.memorization.model import sizing_here
from memojax.options import HUB_PREFIX, JobOptions, declared
from memojax.study import (
    ablating,
    auditing,
    choosing,
    classifying,
    columns,
    controls,
    examples,
    extraction,
    inputs,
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
from memojax.study.options import ClassifyOptions
from memojax.study.probe.capacity import capacity
from memojax.study.results import Study

STAGES = ("label", "extract", "train", "localize", "report")


def _start(verb: str, asked: Config, folder: RunFolder) -> Job:
    job = Job(asked, folder)
    kind = VERBS[verb].also or VERBS[verb].options
    values = job.config.given() | asked.given()
    for name, need in kind(**{name: values[name] for name in declared(kind) if name in values}).idle():
        if asked.given().get(name, OPTIONS[name].default) != OPTIONS[name].default:
            raise UserError(f"--{name} does nothing here: it needs {need}")
    progress.note(f"memojax is running on {devices.describe()}, in {job.config.precision} precision.")
    return job


@contextlib.contextmanager
def _working(verb: str, config: Config) -> Iterator[Job]:
    config.given(verb)
    devices.start(config.coordinator, config.processes, config.process_index)
    folder = RunFolder(settings.run_folder_path(config))
    with folder.locked(), devices.explaining_memory():
        job = _start(verb, config, folder)
        specs = (*job.config.samples, *job.config.corpus, *job.config.heldout, *job.config.documents)
        folder.protect(inputs.input_files(job.config), remote=any(spec.startswith(HUB_PREFIX) for spec in specs))
        yield job


def run(config: Config | None = None, until: str = "report", nodes: columns.PythonNodes | None = None) -> Study:
    """Do what the run folder lacks, up to and including the stage `until`. With no config, the quick start.

    `nodes` maps names that the taxonomies use to functions, each from a table of memorized windows to a flag a row.
    """
    config = columns.with_node_columns(config or Config(), nodes) if nodes else config or Config()
    if until == "scan":
        return scan(config)
    if until not in STAGES:
        raise UserError(f"unknown stage {until!r}; the stages are {', '.join(STAGES)}")
    with _working("run" if until == "report" else until, config) as job:
        _check(job)
        if until == "label":
            _label(job, every_row=True)
        else:
            _study(job, STAGES[: STAGES.index(until) + 1], nodes or {})
    return Study(job.folder)


def scan(config: Config) -> Study:
    """Audits `config.corpus`: tests all its windows, or a sample of them."""
    with _working("scan", config) as job:
        if not job.config.corpus:
            raise UserError("scan needs --corpus, the text to audit; `memojax search` finds windows for a study")
        with job.stage("scan"):
            auditing.audit(job)
        _report(job)
    return Study(job.folder)


def search(config: Config | None = None) -> Study:
    """Searches a corpus, the likeliest windows first, until a study's classes can be filled."""
    with _working("search", config or Config()) as job:
        _check(job)
        _label(job, every_row=False)
    return Study(job.folder)


def report(config: Config) -> Study:
    """Finishes the study that the folder holds, if it holds one, and draws all its results."""
    with _working("report", _on_run(config.replaced(out=settings.run_folder_path(config)), "report")) as job:
        _models_of_run(job)
        if "extract" in job.record["frozen"]:
            if new := set(job.config.taxonomies) - set(job.record["config"]["taxonomies"]):
                raise UserError(f'{job.folder.root} has no results for "{min(new)}"; `memojax run` adds a taxonomy')
            _check(job)
            _study(job, STAGES, {})
        elif unused := sorted(config.given().keys() - declared(JobOptions).keys()):
            raise UserError(f"--{unused[0]} does nothing here: {job.folder.root} holds no study")
        else:
            _report(job)
    return Study(job.folder)


def score_heads(config: Config | None = None) -> Study:
    """Induction scores and CMR fits for every head of each model and, with `documents`, the in-context score."""
    config = config or Config()
    with _working("heads", config.replaced(out=config.out or "runs/heads")) as job:
        with job.stage("heads"):
            surveying.score_heads(job, job.named_models())
        _report(job)
    return Study(job.folder)


def ablate(config: Config) -> Study:
    """Knock out `config.heads` in the study that is in `config.run`."""
    if config.run and config.out and Path(config.run).expanduser().resolve() != Path(config.out).expanduser().resolve():
        raise UserError("ablate does not use --out: it writes into the folder of --run")
    with _working("ablate", _on_run(config, "ablate")) as job:
        with job.stage("ablate"):
            ablating.ablate(job, _models_of_run(job))
        _report(job)
    return Study(job.folder)


def classify(config: Config) -> list[dict[str, Any]]:
    """A row for each window of `config.text` or `config.samples`, by the study that is in `config.run`."""
    for name, need in ClassifyOptions(**config.given("classify")).idle():
        if name in config.given():
            raise UserError(f"--{name} does nothing here: it needs {need}")
    own = _on_run(config, "classify").replaced(samples=(), max_rows=None, text_field=None)
    devices.start(config.coordinator, config.processes, config.process_index)
    job = _start("classify", own, RunFolder(str(own.out)))
    with devices.explaining_memory():
        return classifying.classify(job, _models_of_run(job), config)


def write_crp_table(config: Config) -> str:
    config.given("crp")
    path = Path(config.out or "crp_table.npz").expanduser()
    if path.exists():
        raise UserError(f"{path} exists; choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    devices.start()
    progress.note(f"memojax is running on {devices.describe()}, in float32 precision.")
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
    return config.replaced(out=path)


def _models_of_run(job: Job) -> list[Model]:
    for model in (models := job.named_models()):
        if not model.entry:
            raise UserError(f"{job.folder.root} has no results for {model.id}")
    return models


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
            capacity(model.source.architecture.layers, tuning_for(), jax.device_count(), devices.memory())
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
