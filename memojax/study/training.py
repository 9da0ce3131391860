"""The third stage: trains the CNNs of every selected taxonomy, with a checkpoint after each epoch."""

import functools

import jax

from memojax import devices
from memojax.study.job import StudyJob
from memojax.study.probe import cnn, grid, steps
from memojax.study.probe.capacity import capacity
from memojax.study.probe.checkpoints import load_checkpoint, save_checkpoint
from memojax.study.probe.tuning import cnn_tuning
from memojax.study.records import TRAIN
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy
from memojax.study.trial import Selections, Trial


def untrained(job: StudyJob, trial: Trial, taxonomy: Taxonomy) -> steps.State:
    layers, classes = trial.model.record.layers, len(taxonomy.classes)
    return steps.initial_state(job.options.pooling, layers, classes, job.seed(trial.repeat), job.shape.length)


def restore(job: StudyJob, trial: Trial, taxonomy: Taxonomy, epoch: int | None = None) -> grid.Trained:
    """Returns the last epoch, unless another is named."""
    return load_checkpoint(trial.checkpoint(taxonomy, epoch or epochs(job)), untrained(job, trial, taxonomy))


def epochs(job: StudyJob) -> int:
    fewest = min(len(taxonomy.classes) for taxonomy in job.taxonomies)
    return job.options.epochs or grid.default_epochs(fewest * (job.options.train_per_class or 1))


def train(job: StudyJob, repeat: int) -> None:
    job.set(epochs=epochs(job))
    for trial in job.trials(repeat):
        selections = trial.selections()
        done = {t: max(trial.epochs_saved(t), default=0) for t in job.taxonomies if t in selections}
        if unfinished := {taxonomy: count for taxonomy, count in done.items() if count < epochs(job)}:
            _train_model(job, trial, selections, unfinished)


def grid_settings(job: StudyJob, layers: int, repeat: int = 0) -> grid.Settings:
    options, tuning = job.options, cnn_tuning()
    return grid.Settings(
        layers,
        epochs(job),
        job.seed(repeat),
        options.pooling,
        tuning.kernels(options.convolution),
        *capacity(layers, job.shape, tuning, jax.device_count(), devices.memory(), options.data_megabytes),
        jax.process_count() == 1,  # Several processes must take their turns in order, so they save at once.
        job.shape.length,
    )


def _train_model(job: StudyJob, trial: Trial, selections: Selections, unfinished: dict[Taxonomy, int]) -> None:
    settings = grid_settings(job, trial.model.record.layers, trial.repeat)
    job.set(convolution=job.options.convolution or cnn_tuning().convolution)
    job.remember("epochs", "pooling", "convolution")
    job.freeze(
        TRAIN,
        variants=[variant.name for variant in cnn.variants(settings.pooling)],
        dense_width=cnn.DENSE_WIDTH,
        batch=steps.BATCH,
        learning_rate=steps.LEARNING_RATE,
        weight_decay=steps.WEIGHT_DECAY,
    )
    job.folder.record.outputs.clear()  # All that was derived from earlier checkpoints is made again.
    job.folder.commit()

    def save(done: grid.Task, trained: grid.Trained) -> None:
        taxonomy, epoch = parse_taxonomy(done.name), len(trained.log_probabilities)
        writer = functools.partial(save_checkpoint, trained=trained, finished=epoch == settings.epochs)
        job.folder.write(trial.checkpoint(taxonomy, epoch), writer, together=True)
        for earlier in trial.epochs_saved(taxonomy)[:-1]:
            job.folder.remove(trial.checkpoint(taxonomy, earlier))

    store = trial.store()
    tasks = [task(taxonomy, done, selections, store) for taxonomy, done in unfinished.items()]
    grid.train_grid(
        tasks, store.read, settings, lambda t: restore(job, trial, parse_taxonomy(t.name), t.epochs_done), save
    )


def task(taxonomy: Taxonomy, epochs_done: int, selections: Selections, store: Store) -> grid.Task:
    training, evaluation = selections.side(taxonomy, "train"), selections.side(taxonomy, "eval")
    rows = store.rows(training.ids), store.rows(evaluation.ids)
    return grid.Task(taxonomy.name, len(taxonomy.classes), rows[0], training.labels, rows[1], epochs_done)
