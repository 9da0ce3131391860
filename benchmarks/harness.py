"""Times two sides in turn, and reports the ratio."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from absl import app, flags

from benchmarks.peers import baselines

JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")
REPEATS = flags.DEFINE_integer(
    "repeats", None, "Turns of each side. Default: 3, or 9 for the short ones.", lower_bound=1
)
MODEL = flags.DEFINE_string("model", "EleutherAI/pythia-70m-deduped", "The language model, where one is used.")

_compile_seconds: list[float] = []


def _note_compiling(event: str, duration_secs: float, **_: str | int) -> None:
    if event.endswith(("backend_compile_duration", "mlir_module_duration")):
        _compile_seconds.append(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_note_compiling)


@dataclasses.dataclass
class Result:
    name: str
    memojax_seconds: float
    baseline_seconds: float
    speedup: float
    compile_seconds: float
    note: str


def seconds(work: Callable[[], Any]) -> float:
    time.sleep(0.3)  # The other side's threads spin for a while after their work.
    start = time.perf_counter()
    jax.block_until_ready(work())
    baselines.wait()
    return time.perf_counter() - start


def fastest(options: Iterable[Any], work: Callable[[Any], Any]) -> Any:
    """Returns the baseline's best setting. `work` must do the same amount for each."""
    options = list(options)
    work(options[0])
    return min(options, key=lambda option: seconds(lambda: work(option)))


def matrix_rates() -> list[float]:
    """FLOP/s of a large float32 product in JAX and in PyTorch. Their gap is part of a ratio, and not our doing."""
    side = 3072 if baselines.DEVICE == "cpu" else 8192
    ours, theirs = jax.numpy.ones((side, side)), torch.ones(side, side, device=baselines.DEVICE)
    products = (lambda: jax.numpy.matmul(ours, ours, precision="highest"), lambda: theirs @ theirs)
    return [2 * side**3 / min(seconds(product) for _ in range(4)) for product in products]


def compare(
    name: str,
    ours: Callable[[], Any],
    baseline: Callable[[], Any],
    check: Callable[[Any, Any], None],
    note: str,
    units: tuple[float, float] = (1, 1),
    repeats: int = 3,
) -> Result:
    """`check` gets the results of the first turn, before any other. That turn's time is taken less its compiling.

    Times are divided by each side's `units`.
    """
    results: list[Any] = []
    _compile_seconds.clear()
    first = seconds(lambda: results.append(jax.block_until_ready(ours()))), seconds(lambda: results.append(baseline()))
    compiling = sum(_compile_seconds)
    check(*results)
    turns = [(first[0] - compiling, first[1])]
    turns += [(seconds(ours), seconds(baseline)) for _ in range((REPEATS.value or repeats) - 1)]
    mine, theirs = (np.median(turns, axis=0) / units).tolist()
    return Result(name, mine, theirs, theirs / mine, compiling, note)


def require_close(ours: Any, theirs: Any, tolerance: float) -> None:
    """Within a share of the largest value."""
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), err_msg="The sides differ.")


def require_mostly(agree: np.ndarray, what: str) -> None:
    """Rounding may flip a near tie between two tokens."""
    if agree.mean() < 0.98:
        raise AssertionError(f"The sides agree on only {agree.mean():.1%} of {what}.")


def table(results: Sequence[Result]) -> str:
    lines = [f"{'':50}{'memojax':>11}{'PyTorch':>11}{'ratio':>7}{'compiling':>11}"]
    lines += [
        f"{r.name:50}{r.memojax_seconds:9.3f} s{r.baseline_seconds:9.3f} s{r.speedup:7.2f}"
        f"{r.compile_seconds:9.1f} s  {r.note}"
        for r in results
    ]
    rates = " and ".join(f"{rate / 1e9:.0f}" for rate in matrix_rates())
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    versions = f"jax {jax.__version__} and torch {torch.__version__} multiply large matrices at {rates} GFLOP/s"
    return "\n".join([*lines, f"{machine}; {versions}"])


def main(measure: Callable[[], Result | list[Result]]) -> None:
    def run(_: list[str]) -> None:
        outcome = measure()
        print(table(outcome if isinstance(outcome, list) else [outcome]))
        if JSON.value:
            Path(JSON.value).write_text(json.dumps(outcome, default=dataclasses.asdict, indent=2) + "\n")

    app.run(run, [*sys.argv[:1], "--verbosity=-1", *sys.argv[1:]])
