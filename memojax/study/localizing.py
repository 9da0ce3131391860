"""The fourth stage: Delta for one taxonomy."""

import numpy as np

from memojax.errors import UserError
from memojax.study.delta.delta import delta
from memojax.study.job import Job, Model
from memojax.study.probe.cnn import Cnn
from memojax.study.selections import Selections
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy
from memojax.study.training import restore


def localized_taxonomy(job: Job, model: Model, selections: Selections) -> Taxonomy:
    if job.config.localize is None:
        return next(taxonomy for taxonomy in (GUESS_RECALL, *job.taxonomies) if taxonomy in selections)
    if (taxonomy := parse_taxonomy(job.config.localize)) not in selections:
        reason = model.skipped.get(taxonomy.name, "`memojax run` has not trained it")
        raise UserError(f'cannot localize "{taxonomy.name}" in {model.name}: {reason}')
    return taxonomy


def localize(job: Job) -> None:
    for model in job.models:
        taxonomy = localized_taxonomy(job, model, Selections(model.paths.selection))
        if not model.paths.delta(taxonomy).exists():
            store_delta(job, model, taxonomy, restore(job, model, taxonomy).state.cnns, job.option("gradients"))
        if model.entry.get("localized") != taxonomy.name:
            model.entry["localized"] = taxonomy.name
            job.save()


def store_delta(job: Job, model: Model, taxonomy: Taxonomy, cnns: list[Cnn], gradients: str, control: str = "") -> None:
    store, side = model.store(), Selections(model.paths.selection).side(taxonomy, "eval")
    values = delta(cnns, store.read, store.rows(side.ids), side.labels, gradients)
    job.freeze("localize")
    job.remember("gradients")
    job.save()
    job.folder.write(
        model.paths.delta(taxonomy, control), lambda path: np.savez(path, delta=values, classes=taxonomy.classes)
    )
