"""Threads that keep the devices busy: jobs that run side by side, and reading that runs ahead."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def run_in_lanes(jobs: Iterable[Iterator[Item]], lanes: int, take: Callable[[Item], object]) -> None:
    """Runs up to `lanes` generators at once, each in a thread, and passes their items to `take` in this thread.

    A job waits while its item is taken. After an error or Ctrl-C, each stops at its next item. No item is None.
    """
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
                item = future.result()
                if item is None:  # The job has ended, and its lane is free.
                    job = next(waiting, None)
                else:
                    take(item)
                if job is not None:
                    running[pool.submit(next, job, None)] = job


def read_ahead(load: Callable[[Key], Item], keys: Iterable[Key], threads: int = 1) -> Iterator[Item]:
    """Yields `load(key)` for each key, in order. Each thread loads a later item while the caller has this one."""
    with ThreadPoolExecutor(threads) as pool:
        ahead = []
        for key in keys:
            ahead.append(pool.submit(load, key))
            if len(ahead) > threads:
                yield ahead.pop(0).result()
        while ahead:
            yield ahead.pop(0).result()
