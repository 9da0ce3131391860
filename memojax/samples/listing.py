"""The files of a corpus: the user's, or those of the Python installation that runs us."""

import os
import random
import re
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from memojax.errors import UserError

LICENCE = re.compile(r"licen[cs]e|copying|notice|copyright", re.IGNORECASE)
# The quick start reads this much of the installed packages' sources, in files no larger than the second figure.
_PACKAGE_BYTES, _LARGEST_SOURCE = 12_000_000, 300_000


def _refuse(error: OSError) -> None:
    raise UserError(f"cannot read the folder {error.filename}: {error.strerror}")


def list_files(paths: Iterable[str]) -> list[Path]:
    """Each file once, in a fixed order. Links are followed, loops are not, and hidden files are passed over."""
    files: dict[Path, Path] = {}
    seen = set()
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"no such file or folder: {path}")
        found = [path]
        for folder, inner, names in os.walk(path, onerror=_refuse, followlinks=True) if path.is_dir() else ():
            if (real := Path(folder).resolve()) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            found += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        for file in filter(Path.is_file, found):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def own_installation() -> list[Path]:
    """The standard library without its tests, every package's licences, and a fixed sample of the packages' sources."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    standard = [path for path in library.rglob("*.py") if not left_out & set(path.relative_to(library).parts)]
    installed = {Path(str(file.locate())) for package in metadata.distributions() for file in package.files or ()}
    licences = [p for p in installed if LICENCE.search(p.name) and p.suffix not in (".py", ".pyc", ".pyi", ".json")]
    sources = sorted(path for path in installed if path.suffix == ".py" and path.is_file())
    random.Random(0).shuffle(sources)
    sample, room = [], _PACKAGE_BYTES
    for path in sources:
        if (size := path.stat().st_size) <= min(room, _LARGEST_SOURCE):
            sample.append(path)
            room -= size
    return sorted(filter(Path.is_file, {*standard, *licences, *sample}))
