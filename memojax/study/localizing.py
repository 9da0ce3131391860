"""The last two stages: Delta for one taxonomy, and its figures."""

import functools

import numpy as np

from memojax.errors import UserError
from memojax.localize.delta import delta
from memojax.study.job import Job, Model
from memojax.study.scoring import Scores
from memojax.study.selections import Selections
from memojax.study.training import restore
from memojax.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy


def localized_taxonomy(job: Job, model: Model, selections: Selections) -> Taxonomy:
    if job.config.localize is None:
        return next(taxonomy for taxonomy in (GUESS_RECALL, *job.taxonomies) if taxonomy in selections)
    if (taxonomy := parse_taxonomy(job.config.localize)) not in selections:
        raise UserError(f'cannot localize "{taxonomy.name}" in {model.name}: {model.entry["skipped"][taxonomy.name]}')
    return taxonomy


def localize(job: Job) -> None:
    for model in job.models:
        selections = Selections(model.paths.selection)
        taxonomy = localized_taxonomy(job, model, selections)
        if not model.paths.delta(taxonomy).exists():
            _localize(job, model, taxonomy, selections)
        if model.entry.get("localized") != taxonomy.name:
            model.entry["localized"] = taxonomy.name
            job.save()


def _localize(job: Job, model: Model, taxonomy: Taxonomy, selections: Selections) -> None:
    store, side = model.store(), selections.side(taxonomy, "eval")
    cnns = restore(job, model, taxonomy).state.cnns
    values = delta(cnns, store.read, store.rows(side.ids), side.labels, job.option("gradients"))
    job.freeze("localize")
    job.remember("gradients")
    job.save()
    job.folder.write(model.paths.delta(taxonomy), lambda path: np.savez(path, delta=values, classes=taxonomy.classes))


def draw(job: Job) -> None:
    for model in job.models:
        _draw(job, model, parse_taxonomy(model.entry["localized"]))


def _draw(job: Job, model: Model, taxonomy: Taxonomy) -> None:
    from memojax.report import figures  # Matplotlib takes a second to import, and only this stage needs it.

    with np.load(model.paths.delta(taxonomy)) as stored:
        values = stored["delta"]
    classes, scores = taxonomy.shown_classes, Scores(job, model)
    drawings = {
        "layers": lambda: figures.layer_profile(values, classes, model.name),
        "delta": lambda: figures.delta_maps(values, classes, model.name),
        "confusion": lambda: figures.confusion(scores.tally(taxonomy).confusion.sum(0), classes, model.name),
    }
    for kind, drawing in drawings.items():
        writer = functools.partial(figures.save, drawing)
        job.folder.derive(model.paths.figure(taxonomy, kind), taxonomy.name, writer, lambda: scores.load(taxonomy))
