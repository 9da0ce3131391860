"""The third stage: trains the CNNs of every selected taxonomy, with a checkpoint after each epoch."""

import functools

import jax

from memojax import devices
from memojax.kernels.tuning import tuning_for
from memojax.study.job import Job, Model
from memojax.study.probe import cnn, grid, steps
from memojax.study.probe.capacity import capacity
from memojax.study.probe.checkpoints import load_checkpoint, save_checkpoint
from memojax.study.selections import Selections
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


def restore(job: Job, model: Model, taxonomy: Taxonomy, epoch: int | None = None) -> grid.Trained:
    """The last epoch, unless another is named."""
    like = steps.initial_state(job.option("pooling"), model.entry["layers"], len(taxonomy.classes), seed=0)
    return load_checkpoint(model.paths.checkpoint(taxonomy, epoch or job.option("epochs")), like)


def train(job: Job) -> None:
    if job.config.epochs is None:
        fewest = min(len(taxonomy.classes) for taxonomy in job.taxonomies)
        job.set(epochs=grid.default_epochs(fewest * job.option("train_per_class")))
    for model in job.models:
        selections = Selections(model.paths.selection)
        done = {t: max(model.paths.epochs_saved(t), default=0) for t in job.taxonomies if t in selections}
        if unfinished := {taxonomy: epochs for taxonomy, epochs in done.items() if epochs < job.option("epochs")}:
            _train_model(job, model, selections, unfinished)


def grid_settings(job: Job, layers: int) -> grid.Settings:
    tuning = tuning_for()
    return grid.Settings(
        layers,
        job.option("epochs"),
        job.option("seed"),
        job.option("pooling"),
        tuning.kernels(job.config.convolution),
        *capacity(layers, tuning, jax.device_count(), devices.memory(), job.config.data_megabytes),
        tuning.saves_in_background,
    )


def _train_model(job: Job, model: Model, selections: Selections, unfinished: dict[Taxonomy, int]) -> None:
    settings = grid_settings(job, model.entry["layers"])
    job.freeze(
        "train",
        variants=[variant.name for variant in cnn.variants(settings.pooling)],
        dense_width=cnn.DENSE_WIDTH,
        batch=steps.BATCH,
        learning_rate=steps.LEARNING_RATE,
        weight_decay=steps.WEIGHT_DECAY,
    )
    job.set(convolution=job.config.convolution or tuning_for().convolution)
    job.remember("epochs", "pooling", "convolution")
    job.record["outputs"].clear()
    job.save()

    def save(done: grid.Task, trained: grid.Trained) -> None:
        taxonomy, epoch = parse_taxonomy(done.name), len(trained.log_probabilities)
        writer = functools.partial(save_checkpoint, trained=trained, finished=epoch == settings.epochs)
        job.folder.write(model.paths.checkpoint(taxonomy, epoch), writer, together=True)
        for earlier in model.paths.epochs_saved(taxonomy)[:-1]:
            job.folder.remove(model.paths.checkpoint(taxonomy, earlier))

    store = model.store()
    tasks = [task(taxonomy, epochs, selections, store) for taxonomy, epochs in unfinished.items()]
    grid.train_grid(
        tasks, store.read, settings, lambda t: restore(job, model, parse_taxonomy(t.name), t.epochs_done), save
    )


def task(taxonomy: Taxonomy, epochs_done: int, selections: Selections, store: Store) -> grid.Task:
    training, evaluation = selections.side(taxonomy, "train"), selections.side(taxonomy, "eval")
    rows = store.rows(training.ids), store.rows(evaluation.ids)
    return grid.Task(taxonomy.name, len(taxonomy.classes), rows[0], training.labels, rows[1], epochs_done)
