"""Threads that keep the devices busy: jobs that run side by side, and reading that runs ahead."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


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


def read_ahead(load: Callable[[Key], Item], keys: Iterable[Key]) -> Iterator[Item]:
    """Yields `load(key)` for each key. Another thread loads the next item while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for key in keys:
            ready, ahead = ahead, pool.submit(load, key)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
