"""Compiles memojax's programs for an A100 and an H100 without having one, and checks them: make gpu-check"""

import argparse
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.gpu_check import adapter, compiled, repair, rules, whole_study
from benchmarks.gpu_check.cards import A100, CARDS, H100, Card, absent_mesh
from benchmarks.gpu_check.compiled import Grid, Program
from benchmarks.workloads import models, projection
from memojax import devices
from memojax.errors import UserError
from memojax.study.probe.tuning import GPU as CNN_GPU

# These models get every pass on one device, and a pass of each kind on eight. The others get the main ones on one.
THOROUGH = ("Pythia-2.8B", "Pythia-12B")
_MAIN_PASSES = ("first try", "extraction", "recheck", "decoding")
_AUDIT_PASSES = ("audit decoding", "audit reading", "audit scores")
_PASSES_BY_COUNT = {1: None, 8: (*_MAIN_PASSES, *_AUDIT_PASSES)}
# On cards this small, the largest model must be split over two.
_SMALL_CARD = A100._replace(name="A100 cut to 32 GB", bytes=32 << 30)
# No machine code is run, so none is optimized. That changes neither the choice of kernels nor the memory.
_QUICK = {"--xla_backend_optimization_level": "0", "--xla_gpu_disable_gpuasm_optimizations": "true"}
_ADAPTED = f"{models.CHAT} with an adapter"
# A projection takes each kernel to reach this share of the card's peak rates.
PEAK_SHARE = 0.5


class Case(NamedTuple):
    model: str
    card: Card
    cards: int
    compile: Callable[[], list[Program]]

    def __str__(self) -> str:
        return f"{self.model} on {self.cards} x {self.card.name}"


@functools.cache
def _grid(layers: int, card: Card, count: int) -> list[Program]:
    """Models of one depth share these programs."""
    grid = Grid(layers, card, count)
    return [grid.training(), grid.evaluation(), grid.delta()]


def cases() -> Iterator[Case]:
    shapes = {model: models.architecture(config) for model, config in models.CONFIGS.items()}

    def case(model: str, card: Card, count: int, names: tuple[str, ...] | None, cnns: bool) -> Case:
        def work() -> list[Program]:
            passes = list(compiled.language_model(shapes[model], card, count, names))
            return passes + (_grid(shapes[model].layers, card, count) if cnns else [])

        return Case(model, card, count, work)

    for model in THOROUGH:
        for card in CARDS.values():
            yield from (case(model, card, count, names, True) for count, names in _PASSES_BY_COUNT.items())
    for model in (model for model in shapes if model not in THOROUGH):
        names = _MAIN_PASSES if model in models.STUDY else (*_MAIN_PASSES, *_AUDIT_PASSES)
        yield from (case(model, card, 1, names, model in models.STUDY) for card in CARDS.values())
    for card in CARDS.values():
        yield Case(_ADAPTED, card, 1, functools.partial(adapter.audit_programs, shapes[models.CHAT], card))
    largest, others = THOROUGH[-1], [name for name in CNN_GPU.convolutions if name != CNN_GPU.convolution]
    yield case(largest, _SMALL_CARD, 8, _MAIN_PASSES, False)
    yield Case(largest, A100, 1, lambda: list(map(Grid(shapes[largest].layers, A100, 1).training, others)))


def _table(programs: list[Program]) -> str:
    lines = [
        f"  {'':19}{'units':>6}{'GB':>8}{'planned':>9}{'resident':>9}{'arithmetic':>12}{'traffic':>9}{'by kernel':>10}"
        "  launches a step"
    ]
    for one in programs:
        arithmetic, traffic, by_kernel = (1e3 * seconds for seconds in one.least_seconds())
        planned = f"{one.planned_bytes / 1e9:.3f}" if one.planned_bytes else ""
        launches = ", ".join(f"{count:,.0f} {kind}" for kind, count in one.launches().items())
        lines.append(
            f"  {one.name:19}{one.units:6}{one.bytes / 1e9:8.3f}{planned:>9}{one.resident_bytes / 1e9:9.3f}"
            f"{arithmetic:12.1f}{traffic:9.1f}{by_kernel:10.1f}  {launches}"
        )
    return "\n".join(lines)


