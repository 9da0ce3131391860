"""The fourth stage: Delta for one taxonomy."""

from pathlib import Path

import numpy as np

from memojax.errors import UserError
from memojax.study.delta.delta import delta
from memojax.study.job import StudyJob
from memojax.study.probe.cnn import Cnn
from memojax.study.records import LOCALIZE, Localized
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy
from memojax.study.training import restore, untrained
from memojax.study.trial import Trial


def localized_taxonomy(job: StudyJob, trial: Trial) -> Taxonomy:
    if not (selections := trial.selections()).ids():
        raise UserError(f"{trial.model.root} has no windows chosen yet; `memojax run` comes first")
    if job.options.localize is None:
        return next(taxonomy for taxonomy in (GUESS_RECALL, *job.taxonomies) if taxonomy in selections)
    if (taxonomy := parse_taxonomy(job.options.localize)) not in selections:
        reason = trial.skipped.get(taxonomy.name, "`memojax run` has not trained it")
        raise UserError(f'cannot localize "{taxonomy.name}" in {trial.model.name}: {reason}')
    return taxonomy


def localize(job: StudyJob, trial: Trial) -> None:
    """The controls are the other kind of gradient, and the same kind in CNNs that were never trained."""
    taxonomy, own = localized_taxonomy(job, trial), job.options.gradients
    other = "plain" if own == "guided" else "guided"
    facts = Localized(taxonomy.name)

    def store(cnns: list[Cnn], gradients: str, path: Path) -> None:
        attention, side = trial.store(), trial.selections().side(taxonomy, "eval")
        values = delta(cnns, attention.read, attention.rows(side.ids), side.labels, gradients)
        job.commit(
            LOCALIZE, trial.model, facts, {path: lambda to: np.savez(to, delta=values, classes=taxonomy.classes)}
        )

    for control in ("", other, "random") if job.options.controls else ("",):
        if job.is_due(LOCALIZE, trial.model, [path := trial.delta(taxonomy, control)]):
            state = untrained(job, trial, taxonomy) if control == "random" else restore(job, trial, taxonomy).state
            store(state.cnns, other if control == other else own, path)
    job.commit(LOCALIZE, trial.model, facts)
