"""The third stage: trains the CNNs of every selected taxonomy, with a checkpoint after each epoch."""

import functools

import jax

from memojax import devices
from memojax.study.job import StudyJob
from memojax.study.probe import cnn, grid, steps
from memojax.study.probe.capacity import capacity
from memojax.study.probe.checkpoints import load_checkpoint, save_checkpoint
from memojax.study.probe.tuning import cnn_tuning
from memojax.study.records import EXTRACT, TRAIN
from memojax.study.replicate import Replicate, Selections
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


def untrained(job: StudyJob, replicate: Replicate, taxonomy: Taxonomy) -> steps.State:
    """Returns the taxonomy's CNNs as they are before the first step."""
    layers = replicate.model.record.layers
    classes = len(taxonomy.classes)
    return steps.initial_state(job.options.pooling, layers, classes, job.seed(replicate.repeat), job.shape.length)


def restore(job: StudyJob, replicate: Replicate, taxonomy: Taxonomy, epoch: int | None = None) -> grid.Trained:
    """Loads the taxonomy's checkpoint of the last epoch, unless another is named."""
    return load_checkpoint(replicate.checkpoint(taxonomy, epoch or _epochs(job)), untrained(job, replicate, taxonomy))


def _epochs(job: StudyJob) -> int:
    """Returns the number that was asked for, or else enough epochs for the taxonomy with the fewest windows."""
    fewest_classes = min(len(taxonomy.classes) for taxonomy in job.taxonomies)
    return job.options.epochs or grid.default_epochs(fewest_classes * EXTRACT.frozen(job.folder)["train_per_class"])


def grid_settings(job: StudyJob, layers: int, repeat: int = 0) -> grid.Settings:
    """Says how this job trains CNNs on its devices, for attention with that many layers."""
    options = job.options
    tuning = cnn_tuning()
    return grid.Settings(
        layers,
        _epochs(job),
        job.seed(repeat),
        options.pooling,
        tuning.kernels(options.convolution),
        *capacity(layers, job.shape, tuning, jax.device_count(), devices.memory(), options.data_megabytes),
        jax.process_count() == 1,  # Several processes must take their turns in order, so they save at once.
        job.shape.length,
    )


def train(job: StudyJob, replicate: Replicate) -> None:
    """Trains each selected taxonomy's CNNs from its latest checkpoint to the last epoch."""
    selections = replicate.selections()
    epochs = _epochs(job)
    unfinished = [one for one in job.taxonomies if one in selections and epochs not in replicate.epochs_saved(one)]
    if not unfinished:
        return
    settings = grid_settings(job, replicate.model.record.layers, replicate.repeat)
    job.remember("pooling", epochs=epochs, convolution=job.options.convolution or cnn_tuning().convolution)
    job.freeze(
        TRAIN,
        epochs=epochs,
        variants=[variant.name for variant in cnn.variants(settings.pooling)],
        dense_width=cnn.DENSE_WIDTH,
        batch=steps.BATCH,
        learning_rate=steps.LEARNING_RATE,
        weight_decay=steps.WEIGHT_DECAY,
    )
    job.folder.record.outputs.clear()  # All that was derived from earlier checkpoints is made again.
    job.folder.commit()

    def resume(begun: grid.Task) -> grid.Trained:
        return restore(job, replicate, parse_taxonomy(begun.name), begun.epochs_done)

    def save(begun: grid.Task, trained: grid.Trained) -> None:
        """Writes an epoch's checkpoint in place of the earlier ones."""
        taxonomy = parse_taxonomy(begun.name)
        epoch = len(trained.log_probabilities)
        writer = functools.partial(save_checkpoint, trained=trained, finished=epoch == epochs)
        job.folder.write(replicate.checkpoint(taxonomy, epoch), writer, together=True)
        for earlier in replicate.epochs_saved(taxonomy)[:-1]:
            job.folder.remove(replicate.checkpoint(taxonomy, earlier))

    store = replicate.store()
    tasks = [task(one, max(replicate.epochs_saved(one), default=0), selections, store) for one in unfinished]
    grid.train_grid(tasks, store.read, settings, resume, save)


def task(taxonomy: Taxonomy, epochs_done: int, selections: Selections, store: Store) -> grid.Task:
    """Says which rows of the store a taxonomy's CNNs train on, and which they are evaluated on."""
    training = selections.side(taxonomy, "train")
    train_rows = store.rows(training.ids)
    eval_rows = store.rows(selections.side(taxonomy, "eval").ids)
    return grid.Task(taxonomy.name, len(taxonomy.classes), train_rows, training.labels, eval_rows, epochs_done)
