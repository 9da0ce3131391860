"""Trains the grid of taxonomies x variants, in as many waves as memory needs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Float

from memojax import devices, progress
from memojax.attention.store import window_bytes
from memojax.errors import UserError
from memojax.probe import steps
from memojax.probe.feed import CALL_STEPS, Feed, Reader, in_calls, rows_by_device
from memojax.probe.lanes import run_in_lanes
from memojax.probe.steps import BATCH, State
from memojax.shapes import Rows


class Task(NamedTuple):
    """One taxonomy. Rows are the store's."""

    name: str
    classes: int
    train_rows: Rows
    train_labels: np.ndarray
    eval_rows: Rows
    epochs_done: int = 0


class Trained(NamedTuple):
    state: State
    log_probabilities: Float[np.ndarray, "epoch variant window class"]


@dataclasses.dataclass(frozen=True)
class Settings:
    layers: int
    epochs: int
    seed: int
    pooling: str
    convolution: str
    per_device: int  # the most taxonomies that a device trains at once
    data_bytes: int  # the most attention that a device holds
    lanes: int = 1  # waves that train side by side


def default_epochs(train_windows: int) -> int:
    """The paper's 3, or on small data enough for 200 steps."""
    return max(3, -(-200 // _steps(train_windows)))


def taxonomy_bytes(layers: int) -> int:
    """An estimate from above of what training one taxonomy takes on a device, without its data."""
    return (200 + 6 * layers) * 1_000_000


def taxonomies_per_device(layers: int, memory: int, on_cpu: bool) -> int:
    if taxonomy_bytes(layers) > memory // 2:
        raise UserError(f"too little memory: training needs {2 * taxonomy_bytes(layers) / 1e9:.1f} GB on a device")
    return (
        1
        if on_cpu
        else int(0.4 * memory) // (taxonomy_bytes(layers) + 2 * CALL_STEPS * BATCH * window_bytes(layers)) or 1
    )


def default_lanes(layers: int, memory: int, on_cpu: bool, device_count: int) -> int:
    """One step's products are too small to keep a CPU's cores busy. Several devices must all take turns alike."""
    return 2 if on_cpu and device_count == 1 and 4 * taxonomy_bytes(layers) <= memory else 1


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
    """`save` gets each task after each epoch. `restore` is asked for the tasks that have epochs done."""
    total = sum((settings.epochs - task.epochs_done) * _steps(len(task.train_rows)) for task in tasks)
    groups = [
        _waves([task for task in tasks if task.classes == classes], settings.per_device)
        for classes in sorted({task.classes for task in tasks})
    ]
    lanes = max(1, min(settings.lanes, len(tasks)))
    jobs = (
        _train_wave(wave, _starts(wave, settings, restore), read, capacity, settings)
        for waves in groups
        for capacity in [_capacity(waves, settings.layers, settings.data_bytes // lanes)]
        for wave in waves
    )
    with progress.bar("Training", total, "step") as bar:
        run_in_lanes(jobs, lanes, lambda item: bar.update(item) if isinstance(item, int) else save(*item))


def _waves(tasks: list[Task], most_per_device: int) -> list[list[Task]]:
    """Waves of one size, so that one program serves all. A short wave repeats its last task."""
    count = -(-len(tasks) // (most_per_device * jax.device_count()))
    size = -(-len(tasks) // (count * jax.device_count())) * jax.device_count()
    waves = []
    for done in sorted({task.epochs_done for task in tasks}):
        level = [task for task in tasks if task.epochs_done == done]
        waves += [level[start : start + size] for start in range(0, len(level), size)]
    return [wave + wave[-1:] * (size - len(wave)) for wave in waves]


def _all_rows(wave: list[Task]) -> np.ndarray:
    return np.stack([np.concatenate([task.train_rows, task.eval_rows]) for task in wave])


def _capacity(waves: list[list[Task]], layers: int, data_bytes: int) -> int:
    """Windows on a device: those of a whole wave if they fit, else those of one call."""
    whole = max(len(rows) for wave in waves for rows in rows_by_device(_all_rows(wave), jax.device_count()))
    one_call = len(waves[0]) // jax.device_count() * CALL_STEPS * BATCH
    return whole if whole * window_bytes(layers) <= data_bytes else one_call


def _starts(wave: list[Task], settings: Settings, restore: Callable[[Task], Trained]) -> list[Trained]:
    first = wave[0]
    if first.epochs_done:
        return list(map(restore, wave))
    state = steps.initial_state(settings.pooling, settings.layers, first.classes, settings.seed)
    return [Trained(state, np.empty((0, len(state.cnns), len(first.eval_rows), first.classes), np.float32))] * len(wave)


def _train_wave(
    wave: list[Task], starts: list[Trained], read: Reader, capacity: int, settings: Settings
) -> Iterator[int | tuple[Task, Trained]]:
    """Yields the steps taken by each call, and each task after each epoch."""
    mesh, first, split = devices.mesh(), wave[0], P(devices.DATA)
    real = len({task.name for task in wave})
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    states, history = devices.put(stacked.state, mesh, split), stacked.log_probabilities
    feed = Feed(read, settings.layers, mesh, _all_rows(wave), capacity)
    train = steps.training_program(mesh, settings.convolution)

    for epoch in range(first.epochs_done, settings.epochs):
        orders = [batch_order(task, settings.seed, epoch) for task in wave]
        rows = in_calls(np.stack([task.train_rows[order] for task, order in zip(wave, orders, strict=True)]))
        labels = in_calls(
            np.stack([task.train_labels[order] for task, order in zip(wave, orders, strict=True)]), steps.PADDING
        )
        done = epoch * _steps(len(first.train_rows))
        for (data, places), (targets, count) in zip(feed([call for call, _ in rows]), labels, strict=True):
            batches = devices.put((places, targets), mesh, split)
            states = train(states, data, *batches, np.uint32(settings.seed), np.int32(done), np.int32(count))
            jax.block_until_ready(states)
            done += count
            yield count * real
        history = np.concatenate([history, _evaluate(states, wave, feed, settings)[:, None]], axis=1)
        gathered = Trained(devices.gather(states), history)
        for index, task in enumerate(wave[:real]):
            if not np.isfinite(history[index]).all():
                raise UserError(
                    f"the loss of {task.name} is not finite after epoch {epoch + 1}; earlier epochs are kept"
                )
            yield task, jax.tree.map(lambda leaf: leaf[index], gathered)  # noqa: B023


def _evaluate(
    states: State, wave: list[Task], feed: Feed, settings: Settings
) -> Float[np.ndarray, "taxonomy variant window class"]:
    mesh = devices.mesh()
    evaluate = steps.evaluation_program(mesh, settings.convolution)
    calls = in_calls(np.stack([task.eval_rows for task in wave]))
    parts = [
        devices.gather(evaluate(states.cnns, data, devices.put(places, mesh, P(devices.DATA)), np.int32(count)))
        for (data, places), (_, count) in zip(feed([rows for rows, _ in calls]), calls, strict=True)
    ]
    joined = np.concatenate(parts, axis=1).swapaxes(1, 2)
    return joined.reshape(*joined.shape[:2], -1, joined.shape[-1])[:, :, : len(wave[0].eval_rows)]
