"""The study's stages in order, and what other products may ask of a study."""

import functools

import jax
import numpy as np

from memojax import devices, progress
from memojax.ablation.cases import Cases
from memojax.backends.jax.loading import sizing_here
from memojax.data.code import load_fasttext
from memojax.data.overlap import overlap_groups, shared_runs
from memojax.errors import UserError
from memojax.runs import csv_io
from memojax.runs.models import Model
from memojax.study import (
    columns,
    controls,
    examples,
    extraction,
    inputs,
    localization,
    pipeline,
    ranking,
    selection,
    tables,
    training,
)
from memojax.study.job import StudyJob
from memojax.study.options import StudyOptions
from memojax.study.probe.capacity import capacity
from memojax.study.probe.cnn import parameter_count, variants
from memojax.study.probe.linear import attention_features
from memojax.study.probe.tuning import cnn_tuning
from memojax.study.records import EXTRACT, LABEL, SEARCH
from memojax.study.replicate import Replicate
from memojax.study.taxonomy.selector import SMALLEST_SIZES
from memojax.study.taxonomy.taxonomy import Taxonomy

STAGES = ("label", "extract", "train", "localize", "report")


def label(job: StudyJob, every_row: bool, losses: bool = False) -> None:
    """Gives each model its table. With `every_row` the model labels all of it, and with `losses` adds those too."""
    _check(job)
    with job.timed("label" if job.options.samples else "scan"):
        tables.store_new(job, tables.read_new(job))
        for model in job.models if every_row else ():
            samples = job.table(model)
            inputs.add_features(samples, model.source, job.options, every_row=True)
            tables.label(job, model, samples.columns["verified"] == 0)
            if losses:
                columns.add_losses(job, model)
            del job.tables[model]
        job.remember("model", *job.given.keys() & {"taxonomies"})


def study(job: StudyJob, until: str, nodes: columns.PythonNodes) -> None:
    """Does what the folder lacks, up to and including the stage `until`."""
    parameter_count(variants()[0], 1, 2, job.shape.length)  # It refuses windows that are too short for the CNNs.
    _check(job)
    if not nodes:
        pipeline.extract_in_turn(job)
    with job.timed("label" if job.options.samples else "scan"):
        new_tables = tables.read_new(job)
        for model in new_tables:  # None is stored if one of them is of no use.
            selection.refuse_hopeless(job, model, new_tables[model].samples, nodes)
        tables.store_new(job, new_tables)
        for model in job.models if nodes else ():
            columns.add_nodes(job, model, nodes)
        if _lacks_guess_or_recall(job):
            progress.note("The audit has too few hits of Guess or of Recall, so all memorized windows are one class.")
            job.tables.clear()
            job = StudyJob(job.folder, {**job.given, "taxonomies": (Taxonomy(()).name,)}, beside=job)
    repeats = range(job.options.repeats)
    with job.timed("extract"):
        for repeat in repeats:
            selection.select_and_extract(job, repeat)
        job.remember("model", "taxonomies", "repeats", "controls")
    job.unload()
    if until == "extract":
        return
    with job.timed("train"):
        for repeat in repeats:
            for replicate in job.replicates(repeat):
                training.train(job, replicate)
        features_of = functools.cache(lambda model: attention_features(Replicate(model, job.shape).store()))
        ranking.score(job, features_of)
        for seeds in zip(*map(job.replicates, repeats), strict=True):
            controls.score_controls(job, seeds, features_of)
    if until == "train":
        return
    with job.timed("localize"):
        job.folder.record.later.clear()
        for replicate in job.replicates():
            localization.localize(job, replicate)
    for replicate in job.replicates() if until == "report" else ():
        examples.write_examples(job, replicate, localization.localized_taxonomy(job, replicate))


def _lacks_guess_or_recall(job: StudyJob) -> bool:
    """Tells whether a study that starts from an audit's hits, with no taxonomy named, has too few of either kind."""
    is_named = "taxonomies" in job.given or job.options.taxonomies != StudyOptions.taxonomies
    if is_named or job.options.samples or SEARCH.has_run(job.folder) or EXTRACT.has_run(job.folder):
        return False
    for model in job.models:
        tables.label(job, model, np.isnan(job.table(model).columns["memorized"]))
    needed = sum(job.sizes or SMALLEST_SIZES)
    return any(facts and min(facts.rows.guess, facts.rows.recall) < needed for facts in map(LABEL.of, job.models))


def _check(job: StudyJob) -> None:
    """Makes all the refusals that take only a moment."""
    options = job.options
    asked = [name.strip().lower() for name in job.given.get("taxonomies", ())]
    if options.duplicate_thresholds != StudyOptions.duplicate_thresholds and "paper" not in asked:
        raise UserError("--duplicate_thresholds does nothing here: it needs --taxonomies=paper")
    if options.code_detector == "column" and not options.samples:
        raise UserError("code_detector=column needs a table (--samples) with an `is_code` or `nl_scores` column")
    tables.check_inputs(job)
    extraction.check_reuse(job)
    for replicate in job.replicates():
        if not replicate.selection.exists():
            source = replicate.model.source
            architecture = (source.base or source).architecture
            sizing_here(architecture, str(options.precision), options.model_shards, options.batch_size, job.shape)
            capacity(architecture.layers, job.shape, cnn_tuning(), jax.device_count(), devices.memory())
        if not replicate.model.table.exists() and options.code_detector == "fasttext":
            load_fasttext()


def has_begun(model: Model) -> bool:
    """Tells whether a study has stored attention for the model."""
    return (model.root / "attention").exists()


def has_own_table(model: Model) -> bool:
    """Tells whether the model's table came from a search or the user, or was studied after an audit left it."""
    facts = LABEL.of(model)
    return has_begun(model) or bool(facts and facts.input.signature != tables.AUDIT_SIGNATURE)


def evaluation_cases(job: StudyJob, model: Model, count: int) -> Cases:
    """Returns each class's first evaluation windows in the localized taxonomy, which are a uniform sample of them."""
    replicate = Replicate(model, job.shape)
    taxonomy = localization.localized_taxonomy(job, replicate)
    side = replicate.selections().side(taxonomy, "eval")
    rows = np.concatenate([np.flatnonzero(side.labels == index)[:count] for index in range(len(taxonomy.classes))])
    ids = [side.ids[row] for row in rows]
    store = replicate.store()
    windows = store.windows[store.rows(ids)]
    policy = job.policy(model)
    path = replicate.delta(taxonomy)
    return Cases(
        taxonomy.name,
        taxonomy.slug,
        taxonomy.shown_classes,
        ids,
        side.labels[rows],
        overlap_groups(shared_runs(windows, job.shape)),
        *policy.pairs(windows),
        policy.suppress_tokens,
        csv_io.read_arrays(path)["delta"].mean((2, 3)) if path.exists() else None,
    )
