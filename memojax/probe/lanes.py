"""Runs a few generators side by side, and hands what they yield to the calling thread."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")


def run_in_lanes(jobs: Iterable[Iterator[Item]], lanes: int, take: Callable[[Item], object]) -> None:
    """A job waits while its item is taken. After an error or Ctrl-C, each stops at its next item. No item is None."""
    if lanes == 1:  # JAX's context managers reach only their own thread.
        for one in itertools.chain.from_iterable(jobs):
            take(one)
        return
    waiting = iter(jobs)
    with ThreadPoolExecutor(lanes) as pool:
        running = {pool.submit(next, job, None): job for job in itertools.islice(waiting, lanes)}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job: Iterator[Item] | None = running.pop(future)
                if (item := future.result()) is None:
                    job = next(waiting, None)
                else:
                    take(item)
                if job is not None:
                    running[pool.submit(next, job, None)] = job
