"""Keeps two jobs out of one run folder, and never keeps a job out on behalf of a dead one."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator
from pathlib import Path

# Without flock, the holder touches a marker this often, and counts as dead after this many missed beats.
_BEAT_SECONDS, _MISSED_BEATS = 5.0, 8


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Holds the lock, or raises BlockingIOError if another job does."""
    with path.open("ab") as file, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # Some Lustre and NFS mounts have no flock.
            stack.enter_context(_marked(path.with_suffix(".marker")))
        yield


def _is_alive(marker: Path) -> bool:
    """Watches the marker for a beat. Its age would say nothing, since the clocks of two hosts may differ."""
    with contextlib.suppress(FileNotFoundError):
        first = marker.stat().st_mtime_ns
        for _ in range(_MISSED_BEATS):
            time.sleep(_BEAT_SECONDS)
            with marker.open("rb"):  # Opening the file makes NFS look at it afresh.
                if marker.stat().st_mtime_ns != first:
                    return True
        marker.unlink()
    return False


@contextlib.contextmanager
def _marked(marker: Path) -> Iterator[None]:
    if _is_alive(marker):
        raise BlockingIOError
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        raise BlockingIOError from None
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                marker.touch()

    (heart := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        marker.unlink(missing_ok=True)
