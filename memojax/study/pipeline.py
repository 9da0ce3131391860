"""Keeps a GPU busy in a study of several models: the host prepares each while the one before it is extracted."""

import copy

from memojax.backends.jax.tuning import tuning_for
from memojax.lanes import read_ahead
from memojax.study import selection, tables
from memojax.study.job import StudyJob


def extract_in_turn(job: StudyJob) -> None:
    """Stores the table, the selections and the attention of one model after another, where that saves time.

    It does nothing on a CPU, which has no idle cores, nor if the class sizes must be chosen from all models' tables.
    """
    if not (job.options.samples and job.sizes and len(job.models) > 1 and tuning_for().feeders > 1):
        return

    def prepare(number: int) -> tuple[StudyJob, tables.NewTables]:
        alone = copy.copy(job)
        alone.models = [job.models[number]]
        new_tables = tables.read_new(alone)
        for model in new_tables:
            selection.refuse_hopeless(alone, model, new_tables[model].samples, {})
            _ = model.record  # This downloads the weights and hashes them.
        return alone, new_tables

    with job.timed("extract"):
        for alone, new_tables in read_ahead(prepare, range(len(job.models))):
            tables.store_new(alone, new_tables)
            for repeat in range(job.options.repeats):
                selection.select_and_extract(alone, repeat)