def _unit_seconds(found: list[tuple[Case, list[Program]]], card: Card, share: float) -> dict[str, dict[str, float]]:
    """Returns the time by kernel of a unit on one card, at this share of its peak rates."""
    seconds: dict[str, dict[str, float]] = {model: {} for model in models.STUDY}
    for case, programs in found:
        if (case.card, case.cards) == (card, 1) and case.model in seconds:
            seconds[case.model] |= {one.name: one.least_seconds()[2] / share / one.units for one in programs}
    return seconds


def check_adapter(programs: list[Program]) -> list[str]:
    slowdown = adapter.slowdown(models.architecture(models.CONFIGS[models.CHAT]), programs)
    print(f"  By kernel, the pass in 16 bits takes {slowdown:.2f} times as long as the base's bare products.")
    return list(rules.adapted(programs[0], slowdown))


def _print_projections(found: list[tuple[Case, list[Program]]]) -> None:
    print(f"\nThe device work of the paper's study, by kernel at {PEAK_SHARE:.0%} of one card's peak rates:")
    for name, card in CARDS.items():
        print(f"  {name}: {projection.project(_unit_seconds(found, card, PEAK_SHARE))}")
    print("The whole study on one H100, scaled from the times that were measured on one:")
    print(f"  {whole_study.project(_unit_seconds(found, H100, 1))}")


def check_the_check() -> list[str]:
    """The rules read the compiler's text, whose form may change. So they must still reject a step that is known bad."""
    naive = Grid(models.architecture(models.CONFIGS[THOROUGH[-1]]).layers, A100, 1).naive_training()
    print("\nThe training step of memojax 0.2.1 must be rejected:", _table([naive]), sep="\n")
    print(*(f"  Rejected: {fault}" for fault in rules.faults(naive)), sep="\n")
    expected = rules.weight_gradients, rules.tensor_cores
    return [f"The rule {rule.__name__} lets 0.2.1's training step pass." for rule in expected if not any(rule(naive))]


def _compile(case: Case) -> list[Program] | UserError:
    try:
        return case.compile()
    except UserError as error:  # The model does not fit.
        return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='Check only cases whose title has this, such as "12B on 1 x A100".')
    parser.add_argument("--json", type=Path, help="Write the projected seconds of a unit, for benchmarks.gpu.host.")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    devices.add_flags(devices.GPU_FLAGS | _QUICK)
    if not (chosen := [case for case in cases() if arguments.only in str(case)]):
        parser.error(f"no case has {arguments.only!r} in its title")
    absent_mesh(A100, 1)  # The plugin is loaded before any thread needs it.
    print(
        "Each row is one call. Units are windows, tokens with an adapter, and for the CNNs batches of one taxonomy.\n"
        "GB is a device's memory by the compiler, and planned is `plan`'s figure for it.\n"
        "Weights or attention are the resident part of both.\n"
        "Then come the least milliseconds at peak rates: by arithmetic, by traffic, and by the longer of each kernel."
    )
    found, failures = [], []
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for case, outcome in zip(chosen, pool.map(_compile, chosen), strict=True):
            if isinstance(outcome, UserError):
                failures.append(f"{case}: {outcome}.")
                continue
            print(f"\n{case}", _table(outcome), sep="\n", flush=True)
            found.append((case, outcome))
            failures += [f"{case}, {one.name}: {fault}" for one in outcome for fault in rules.faults(one)]
            if case.model == _ADAPTED:
                failures += [f"{case}: {fault}" for fault in check_adapter(outcome)]
    stated = {reason for _, programs in found for one in programs for reason in rules.reasons(one)}
    print("\nLarge products miss the tensor cores for these reasons:", *sorted(stated), sep="\n  ")
    if not arguments.only:
        failures += check_the_check()
        failures += repair.check_repair()
        _print_projections(found)
    if arguments.json:
        units = {name: _unit_seconds(found, card, PEAK_SHARE) for name, card in CARDS.items()}
        arguments.json.write_text(json.dumps(units, indent=2) + "\n")
    if failures:
        sys.exit("\n".join(["\nThe check failed.", *failures]))
    print(f"\nAll {sum(len(programs) for _, programs in found)} programs pass.")


if __name__ == "__main__":
    main()
