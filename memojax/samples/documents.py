"""The documents of a corpus: the user's files, or the Python installation that runs us."""

import collections
import os
import random
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from memojax.errors import UserError, first_line
from memojax.samples.cells import column_name
from memojax.samples.files import json_records, open_text

LICENCE = re.compile(r"licen[cs]e|copying|notice|copyright", re.IGNORECASE)
LONGEST_FILE = 1 << 31  # characters
# The quick start reads this much of the installed packages' sources, in files no larger than the second figure.
_PACKAGE_BYTES, _LARGEST_SOURCE = 12_000_000, 300_000


class Document(NamedTuple):
    name: str
    text: str


def list_files(paths: Iterable[str]) -> list[Path]:
    """Each file once, in a fixed order. Links are followed, loops are not, and hidden files are passed over."""
    files: dict[Path, Path] = {}
    seen = set()
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"no such file or folder: {path}")
        found = [path]
        for folder, inner, names in os.walk(path, followlinks=True):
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


def read_documents(files: Iterable[Path], counts: collections.Counter[str]) -> Iterator[Document]:
    """A JSON Lines file has a document a line, in `text`. Any other file is one. What is passed over is counted."""
    for path in files:
        try:
            if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
                yield from _json_documents(path)
            elif (text := _plain_text(path)) is None:
                counts["corpus files that are binary or not UTF-8, left out"] += 1
            else:
                yield Document(str(path), text)
        except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
            raise UserError(f"cannot read {path}: {first_line(error)}") from error


def _json_documents(path: Path) -> Iterator[Document]:
    for number, record in json_records(path):
        text = next((value for name, value in record.items() if column_name(name) == "text"), None)
        if not isinstance(text, str):
            raise UserError(f"{path}, line {number}: there is no `text` field that holds text")
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield Document(f"{path}:{number}", text.encode(errors="replace").decode())


def _plain_text(path: Path) -> str | None:
    parts: list[str] = []
    with open_text(path) as file:
        try:
            while part := file.read(1 << 20):
                if "\0" in part:
                    return None
                if len(parts) << 20 >= LONGEST_FILE:
                    raise UserError(f"{path} has more than {LONGEST_FILE:,} characters; split it")
                parts.append(part)
        except UnicodeDecodeError:
            return None
    return "".join(parts)
