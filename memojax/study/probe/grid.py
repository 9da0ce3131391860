"""Trains the grid of taxonomies x variants, in as many waves as memory needs."""

import contextlib
import dataclasses
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Float

from memojax import devices, progress
from memojax.errors import UserError
from memojax.lanes import run_in_lanes
from memojax.shapes import PAPER, POOLINGS, Rows
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS, Feed, Reader, in_calls, rows_by_device
from memojax.study.probe.steps import BATCH, State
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
    state: State
    log_probabilities: Float[np.ndarray, "epoch variant window class"]


_Epoch = list[tuple[Task, Trained]]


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

    @property
    def window(self) -> tuple[int, int, int]:
        """The shape of one window's attention."""
        return len(POOLINGS), self.layers, self.length * (self.length + 1) // 2


def default_epochs(train_windows: int) -> int:
    """Returns the paper's 3, or on small data enough for 200 steps."""
    return max(3, -(-200 // _steps(train_windows)))


def _steps(windows: int) -> int:
    return -(-windows // BATCH)


def batch_order(task: Task, seed: int, epoch: int) -> Rows:
    """A result depends on a taxonomy's windows alone: not on its name, the other taxonomies or the devices."""
    return np.random.default_rng([seed, epoch]).permutation(len(task.train_rows))


def train_grid(
    tasks: Sequence[Task],
    read: Reader,
    settings: Settings,
    restore: Callable[[Task], Trained],
    save: Callable[[Task, Trained], None],
) -> None:
    """Gives each task to `save` after each epoch. It asks `restore` for the tasks that have epochs done.

    In the background, `save` may miss any epoch but the last.
    """
    total = sum((settings.epochs - task.epochs_done) * _steps(len(task.train_rows)) for task in tasks)
    waves = [
        wave
        for classes in sorted({task.classes for task in tasks})
        for wave in _waves([task for task in tasks if task.classes == classes], settings.per_device)
    ]
    lanes = max(1, min(settings.lanes, len(waves)))
    feeds = [
        Feed(read, settings.window, devices.mesh(), _capacity(waves, settings, lanes))
        for _ in range(lanes if waves else 0)
    ]

    def with_a_feed(wave: list[Task], starts: list[Trained]) -> Iterator[int | _Epoch]:
        """A wave hands its feed on to the next, which mostly needs the same windows."""
        feed = feeds.pop()
        yield from _train_wave(wave, starts, feed, settings)
        feeds.append(feed)

    with progress.bar("Training", total, "step") as bar, _Saver(save, settings.saves_in_background) as saver:

        def jobs() -> Iterator[Iterator[int | _Epoch]]:
            for wave in waves:
                if wave[0].epochs_done:
                    saver.wait()  # Checkpoints are never read and written at the same time.
                yield with_a_feed(wave, _starts(wave, settings, restore))

        run_in_lanes(jobs(), lanes, lambda item: bar.update(item) if isinstance(item, int) else saver.save(item))
        saver.wait()


class _Saver(ThreadPoolExecutor):
    """Saves an epoch's tasks, at once or while training goes on. Even after an error, a finished epoch is saved.

    A GPU trains an epoch of a small study faster than it is saved, so a task's later epoch replaces one that waits.
    """

    def __init__(self, save: Callable[[Task, Trained], None], in_background: bool) -> None:
        super().__init__(1)
        self._save, self._in_background = save, in_background
        self._pending: list[Future] = []
        self._due: dict[str, tuple[Task, Trained]] = {}
        self._lock = threading.Lock()

    def save(self, epoch: _Epoch) -> None:
        with self._lock:
            self._due |= {task.name: (task, trained) for task, trained in epoch}
        if self._in_background:
            self._pending.append(self.submit(self._save_due))
        else:
            self._save_due()
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def _save_due(self) -> None:
        with self._lock:
            due, self._due = self._due, {}
        for task, trained in due.values():
            self._save(task, trained)


def _waves(tasks: list[Task], most_per_device: int) -> list[list[Task]]:
    """Returns waves of one size, so that one program serves all. A short wave repeats its last task."""
    count = -(-len(tasks) // (most_per_device * jax.device_count()))
    size = -(-len(tasks) // (count * jax.device_count())) * jax.device_count()
    waves = []
    for done in sorted({task.epochs_done for task in tasks}):
        level = [task for task in tasks if task.epochs_done == done]
        waves += [level[start : start + size] for start in range(0, len(level), size)]
    return [wave + wave[-1:] * (size - len(wave)) for wave in waves]


def _capacity(waves: list[list[Task]], settings: Settings, lanes: int) -> int:
    """Returns the windows that a feed holds on a device: all that it needs if they fit, and at least one call's.

    The number shapes the compiled programs, so it is rounded up for the next seed or run to use them again.
    """
    rows = [np.stack([np.concatenate([task.train_rows, task.eval_rows]) for task in wave]) for wave in waves]
    by_device = zip(*(rows_by_device(one, jax.device_count()) for one in rows), strict=True)
    needed = max(len(np.unique(np.concatenate(parts))) for parts in by_device)
    one_call = max(map(len, waves)) // jax.device_count() * CALL_STEPS * BATCH
    rounded = -(-needed // (CALL_STEPS * BATCH)) * CALL_STEPS * BATCH
    return min(rounded, max(one_call, settings.data_bytes // lanes // (2 * math.prod(settings.window))))


def _starts(wave: list[Task], settings: Settings, restore: Callable[[Task], Trained]) -> list[Trained]:
    first = wave[0]
    if first.epochs_done:
        return list(map(restore, wave))
    state = steps.initial_state(settings.pooling, settings.layers, first.classes, settings.seed, settings.length)
    return [Trained(state, np.empty((0, len(state.cnns), len(first.eval_rows), first.classes), np.float32))] * len(wave)


def _train_wave(wave: list[Task], starts: list[Trained], feed: Feed, settings: Settings) -> Iterator[int | _Epoch]:
    """Yields the steps taken by each call, and the tasks after each epoch.

    The host prepares each call while the devices work on the one before, and only then waits for that one.
    """
    mesh, first, split = devices.mesh(), wave[0], P(devices.DATA)
    real = len({task.name for task in wave})
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    states, history = devices.put(stacked.state, mesh, split), stacked.log_probabilities
    train, evaluate = steps.training_program(mesh, settings.kernels), steps.evaluation_program(mesh, settings.kernels)
    evaluation = in_calls(np.stack([task.eval_rows for task in wave]))

    for epoch in range(first.epochs_done, settings.epochs):
        orders = [(task, batch_order(task, settings.seed, epoch)) for task in wave]
        training = in_calls(np.stack([task.train_rows[order] for task, order in orders]))
        labels = in_calls(np.stack([task.train_labels[order] for task, order in orders]), steps.PADDING)
        done, parts = epoch * _steps(len(first.train_rows)), list[jax.Array]()
        with contextlib.closing(feed([rows for rows, _ in training + evaluation])) as batches:
            for targets, count in labels:
                arguments = *next(batches), devices.put(targets, mesh, split)
                states.wait()
                states = train(states, *arguments, np.uint32(settings.seed), np.int32(done), np.int32(count))
                done += count
                yield count * real
            for (_, count), (data, places) in zip(evaluation, batches, strict=True):
                jax.block_until_ready(parts[-1:])
                states.wait()
                parts.append(evaluate(states.cnns, data, places, np.int32(count)))
        joined = np.concatenate(devices.gather(parts), axis=1).swapaxes(1, 2)
        results = joined.reshape(*joined.shape[:2], -1, first.classes)[:, :, : len(first.eval_rows)]
        history = np.concatenate([history, results[:, None]], axis=1)
        gathered = Trained(devices.gather(states), history)
        finite = [bool(np.isfinite(one).all()) for one in history[:real]]
        yield [(wave[i], jax.tree.map(operator.itemgetter(i), gathered)) for i in range(real) if finite[i]]
        if not all(finite):
            name = wave[finite.index(False)].name
            raise UserError(f"the loss of {name} is not finite after epoch {epoch + 1}; earlier epochs are kept")
