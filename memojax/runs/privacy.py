"""Keeps what we write from a user's text no more readable than that text is."""

import stat
from collections.abc import Iterable
from pathlib import Path

_READABLE, _OPEN = stat.S_IRGRP | stat.S_IROTH, stat.S_IXGRP | stat.S_IXOTH


def are_public(files: Iterable[Path], destination: Path) -> bool:
    """Tells whether everyone can read all these files. A closed folder that also holds `destination` does not count."""
    paths = [file.resolve() for file in files]
    folders = {folder for path in paths for folder in path.parents} - set(destination.resolve().parents)
    folders.discard(destination.resolve())
    return all(path.stat().st_mode & _READABLE == _READABLE for path in paths) and all(
        folder.stat().st_mode & _OPEN == _OPEN for folder in folders
    )


def close(*paths: Path) -> None:
    """Leaves files, and folders with all that is in them, to their owner alone."""
    for one in (one for path in paths if path.exists() for one in (path, *path.rglob("*"))):
        if not one.is_symlink() and (mode := one.stat().st_mode) & 0o077:
            one.chmod(stat.S_IMODE(mode) & ~0o077)
