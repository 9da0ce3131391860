"""Trains the grid of taxonomies x variants. A wave is the taxonomies that the devices train at once."""

import contextlib
import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from memojax import devices, progress
from memojax.errors import UserError
from memojax.lanes import run_in_lanes
from memojax.shapes import PAPER, POOLINGS, Rows
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS, AttentionReader, Feed, rounded_capacity
from memojax.study.probe.steps import BATCH, SPLIT, State
from memojax.study.probe.tuning import Kernels


class Task(NamedTuple):
    """One taxonomy to train. Its rows are those of the store."""

    name: str
    classes: int
    train_rows: Rows
    train_labels: np.ndarray
    eval_rows: Rows
    epochs_done: int = 0


class Trained(NamedTuple):
    """One taxonomy's CNNs, and their predictions for the evaluation windows after each epoch so far."""

    state: State
    log_probabilities: Float[np.ndarray, "epoch variant window class"]


Wave = list[Task]
SaveEpoch = Callable[[Task, Trained], None]


@dataclasses.dataclass(frozen=True)
class Settings:
    layers: int
    epochs: int
    seed: int
    pooling: str
    kernels: Kernels
    per_device: int  # the most taxonomies that a device trains at once
    data_bytes: int  # the most attention that a device holds
    lanes: int = 1  # waves that train side by side
    saves_in_background: bool = False
    length: int = PAPER.length  # a window's tokens


def default_epochs(train_windows: int) -> int:
    """Returns the paper's 3, or on small data enough for 200 steps."""
    return max(3, math.ceil(200 / _step_count(train_windows)))


def _step_count(windows: int) -> int:
    return math.ceil(windows / BATCH)


def batch_order(task: Task, seed: int, epoch: int) -> Rows:
    """Shuffles the training windows, in a way that depends on neither the name, the other tasks nor the devices."""
    return np.random.default_rng([seed, epoch]).permutation(len(task.train_rows))


