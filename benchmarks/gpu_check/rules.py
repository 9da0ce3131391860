"""What `make gpu-check` requires of a compiled program. Each rule yields a sentence for each fault that it finds."""

import re
from collections.abc import Iterator

from benchmarks.gpu_check import hlo
from benchmarks.gpu_check.compiled import Program
from memojax.backends.jax.sizing import usable
from memojax.study.probe.cnn import variants

LARGE_FLOPS = 1e8  # in one launch
PLAN_MARGIN = 0.25
ADAPTED_WEIGHT_BYTES = 18e9
# The most that the audit's pass in 16 bits may take by kernel, in times of its bare products. The aim is 1.3 on both
# cards. An H100 has twice the arithmetic for each byte that it moves, and its limit only keeps what has been reached.
SLOWDOWNS = {"A100": 1.3, "H100": 1.4}

# A large product may miss the tensor cores only if "program: JAX's name for the operation" matches one of these.
REASONS = {
    r"^Delta: ": "Delta is exact, so that the pools keep their ties.",
    r"^(?!rough ).*/attention/(?!.*,oi->)": "Attention scores reach 100,000, where TF32 would round them by tens.",
}


def weight_gradients(program: Program) -> Iterator[str]:
    """A weight gradient that XLA fails to recognize becomes a forward convolution with a whole map as its filter."""
    largest = max(variant.kernel for variant in variants())
    sides = [one.filter_side for kernel in program.kernels for one in kernel.products if one.filter_side > largest]
    if sides:
        yield f"{len(sides)} weight gradients run as forward convolutions, with filters of side up to {max(sides)}."


def _off_tensor_cores(program: Program) -> Iterator[tuple[hlo.Product, str | None]]:
    """Yields each large product that misses the tensor cores, with the reason if there is one."""
    for kernel in program.kernels:
        for one in kernel.products:
            if one.unit == hlo.FLOAT32 and one.flops >= LARGE_FLOPS:
                where = f"{program.name}: {one.source}"
                yield one, next((reason for pattern, reason in REASONS.items() if re.search(pattern, where)), None)


def reasons(program: Program) -> set[str]:
    return {reason for _, reason in _off_tensor_cores(program) if reason}


def tensor_cores(program: Program) -> Iterator[str]:
    if missed := [one for one, reason in _off_tensor_cores(program) if not reason]:
        worst = max(missed)
        yield (
            f"{len(missed)} large products miss the tensor cores with no stated reason. The largest has "
            f"{worst.flops / 1e9:.1f} GFLOP and comes from {worst.source or 'an operation without a name'}."
        )


def no_fences(program: Program) -> Iterator[str]:
    if any(kernel.kind == "conditional" for kernel in program.kernels):
        yield "It has a conditional, such as the CPU's pool uses as a fence."


def fits(program: Program) -> Iterator[str]:
    if program.bytes > (room := usable(program.card.memory)):
        yield f"It needs {program.bytes / 1e9:.1f} GB, and the card offers {room / 1e9:.1f} GB."


def planned(program: Program) -> Iterator[str]:
    if program.planned_bytes is not None and not 1 <= program.planned_bytes / program.bytes <= 1 + PLAN_MARGIN:
        yield (
            f"`plan` expects {program.planned_bytes / 1e9:.3f} GB, which must be the compiler's "
            f"{program.bytes / 1e9:.3f} GB or up to {PLAN_MARGIN:.0%} more."
        )


def adapted(program: Program, slowdown: float) -> Iterator[str]:
    """Judges the audit of a model with an adapter, by one of its programs."""
    if program.resident_bytes > ADAPTED_WEIGHT_BYTES:
        yield f"Its weights take {program.resident_bytes / 1e9:.1f} GB, and may take {ADAPTED_WEIGHT_BYTES / 1e9:.0f}."
    limit = SLOWDOWNS[program.card.name]
    if slowdown > limit:
        yield f"Its pass in 16 bits takes {slowdown:.2f} times as long as its bare products, and may take {limit}."


def faults(program: Program) -> list[str]:
    return [fault for rule in (weight_gradients, tensor_cores, no_fences, fits, planned) for fault in rule(program)]
