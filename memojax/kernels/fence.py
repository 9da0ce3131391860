"""Keeps XLA's CPU compiler from fusing a computation into the loops that use its result."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

# fence(compute, unknown) returns compute(). `unknown` is any array whose values the compiler cannot know.
Fence = Callable[[Callable[[], Any], Array], Any]


def fenced(compute: Callable[[], Any], unknown: Array) -> Any:
    """Nothing is fused across a conditional, while `optimization_barrier` does not stop that on a CPU."""
    return jax.lax.cond(unknown[(0,) * unknown.ndim] == 0, compute, compute)


def unfenced(compute: Callable[[], Any], _: Array) -> Any:
    return compute()
