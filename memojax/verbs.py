"""What each verb does. This is the only place where the products meet."""

import functools
from pathlib import Path
from typing import Any

from memojax import devices, progress
from memojax.ablation import stages as ablation
from memojax.audit import stages as audit
from memojax.audit.exports import hit_cases
from memojax.audit.job import AuditJob
from memojax.config import VERBS, Config, ReportOptions
from memojax.errors import UserError
from memojax.heads import cmr
from memojax.heads import stages as heads
from memojax.mending import clean as cleaning
from memojax.mending import repair as repairing
from memojax.mending import stored
from memojax.options import declared
from memojax.results import Run, sections
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given, Job, names_input
from memojax.runs.record import dump
from memojax.study import answers
from memojax.study import classify as classifying
from memojax.study import plan as planning
from memojax.study import stages as study
from memojax.study.columns import PythonNodes, with_node_columns
from memojax.study.job import StudyJob
from memojax.study.options import ClassifyOptions
from memojax.study.records import EXTRACT


def folder_of(given: Given) -> str:
    """Returns the run folder of a study or an audit: --out, or else a default."""
    return given.get("out", "runs/study" if names_input(given) else "runs/quickstart")


def run(config: Config | None = None, until: str = "report", nodes: PythonNodes | None = None) -> Run:
    """Does what the study lacks, up to and including the stage `until`. With no config, this is the quick start.

    `nodes` maps names that the taxonomies use to functions, each from a table of memorized windows to a flag a row.
    """
    if until not in study.STAGES:
        raise UserError(f"unknown stage {until!r}; the stages are {', '.join(study.STAGES)}")
    verb = "run" if until == "report" else until
    given: Given = (config or Config()).given(verb)
    if nodes:
        given = with_node_columns(given, nodes)
    with StudyJob.working(folder_of(given), given) as job:
        used = declared(VERBS[verb].options).keys() & given
        if until == "label":
            study.label(job, every_row=True, losses=given.get("losses", True))
            used.difference_update(EXTRACT.freezes)
        else:
            study.study(job, until, nodes or {})
        waiting = job.folder.record.later | dump(given)
        job.folder.record.later = _without(waiting, *used)
        job.folder.commit()
        return _report(job) if until == "report" else Run(job.folder)


def search(config: Config | None = None) -> Run:
    """Searches a corpus, the likeliest windows first, until a study's classes can be filled."""
    given = (config or Config()).given("search")
    with StudyJob.working(folder_of(given), given) as job:
        study.label(job, every_row=False)
        return Run(job.folder)


def scan(config: Config) -> Run:
    """Audits `config.corpus`: tests all its windows, or a sample of them."""
    given = config.given("scan")
    with AuditJob.working(folder_of(given), given) as job:
        with job.timed("scan"):
            audit.audit(job, study.has_own_table, functools.partial(ablation.set_aside, "audit"))
        return _report(job)


def clean(config: Config) -> cleaning.Cleaned:
    """Writes the corpus of the audit in `config.run` to `config.out`, without its private text and its copies."""
    return cleaning.clean(config.given("clean"))


def repair(config: Config) -> Run:
    """Repairs the model of the audit in `config.run` into the folder `config.out`. The run gets the proof."""
    given = config.given("repair")
    out = stored.output_path(given, "repair")
    with stored.audit_job(given) as job:
        with job.timed("repair"):
            repairing.repair(job, out, given.get("seed", 0))
        return _report(AuditJob(job.folder, {}))


def report(config: Config) -> Run:
    """Finishes the study that the folder holds, if it holds one, and draws all its results."""
    given = config.given("report")
    folder = RunFolder(folder_of(given)).require_run()
    with StudyJob.working(folder.root, given) as job:
        job.named_models(stored=True)
        if EXTRACT.has_run(folder):
            studied = StudyJob.resolve(folder, {}).taxonomies
            for name in job.options.taxonomies:
                if name not in studied:
                    raise UserError(f'{folder.root} has no results for "{name}"; `memojax run` adds a taxonomy')
            study.study(job, "report", {})
        else:
            for name in given:
                if name not in declared(ReportOptions):
                    raise UserError(f"--{name} does nothing here: {folder.root} holds no study")
        return _report(job)


def score_heads(config: Config | None = None) -> Run:
    """Scores every head of each model and fits CMR to it. With `documents`, adds the in-context score."""
    given = (config or Config()).given("heads")
    with heads.HeadsJob.working(given.get("out", "runs/heads"), given) as job:
        with job.timed("heads"):
            heads.score_heads(job)
        return _report(job)


def ablate(config: Config) -> Run:
    """Knocks out `config.heads` under the study or the audit that is in `config.run`."""
    given = config.given("ablate")
    if len({Path(given[name]).expanduser().resolve() for name in given.keys() & {"run", "out"}}) > 1:
        raise UserError("ablate does not use --out: it writes into the folder of --run")
    with ablation.AblationJob.working(_stored_run(given, "ablate"), given) as job:
        shared = _without(given, "seed")  # The knock-outs have a seed of their own.
        study_job = StudyJob(job.folder, shared, beside=job)
        top_heads = functools.partial(heads.top_heads, heads.HeadsJob(job.folder, shared, beside=job))
        count = job.options.ablate_windows
        with job.timed("ablate"):
            for model in job.named_models(stored=True):
                model.require_unchanged()
                has_own_classes = study.has_begun(model) and not answers.defaults(job.folder)
                if (has_own_classes or "localize" in given) and not job.options.group_by:
                    cases = study.evaluation_cases(study_job, model, count)
                    asked = job.options.heads
                else:
                    cases = hit_cases(job.folder, model, count, job.options.group_by)
                    asked = given.get("heads", ("layers", "each"))
                ablation.ablate(job, model, cases, asked, top_heads)
        return _report(job)


def classify(config: Config) -> list[dict[str, Any]]:
    """Returns a row for each window of `config.text` or `config.samples`, by the study that is in `config.run`."""
    given = config.given("classify")
    asked = ClassifyOptions(**given)
    asked.refuse_idle(given)
    shared = _without(given, "samples", "max_rows", "text_field")  # These name the new windows, and not the study's.
    with StudyJob.working(_stored_run(given, "classify"), shared, writes=False) as job:
        return classifying.classify(job, asked)


def plan(config: Config) -> planning.Plan:
    """Returns all that the study needs, whatever the run folder already holds. `print` shows it."""
    return planning.plan(folder_of(config.given()), config.for_any_verb())


def write_crp_table(config: Config) -> str:
    """Computes CMR's table again, and returns a sentence on how it compares with the one that is shipped."""
    path = Path(config.given("crp").get("out", "crp_table.npz")).expanduser()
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


def _without(given: Given, *names: str) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in names}


def _stored_run(given: Given, verb: str) -> Path:
    """Returns the folder of --run, or else of --out, which must hold a run."""
    path = given.get("run") or given.get("out")
    if not path:
        raise UserError(f"{verb} needs --run=DIR, the folder of a study or an audit")
    return RunFolder(path).require_run().root


def _report(job: Job) -> Run:
    """Writes the page and the figures for all that the job's folder holds."""
    from memojax.report import page  # Matplotlib takes a second to import.

    job.unload()
    with job.timed("report"):
        page.write(job.folder, sections(job.folder, job.given))
    return Run(job.folder, job.given)