def train_grid(
    tasks: list[Task], read: AttentionReader, settings: Settings, restore: Callable[[Task], Trained], save: SaveEpoch
) -> None:
    """Trains the tasks, and gives each to `save` after each epoch. It asks `restore` for those that have epochs done.

    In the background, `save` may miss any epoch but the last. Tasks that differ only in how their classes are numbered
    are twins: the first is trained, and the others get its last epoch.
    """
    twins: dict[tuple, list[Task]] = {}
    for task in tasks:
        twins.setdefault(_partition(task), []).append(task)

    def save_with_twins(task: Task, trained: Trained) -> None:
        if len(trained.log_probabilities) == settings.epochs:
            for twin in twins[_partition(task)][1:]:  # They go first, so that a kill leaves none to train alone.
                save(twin, _renumbered(trained, task, twin))
        save(task, trained)

    tasks = [first for first, *_ in twins.values()]
    waves = _waves(tasks, settings.per_device)
    lanes = min(settings.lanes, len(waves))
    window = len(POOLINGS), settings.layers, math.comb(settings.length + 1, 2)
    capacity = _feed_capacity(waves, settings.data_bytes // lanes // (2 * math.prod(window)))
    idle_feeds = [Feed(read, window, capacity) for _ in range(lanes)]
    total = sum((settings.epochs - task.epochs_done) * _step_count(len(task.train_rows)) for task in tasks)

    with progress.bar("Training", total, "step") as bar, _BackgroundSaver(save_with_twins) as saver:

        def start(wave: Wave) -> Iterator:
            if wave[0].epochs_done:
                saver.wait()  # Checkpoints are never read and written at the same time.
                starts = list(map(restore, wave))
            else:
                starts = [_untrained(wave[0], settings)] * len(wave)
            return _train_wave(wave, starts, idle_feeds, settings)

        def report(news: int | tuple[Task, Trained]) -> None:
            if isinstance(news, int):
                bar.update(news)
            elif settings.saves_in_background:
                saver.save(*news)
            else:
                save_with_twins(*news)

        run_in_lanes(map(start, waves), lanes, report)
        saver.wait()


def _partition(task: Task) -> tuple:
    """Returns a key that is equal for tasks with the same windows in the same classes, whatever their numbers."""
    _, firsts, labels = np.unique(task.train_labels, return_index=True, return_inverse=True)
    return task.classes, task.train_rows.tobytes(), task.eval_rows.tobytes(), firsts[labels].tobytes()


def _renumbered(trained: Trained, task: Task, twin: Task) -> Trained:
    """Returns the task's finished CNNs and their predictions, with the classes in the order of its twin's."""
    order = np.arange(task.classes)
    order[twin.train_labels] = task.train_labels
    state = copy.deepcopy(trained.state)
    for cnn in state.cnns:
        for weight in (cnn.dense2.kernel, cnn.dense2.bias):
            weight.set_value(weight[..., order])
    return Trained(state, trained.log_probabilities[..., order])


class _BackgroundSaver(ThreadPoolExecutor):
    """Saves epochs while training goes on. Even after an error, a finished epoch is saved.

    A GPU trains an epoch of a small study faster than it is saved, so a task's later epoch replaces one that waits.
    """

    def __init__(self, save: SaveEpoch) -> None:
        super().__init__(1)
        self._save = save
        self._latest: dict[str, Trained] = {}
        self._pending: list[Future] = []

    def save(self, task: Task, trained: Trained) -> None:
        """Queues an epoch, and raises the error of any earlier save that has failed."""
        self._latest[task.name] = trained
        self._pending.append(self.submit(self._save_latest, task))
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def _save_latest(self, task: Task) -> None:
        if task.name in self._latest:
            self._save(task, self._latest.pop(task.name))


def _waves(tasks: list[Task], most_per_device: int) -> list[Wave]:
    """Groups tasks that have the same number of classes and of epochs done.

    All waves with one number of classes have one size, so that one program serves them. A short one repeats its last
    task.
    """
    device_count = jax.device_count()
    waves = []
    for classes, epochs_done in sorted({(task.classes, task.epochs_done) for task in tasks}):
        alike = [task for task in tasks if task.classes == classes]
        per_device = len(alike) / device_count
        size = device_count * math.ceil(per_device / math.ceil(per_device / most_per_device))
        level = [task for task in alike if task.epochs_done == epochs_done]
        padded = level + level[-1:] * size
        waves += [padded[start : start + size] for start in range(0, len(level), size)]
    return waves


def _feed_capacity(waves: list[Wave], fitting: int) -> int:
    """Returns how many windows a feed holds on a device: all that it needs up to `fitting`, and at least one call's."""
    device_count = jax.device_count()
    by_wave = [np.hstack([np.append(task.train_rows, task.eval_rows) for task in wave]) for wave in waves]
    by_device = np.hstack([rows.reshape(device_count, -1) for rows in by_wave])
    needed = max(map(len, map(np.unique, by_device)))
    least = max(map(len, waves)) // device_count * CALL_STEPS * BATCH
    return min(rounded_capacity(needed), max(least, fitting))


def _untrained(task: Task, settings: Settings) -> Trained:
    state = steps.initial_state(settings.pooling, settings.layers, task.classes, settings.seed, settings.length)
    return Trained(state, np.empty((0, len(state.cnns), len(task.eval_rows), task.classes), np.float32))


def _in_calls(by_task: list[np.ndarray], **padding: Any) -> Int[np.ndarray, "call taxonomy step batch"]:
    """Cuts each task's values into calls of one shape. `np.pad` fills up the last one, with these options."""
    margin = -len(by_task[0]) % (CALL_STEPS * BATCH)
    padded = np.pad(np.array(by_task, np.int32), ((0, 0), (0, margin)), **padding)
    return padded.reshape(len(padded), -1, CALL_STEPS, BATCH).swapaxes(0, 1)


def _steps_by_call(rows: Rows) -> np.ndarray:
    """Returns how many steps of each call are not mere padding."""
    return np.bincount(np.arange(_step_count(len(rows))) // CALL_STEPS).astype(np.int32)


def _train_wave(
    wave: Wave, starts: list[Trained], idle_feeds: list[Feed], settings: Settings
) -> Iterator[int | tuple[Task, Trained]]:
    """Trains one wave to the last epoch. It yields the steps taken by each call, and each task after each epoch.

    The host prepares each call while the devices work on the one before, and only then waits for that one.
    """
    feed = idle_feeds.pop()
    mesh = devices.mesh()
    train = steps.training_program(mesh, settings.kernels)
    evaluate = steps.evaluation_program(mesh, settings.kernels)
    first = wave[0]
    distinct = wave[: len({task.name for task in wave})]
    states, history = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    states = devices.put(states, mesh, SPLIT)
    eval_calls = _in_calls([task.eval_rows for task in wave], mode="edge")
    steps_done = np.int32(first.epochs_done * _step_count(len(first.train_rows)))

    for epoch in range(first.epochs_done, settings.epochs):
        orders = [(task, batch_order(task, settings.seed, epoch)) for task in wave]
        train_calls = _in_calls([task.train_rows[order] for task, order in orders], mode="edge")
        labels = _in_calls([task.train_labels[order] for task, order in orders], constant_values=steps.PADDING)
        parts: list[jax.Array] = []
        with contextlib.closing(feed([*train_calls, *eval_calls])) as batches:
            for targets, count in zip(labels, _steps_by_call(first.train_rows), strict=True):
                arguments = *next(batches), devices.put(targets, mesh, SPLIT)
                states.wait()
                states = train(states, *arguments, np.uint32(settings.seed), steps_done, count)
                steps_done += count
                yield int(count) * len(distinct)
            for batch, count in zip(batches, _steps_by_call(first.eval_rows), strict=True):
                jax.block_until_ready(parts[-1:])
                states.wait()
                parts.append(evaluate(states.cnns, *batch, count))

        by_variant = np.hstack(devices.gather(parts)).swapaxes(1, 2)
        predictions = by_variant.reshape(len(wave), 1, by_variant.shape[1], -1, first.classes)
        history = np.hstack([history, predictions[..., : len(first.eval_rows), :]])
        gathered = Trained(devices.gather(states), history)
        diverged = []
        for index, task in enumerate(distinct):
            if np.isfinite(history[index]).all():
                yield task, jax.tree.map(operator.itemgetter(index), gathered)
            else:
                diverged.append(task.name)
        if diverged:
            raise UserError(f"the loss of {diverged[0]} is not finite after epoch {epoch + 1}; earlier epochs are kept")
    idle_feeds.append(feed)  # The next wave mostly needs the same windows.
