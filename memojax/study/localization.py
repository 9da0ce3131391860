"""The fourth stage: Delta for one taxonomy."""

import functools

import numpy as np

from memojax.errors import UserError
from memojax.study.delta.delta import delta
from memojax.study.job import StudyJob
from memojax.study.records import LOCALIZE, Localized
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy
from memojax.study.training import restore, untrained
from memojax.study.trial import Trial


def localized_taxonomy(job: StudyJob, trial: Trial) -> Taxonomy:
    """Returns the taxonomy that --localize names, or else Guess / Recall, or else the first that has windows."""
    selections = trial.selections()
    if not selections.ids():
        raise UserError(f"{trial.model.root} has no windows chosen yet; `memojax run` comes first")
    if not job.options.localize:
        return next(taxonomy for taxonomy in (GUESS_RECALL, *job.taxonomies) if taxonomy in selections)
    taxonomy = parse_taxonomy(job.options.localize)
    if taxonomy not in selections:
        reason = trial.skipped.get(taxonomy.name, "`memojax run` has not trained it")
        raise UserError(f'cannot localize "{taxonomy.name}" in {trial.model.name}: {reason}')
    return taxonomy


def localize(job: StudyJob, trial: Trial) -> None:
    """Stores Delta of the localized taxonomy and, with --controls, of its two controls.

    Those are the other kind of gradient, and the same kind in CNNs that were never trained.
    """
    taxonomy = localized_taxonomy(job, trial)
    job.freeze(LOCALIZE, trial.model, Localized(taxonomy.name))
    own = job.options.gradients
    other = "plain" if own == "guided" else "guided"
    for control in ("", other, "random") if job.options.controls else ("",):
        path = trial.delta(taxonomy, control)
        if not path.exists():
            state = untrained(job, trial, taxonomy) if control == "random" else restore(job, trial, taxonomy).state
            store = trial.store()
            side = trial.selections().side(taxonomy, "eval")
            values = delta(
                state.cnns, store.read, store.rows(side.ids), side.labels, other if control == other else own
            )
            job.folder.commit({path: functools.partial(np.savez, delta=values, classes=taxonomy.classes)})
    job.folder.commit()
