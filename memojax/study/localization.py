"""The fourth stage: Delta for one taxonomy."""

import functools

import numpy as np

from memojax.errors import UserError
from memojax.study.delta.delta import delta
from memojax.study.job import StudyJob
from memojax.study.records import LOCALIZE, Localized
from memojax.study.replicate import Replicate
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy
from memojax.study.training import restore, untrained


def localized_taxonomy(job: StudyJob, replicate: Replicate) -> Taxonomy:
    """Returns the taxonomy that --localize names, or else Guess / Recall, or else the first that has windows."""
    selections = replicate.selections()
    if not selections.ids():
        raise UserError(f"{replicate.model.root} has no windows chosen yet; `memojax run` comes first")
    if not job.options.localize:
        return next(taxonomy for taxonomy in (GUESS_RECALL, *job.taxonomies) if taxonomy in selections)
    taxonomy = parse_taxonomy(job.options.localize)
    if taxonomy not in selections:
        reason = replicate.skipped.get(taxonomy.name, "`memojax run` has not trained it")
        raise UserError(f'cannot localize "{taxonomy.name}" in {replicate.model.name}: {reason}')
    return taxonomy


def localize(job: StudyJob, replicate: Replicate) -> None:
    """Stores Delta of the localized taxonomy and, with --controls, of its two controls.

    Those are the other kind of gradient, and the same kind in CNNs that were never trained.
    """
    taxonomy = localized_taxonomy(job, replicate)
    job.freeze(LOCALIZE, replicate.model, Localized(taxonomy.name))
    own = job.options.gradients
    other = "plain" if own == "guided" else "guided"
    for control in ("", other, "random") if job.options.controls else ("",):
        path = replicate.delta(taxonomy, control)
        if not path.exists():
            state = (
                untrained(job, replicate, taxonomy) if control == "random" else restore(job, replicate, taxonomy).state
            )
            store = replicate.store()
            side = replicate.selections().side(taxonomy, "eval")
            values = delta(
                state.cnns, store.read, store.rows(side.ids), side.labels, other if control == other else own
            )
            job.folder.commit({path: functools.partial(np.savez, delta=values, classes=taxonomy.classes)})
    job.folder.commit()
