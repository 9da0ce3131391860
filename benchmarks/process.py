"""Time and peak memory of a command in a process of its own."""

import multiprocessing
import resource
import subprocess
import sys
import time
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str
    log: str


def _run(arguments: list[str]) -> Usage:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "memojax", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, peak, done.stdout, done.stderr)


def memojax_usage(verb: str, **options: object) -> Usage:
    """Started from a fresh process: a child's peak starts at its parent's size, and counts its elder siblings."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run, ([verb, *(f"--{name}={value}" for name, value in options.items())],))
