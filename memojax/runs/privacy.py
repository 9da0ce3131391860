"""Keeps what we write from a user's text no more readable than that text is."""

from collections.abc import Iterable
from pathlib import Path

# These are bits of a file's mode, for its group and for others.
_ANY_ACCESS, _READ, _ENTER = 0o077, 0o044, 0o011


def are_public(files: Iterable[Path], destination: Path) -> bool:
    """Tells whether everyone can read all these files. A closed folder that also holds `destination` does not count."""
    files = [file.resolve() for file in files]
    destination = destination.resolve()
    folders = {folder for file in files for folder in file.parents} - {destination, *destination.parents}
    return _all_allow(files, _READ) and _all_allow(folders, _ENTER)


def _all_allow(paths: Iterable[Path], mode_bits: int) -> bool:
    return all(path.stat().st_mode & mode_bits == mode_bits for path in paths)


def is_private(path: Path) -> bool:
    """Tells whether nobody but the owner has any access."""
    return not path.stat().st_mode & _ANY_ACCESS


def make_private(*paths: Path) -> None:
    """Leaves files, and folders with all that is in them, to their owner alone."""
    for top in filter(Path.exists, paths):
        for path in (top, *top.rglob("*")):
            if not path.is_symlink() and not is_private(path):
                path.chmod(path.stat().st_mode & ~_ANY_ACCESS)
