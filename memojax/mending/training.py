"""Trains until each private span ranks like its decoys. It finds its own rate, and goes on after a kill."""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax import devices, progress
from memojax.errors import UserError, reading
from memojax.mending.objective import Goals, Question, Standing, losses, standing
from memojax.mending.step import OPTIMIZER, Batch, State, Stepper, all_rows
from memojax.mending.trainable import Parameters, Trainable
from memojax.runs.folder import RunFolder

_MOST_EPOCHS = 200
_MOST_FALLS = 5
SECONDS_BETWEEN_SAVES = 120
_FIRST_RATE, _HIGHEST_RATE = 2e-6, 2e-3
_GROWTH = 1.4  # The rate grows so much with each step,
_FIRST_HARM = 0.03  # until the kept tokens of a batch have lost so much probability.
_LEAST_GAIN = 0.95  # After an epoch that does not bring the loss down to this share, the rate falls.
_FALL = 0.5
_FEWEST_STEPS = 20  # Shorter epochs are judged several at a time.
STEP_TOKENS = 512, 4096
_STEPS_AN_EPOCH = 32


@dataclasses.dataclass
class Schedule:
    epoch: int = 0
    rate: float = _FIRST_RATE
    is_growing: bool = True
    loss: float = math.inf  # of the last epoch that was judged
    steps: int = 0  # since then
    falls: int = 0

    @property
    def goes_on(self) -> bool:
        """Goals may contradict each other, so training also ends once it has long stopped gaining."""
        return self.falls < _MOST_FALLS and self.epoch < _MOST_EPOCHS

    def after_step(self, harm: float) -> None:
        self.steps += 1
        if self.is_growing:
            self.is_growing = harm < _FIRST_HARM and self.rate * _GROWTH < _HIGHEST_RATE
            self.rate *= _GROWTH if self.is_growing else _FALL

    def after_epoch(self, loss: float) -> None:
        self.epoch += 1
        if self.steps < _FEWEST_STEPS:
            return
        if not self.is_growing and loss > _LEAST_GAIN * self.loss:
            self.fall()
        else:
            self.loss = loss
            self.steps = 0

    def fall(self) -> None:
        self.rate *= _FALL
        self.falls += 1
        self.loss = math.inf  # The next epoch shows what the new rate is worth.
        self.steps = 0


def spread(shape: tuple[int, ...], mesh: Mesh) -> P:
    """Splits a trained tensor or its moments over all devices, if its first axis allows it."""
    return P(mesh.axis_names) if len(shape) > 1 and shape[0] % mesh.size == 0 else P()


def jitted(stepper: Stepper, state: State, mesh: Mesh) -> Any:
    shardings = jax.tree.map(lambda array: NamedSharding(mesh, spread(array.shape, mesh)), state)
    return jax.jit(stepper.__call__, donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, P())))


class Trainer:
    def __init__(self, model: Trainable, questions: list[Question], goals: Goals, mesh: Mesh, precision: str) -> None:
        self._mesh = mesh
        self._goals = goals
        self._goals_on_devices = devices.put(goals, mesh, P())
        self._rows = all_rows(questions, model.architecture)
        self._frozen = model.load_frozen(precision, mesh)
        parameters = {name: self._put(model.read(name)) for name in dict.fromkeys(model.names.values())}
        moments = jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), jax.eval_shape(OPTIMIZER.init, parameters))
        scores = np.zeros((2, len(goals.roles)), np.float32)
        self._state = State(parameters, *jax.tree.map(self._put, (moments, *scores)))
        self._step = jitted(Stepper(model, model.specs(self._frozen), mesh, precision), self._state, mesh)
        self.schedule = Schedule()

    def train(self, folder: RunFolder, checkpoint: Path, seed: int) -> Parameters:
        """Returns the trained parameters. The `checkpoint` in the run folder has the state of a recent epoch."""
        if checkpoint.exists():
            self._restore(checkpoint)
        else:
            original = self._measure()
            self._state = self._state._replace(floors=self._put(original))
        saved_at = time.monotonic()
        with progress.bar("Repairing", None, "epoch") as bar:
            while self.schedule.goes_on:
                now = self.run_epoch(seed)
                bar.set_postfix_str(f"{now.unsettled:,} spans to go", refresh=False)
                bar.update()
                # An epoch's scores are from many steps, so the last step's weights must confirm them.
                if now.is_done and standing(self._goals, self._measure(), self._floors()).is_done:
                    break
                if now.has_forgotten and math.isfinite(self.schedule.loss):
                    self.schedule.fall()  # What is left comes from the noise of the steps.
                if multihost_utils.broadcast_one_to_all(np.int32(time.monotonic() - saved_at)) >= SECONDS_BETWEEN_SAVES:
                    self._save(folder, checkpoint)
                    saved_at = time.monotonic()
        return self.parameters()

    def run_epoch(self, seed: int) -> Standing:
        goals, floors = self._goals, self._floors()
        order = np.random.default_rng([seed, self.schedule.epoch]).permutation(len(self._rows.tokens) - 1)
        scores = self._take_steps(order, self.schedule)
        self.schedule.after_epoch(float(losses(scores, goals.roles, goals.levels(scores), floors).sum()))
        return standing(goals, scores, floors)

    def parameters(self) -> Parameters:
        return devices.gather(self._state.parameters)

    def _floors(self) -> np.ndarray:
        return np.array(devices.gather(self._state.floors))

    def _measure(self) -> np.ndarray:
        """Scores all tokens by steps that change no weight, which needs no second program."""
        return self._take_steps(np.arange(len(self._rows.tokens) - 1), Schedule(rate=0, is_growing=False))

    def _take_steps(self, order: np.ndarray, schedule: Schedule) -> np.ndarray:
        """Takes steps on the rows in this order, and returns the scores. Empty rows fill a batch up for the devices."""
        size = self._rows.tokens.shape[1]
        count = max(1, int(np.clip(len(order) * size / _STEPS_AN_EPOCH, *STEP_TOKENS)) // size)
        replicas = self._mesh.shape[devices.DATA]
        for first in range(0, len(order), count):
            some = order[first : first + count]
            rows = np.pad(some, (0, math.ceil(count / replicas) * replicas - len(some)), constant_values=-1)
            batch = devices.put(Batch(*(array[rows] for array in self._rows)), self._mesh, P(devices.DATA))
            rate = np.float32(schedule.rate)
            self._state, harm = self._step(self._state, self._frozen, self._goals_on_devices, batch, rate)
            schedule.after_step(float(harm))
        scores = np.array(devices.gather(self._state.scores))  # A view would share the buffer that is donated.
        if not np.isfinite(scores).all():
            raise UserError("the model's scores are no longer finite; repair it with --precision=float32")
        return scores

    def _put(self, array: np.ndarray) -> jax.Array:
        return devices.put(array, self._mesh, spread(array.shape, self._mesh))

    def _save(self, folder: RunFolder, checkpoint: Path) -> None:
        arrays = devices.gather(jax.tree.leaves(self._state))
        folder.write(checkpoint, lambda path: np.savez(path, *arrays, schedule=json.dumps(vars(self.schedule))))

    def _restore(self, checkpoint: Path) -> None:
        structure: Any = jax.tree.structure(self._state)
        del self._state  # The devices may have no room for two.
        with reading(checkpoint), np.load(checkpoint) as saved:
            self._state = structure.unflatten(self._put(saved[f"arr_{n}"]) for n in range(structure.num_leaves))
            self.schedule = Schedule(**json.loads(saved["schedule"].item()))
        progress.note(f"Going on after epoch {self.schedule.epoch}")
