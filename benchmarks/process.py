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


def _run(arguments: list[str], folder: str | None) -> Usage:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, cwd=folder)
    if done.returncode:
        raise RuntimeError(done.stderr)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, peak, done.stdout, done.stderr)


def python_usage(arguments: list[str], folder: str | None = None) -> Usage:
    """It starts from a fresh process, since a child's peak counts its parent's size and its elder siblings."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run, (arguments, folder))


def memojax_usage(verb: str, checkout: str | None = None, /, **options: object) -> Usage:
    """With a `checkout`, the command is that folder's version of memojax."""
    return python_usage(["-m", "memojax", verb, *(f"--{name}={value}" for name, value in options.items())], checkout)
