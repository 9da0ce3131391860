"""Times one kind of work."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]  # what a part of the benchmark found, as it goes into the JSON file


def timed(work: Callable[[], object], repeats: int, units: float, flops: float, rate: str) -> Figures:
    """Returns the median seconds of a unit. `work` must wait for the card, and its first call is timed apart.

    `flops` is the arithmetic that one unit needs, and `rate` names the measured rate that it is compared with.
    """
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times[1:]) / units, "first_call": times[0], "flops": flops, "rate": rate}
