"""Finds the files of a corpus or a table: the user's, or those of the Python installation that runs us."""

import collections
import contextlib
import dataclasses
import functools
import glob
import itertools
import json
import os
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from memojax.data.formats import shown, suffix
from memojax.data.leftovers import Gap
from memojax.errors import UserError

LICENCE = re.compile(r"(?i)licen[cs]e|copying|notice|copyright")
# Files with these names describe the data files near them.
METADATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog|dataset_?card|datasheet)([._-]\w+)?(\.(md|txt|rst|cff))?"
    r"|(dataset[_-](infos?|dict|metadata)|state|meta|metadata|manifest|stats|datapackage|croissant|index)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|merges\.txt|tokenizer\.model|meta\.pkl"
    r"|_success|_(common_)?metadata|(md5|sha\d+|check)sums?(\.txt)?|.*\.(lock|md5|sha\d+|crc)|thumbs\.db|desktop\.ini"
    r"|.*(attention_mask|labels|[._-](idx|index))\.npy"
)
_DATA_SUFFIXES = ("jsonl", "ndjson", "parquet", "arrow", "csv", "tsv", "txt")
# memojax writes these in a run folder, beside a folder for each model.
_RESULTS = ("run.json", "ranking.csv", "figures", "report.html")
# The quick start reads this much of the installed packages' sources, and no larger file than the second figure.
_PACKAGE_BYTES = 12_000_000
_LARGEST_SOURCE_BYTES = 300_000


@dataclasses.dataclass
class FileListing:
    """What a corpus is read from. `files` has each file once, in a fixed order, even if it will prove unreadable."""

    files: list[Path] = dataclasses.field(default_factory=list)
    datasets: Iterable[str] = ()  # `hf:` specs
    named: set[Path] = dataclasses.field(default_factory=set)  # the files that the user gave one by one
    # For each reason to leave something out, the names of those files or records.
    passed_over: dict[str, list[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))


def find_files(specs: Iterable[str | Path]) -> FileListing:
    """Lists the files that some files, folders and globs stand for. Links are followed unless they loop."""
    listing = FileListing()
    visited: set[str] = set()
    by_real_path: dict[str, Path] = {}
    for path in map(Path, specs):
        # Megatron's pair of files may be named by either file, or by their stem.
        if not os.path.lexists(path) and Path(f"{path}.idx").exists():
            path = Path(f"{path}.bin")
        elif path.suffix == ".idx" and path.is_file():
            path = path.with_suffix(".bin")
        matches = [path] if os.path.lexists(path) else _glob(path)
        listing.named.add(path)
        for match in matches:
            for file in _walk(match, listing.passed_over, visited):
                by_real_path.setdefault(os.path.realpath(file), file)
                index = file.parent / f"{file.stem}.idx"
                if file.suffix == ".bin" and index.exists():
                    by_real_path.setdefault(os.path.realpath(index), index)
    listing.files = list(by_real_path.values())
    return listing


def list_files(specs: Iterable[str | Path]) -> list[Path]:
    """Returns only the regular files among those that `find_files` finds."""
    return [path for path in find_files(specs).files if path.is_file()]


def _walk(folder: Path, passed_over: dict[str, list[str]], visited: set[str]) -> Iterator[Path]:
    """Yields the files in and below a folder that is not yet `visited`, and notes those that it leaves out.

    A file is yielded itself, and so is a folder that cannot be listed, whose reader then reports the fault.
    """
    try:
        entries = sorted(folder.iterdir(), key=lambda path: (path.is_dir(), path.name))
    except OSError:
        yield folder
        return
    real_path = os.path.realpath(folder)
    if real_path in visited:
        return
    visited.add(real_path)
    results = _results_in(folder)
    shards = _saved_shards(folder)
    yield from itertools.filterfalse(os.path.lexists, shards)  # The reader reports those that are missing.
    for split in _json_object(folder / "dataset_dict.json").get("splits") or ():
        passed_over["splits of a saved data set, all read"].append(shown(f"{folder}/{split}"))
    for path in entries:
        is_hidden = path.name.startswith((".", "__MACOSX"))
        if path.name in results:
            passed_over["results of memojax, left out"].append(shown(path))
        elif is_hidden and _hides_data(path):
            passed_over[Gap("hidden data files, left out")].append(shown(path))
        elif is_hidden:
            if path.name != ".memojax":
                passed_over["hidden files and folders, left out"].append(shown(path))
        elif shards and path.suffix == ".arrow" and path not in shards:
            passed_over["cache files of a saved data set, left out"].append(shown(path))
        else:
            yield from _walk(path, passed_over, visited)


def _hides_data(path: Path) -> bool:
    """Tells a hidden file of records, or a hidden folder with one, from what an editor or a system leaves behind."""
    if path.name.startswith(("._", ".ipynb_checkpoints", "__MACOSX")):
        return False
    files = path.iterdir() if path.is_dir() else [path]
    return any(suffix(file) in _DATA_SUFFIXES or _is_json_array(file) for file in files)


def _is_json_array(path: Path) -> bool:
    if suffix(path) == "json":
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(64).lstrip().startswith(b"[")
    return False


def _glob(pattern: Path) -> Iterator[Path]:
    """Yields what the pattern matches, without memojax's own results."""
    root = next(filter(Path.is_dir, pattern.parents))  # Its name may have brackets, which are then no pattern.
    names = sorted(glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    if not names:
        raise UserError(f"no such file or folder: {shown(pattern)}")
    results_in = functools.cache(_results_in)
    for name in map(Path, names):
        if not any(step.name in results_in(root / step.parent) for step in (name, *name.parents)):
            yield root / name


def _results_in(folder: Path) -> set[str]:
    """Returns the names in a folder that memojax wrote. Any other is the user's, since --out may be a data folder."""
    record = _json_object(folder / "run.json")
    if {"format_version", "frozen", "models"} <= record.keys():
        return {*_RESULTS, *record["models"], *(name.partition("/")[0] for name in record.get("outputs", ()))}
    return set()


def _saved_shards(folder: Path) -> list[Path]:
    """Returns the files that make up the data set, if `save_to_disk` wrote this folder."""
    with contextlib.suppress(KeyError, TypeError):
        return [folder / Path(shard["filename"]).name for shard in _json_object(folder / "state.json")["_data_files"]]
    return []


def _json_object(path: Path) -> dict[str, Any]:
    """Returns the object that a JSON file holds, or an empty one if there is no such file or it holds anything else."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        value = path.is_file() and json.loads(path.read_bytes())
        if isinstance(value, dict):
            return value
    return {}


def own_installation() -> list[Path]:
    """Lists the standard library without its tests, all packages' licences, and a fixed sample of their sources."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    standard = [path for path in library.rglob("*.py") if not left_out & set(path.relative_to(library).parts)]
    installed = {Path(str(file.locate())) for package in metadata.distributions() for file in package.files or ()}
    licences = [
        path for path in installed if LICENCE.search(path.name) and path.suffix not in (".py", ".pyc", ".pyi", ".json")
    ]
    sources = sorted(path for path in installed if path.suffix == ".py" and path.is_file())
    random.Random(0).shuffle(sources)
    sample = []
    room = _PACKAGE_BYTES
    for path in sources:
        size = path.stat().st_size
        if size <= min(room, _LARGEST_SOURCE_BYTES):
            sample.append(path)
            room -= size
    return sorted(filter(Path.is_file, {*standard, *licences, *sample}))
