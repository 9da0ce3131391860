"""Progress and notes for a person, on stderr."""

import sys

from tqdm import tqdm


def bar(description: str, total: int | None, unit: str = "window", quiet_for: float = 0) -> tqdm:
    """A progress bar, which stays hidden for its first `quiet_for` seconds."""
    # A job's log file gets a line every half minute, not five a second.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=description, total=total, unit=unit, mininterval=interval, maxinterval=60, delay=quiet_for)


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
