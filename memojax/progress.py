"""Progress and notes for a person, on stderr. Of several processes, only the leader speaks."""

import sys

from tqdm import tqdm

from memojax import devices


def bar(description: str, total: int | None, unit: str = "window", quiet_for: float = 0) -> tqdm:
    """Returns a progress bar, which stays hidden for its first `quiet_for` seconds."""
    # A job's log file gets a line every half minute, not five a second.
    interval = 0.2 if sys.stderr.isatty() else 30
    silent = {} if devices.is_leader() else {"disable": True}
    return tqdm(
        desc=description, total=total, unit=f" {unit}s", mininterval=interval, maxinterval=60, delay=quiet_for, **silent
    )


def note(message: str) -> None:
    """Prints a line above any progress bars."""
    if devices.is_leader():
        tqdm.write(message, file=sys.stderr)
