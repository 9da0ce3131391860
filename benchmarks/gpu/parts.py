"""Runs the parts of a benchmark in another process, so that one that fails, crashes or hangs does not stop the rest."""

import importlib
import multiprocessing
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.gpu.timing import Figures


class Part(NamedTuple):
    name: str
    function: str  # as "module:name". Only the worker imports it, so a missing library fails only its own parts.
    arguments: tuple = ()
    fresh: bool = False  # It starts a new process, since JAX never gives back the memory of earlier parts.


def _work(parts: Sequence[Part], results: Connection) -> None:
    for part in parts:
        results.recv()
        try:
            module, _, name = part.function.partition(":")
            results.send(getattr(importlib.import_module(module), name)(*part.arguments))
        except Exception as error:
            traceback.print_exc()
            results.send({"error": f"{type(error).__name__}: {error}".strip().splitlines()[0]})


def _ask(worker: Connection, seconds: float) -> Figures:
    try:
        worker.send(None)
        return worker.recv() if worker.poll(seconds) else {"error": f"It was stopped after {seconds:.0f} s."}
    except (EOFError, OSError):
        return {"error": "Its process died."}


def run(parts: Sequence[Part], seconds: float, seconds_each: float) -> Iterator[tuple[str, Figures]]:
    """Yields each part's figures, or its "error". An error may leave the card unusable, so a new worker starts."""
    waiting, end, context = list(parts), time.monotonic() + seconds, multiprocessing.get_context("spawn")
    while waiting and time.monotonic() < end:
        ours, theirs = context.Pipe()
        worker = context.Process(target=_work, args=(waiting, theirs))
        worker.start()
        theirs.close()
        try:
            while True:
                name, figures = waiting.pop(0).name, _ask(ours, max(0, min(seconds_each, end - time.monotonic())))
                yield name, figures
                if "error" in figures or not waiting or waiting[0].fresh:
                    break
        finally:
            worker.kill()
            worker.join()
    yield from ((part.name, {"error": "No time was left for it."}) for part in waiting)
