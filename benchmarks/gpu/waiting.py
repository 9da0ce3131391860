"""Stand-ins for the compiled programs, which only take as long as a card is projected to."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.gpu.rehearsal import assumed_margins
from benchmarks.workloads.programs import abstract_decoder
from memojax import devices
from memojax.backends.jax.passes import Generate, Generated, Pass, Score, Scored, Shared
from memojax.backends.jax.runner import Program, Runner
from memojax.backends.jax.tuning import GPU
from memojax.lm import TokenScores
from memojax.model.architecture import Architecture
from memojax.shapes import PAPER, POOLINGS
from memojax.study.probe import feed, steps


@dataclasses.dataclass
class Result:
    """Like an array on a card, it exists at once, and only the one who fetches it waits."""

    value: np.ndarray
    ready: float

    def block_until_ready(self) -> "Result":
        if (seconds := self.ready - time.perf_counter()) > 0:
            time.sleep(seconds)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.block_until_ready().value.copy()  # The copy stands for the transfer to the host.


class Device:
    """It does its work in the order in which it was queued. `unit_seconds` has the time of a unit of each program."""

    def __init__(self, unit_seconds: Mapping[str, float]) -> None:
        self.waited = 0.0
        self._unit_seconds, self._free, self._lock = unit_seconds, 0.0, threading.Lock()

    def queue(self, program: str, units: int, results: Any) -> Any:
        leaves, tree = jax.tree.flatten(results)  # A jitted function too does this before the card can start.
        seconds = units * self._unit_seconds[program]
        with self._lock:
            ready = self._free = max(self._free, time.perf_counter()) + seconds
            self.waited += seconds
        return jax.tree.unflatten(
            tree, [Result(one.value if isinstance(one, Result) else one, ready) for one in leaves]
        )


class WaitingRunner(Runner):
    """It batches as on a GPU."""

    def __init__(self, architecture: Architecture, device: Device) -> None:
        super().__init__(abstract_decoder(architecture, architecture.weight_type, devices.mesh()), devices.mesh(), 0)
        self.tuning, self._device = GPU, device

    def _compile(self, pass_: Pass, row_shapes: tuple, shared_shapes: Shared) -> Program:
        rows, rng = self.full_batch(pass_), np.random.default_rng(0)
        shape = (rows, len(POOLINGS), self.decoder.architecture.layers, PAPER.cells)
        cells = rng.random(shape, np.float32).astype(np.float16)

        def call(_: Any, shared: Shared, batch: tuple) -> Any:
            if isinstance(pass_, Generate):
                return self._device.queue("decoding", rows, Generated(np.ones((rows, PAPER.suffix), np.int32), cells))
            margins = assumed_margins(np.asarray(batch[0]))
            if isinstance(pass_, Score) and pass_.exact:
                return self._device.queue("recheck", rows, Scored(TokenScores(margins)))
            return self._device.queue("extraction", rows, Scored(TokenScores(margins), cells))

        return Program(call, rows // self.replicas, 0)


@contextlib.contextmanager
def waiting_grid(device: Device) -> Iterator[None]:
    """Replaces training, evaluation and the card's buffer of attention. The host still reads and hands over all."""

    def train(states: steps.State, data: None, rows: jax.Array, *rest: Any) -> steps.State:
        return device.queue("training", len(rows) * int(rest[-1]), states)

    def evaluate(cnns: list, data: None, rows: jax.Array, count: int) -> Result:
        classes = jax.tree.leaves(cnns[0].dense2.bias)[0].value.shape[-1]
        shape = (len(rows), feed.CALL_STEPS, len(cnns), steps.BATCH, classes)
        return device.queue("evaluation", len(rows) * int(count), np.full(shape, -np.log(classes), np.float32))

    staging = functools.cache(lambda shape, _: np.empty(shape, np.float16))

    def transfer(chunks: list[np.ndarray], _: object) -> None:
        """On its way to a card, an array is copied into a buffer that is used again."""
        for chunk in chunks:
            np.copyto(staging(chunk.shape, threading.get_ident()), chunk)

    with (
        mock.patch.object(feed, "_transfer", transfer),
        mock.patch.object(steps, "training_program", lambda *_: train),
        mock.patch.object(steps, "evaluation_program", lambda *_: evaluate),
        mock.patch.object(feed, "_programs", lambda _: (lambda *_: None,) * 2),
    ):
        yield
