"""Finds the files of a corpus or a table: the user's, or those of the Python installation that runs us."""

import collections
import contextlib
import dataclasses
import glob
import json
import os
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from memojax.data.arrays import index_of
from memojax.data.formats import shown, suffix
from memojax.data.leftovers import Gap
from memojax.errors import UserError

LICENCE = re.compile(r"licen[cs]e|copying|notice|copyright", re.IGNORECASE)
# Files with these names describe the data files near them.
METADATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|dataset_?card|datasheet)([._-]\w+)?(\.(md|txt|rst|cff))?"
    r"|(dataset[_-](infos?|dict|metadata)|state|meta|metadata|manifest|stats|datapackage|croissant|index)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json|merges\.txt|tokenizer\.model|meta\.pkl"
    r"|_success|_(common_)?metadata|(md5|sha\d+|check)sums?(\.txt)?|.*\.(lock|md5|sha\d+|crc)|thumbs\.db|desktop\.ini"
    r"|.*(attention_mask|labels|[._-](idx|index))\.npy",
    re.IGNORECASE,
)
_DATA_SUFFIXES = ("jsonl", "ndjson", "parquet", "arrow", "csv", "tsv", "txt")
# memojax writes these in a run folder, beside a folder for each model.
_RESULTS = ("run.json", "ranking.csv", "figures", "report.html")
# The quick start reads this much of the installed packages' sources, in files no larger than the second figure.
_PACKAGE_BYTES, _LARGEST_SOURCE = 12_000_000, 300_000


@dataclasses.dataclass
class Listing:
    """`files` has each file once, in a fixed order. It includes those that will turn out to be unreadable."""

    files: list[Path] = dataclasses.field(default_factory=list)
    named: set[Path] = dataclasses.field(default_factory=set)  # given by the user, and not found by us
    passed_over: dict[str, list[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))


def find_files(specs: Iterable[str | Path]) -> Listing:
    """Each spec is a file, a folder or a glob. Links are followed unless they loop."""
    listing, files, seen = Listing(), dict[str, Path](), set[str]()
    for path in map(Path, specs):
        if path.is_dir():
            found = list(_walk(path, listing, seen))
        elif os.path.lexists(path) or Path(f"{path}.idx").exists():
            found = [path if os.path.lexists(path) else Path(f"{path}.bin")]  # Megatron names a pair by its stem.
            found = [found[0].with_suffix(".bin")] if path.suffix == ".idx" else found
            listing.named.update(found)
        else:
            found = list(_glob(path, listing, seen))
        for file in found:
            files.setdefault(os.path.realpath(file), file)
            if file.suffix == ".bin" and index_of(file).exists():
                files.setdefault(os.path.realpath(index_of(file)), index_of(file))
    listing.files = list(files.values())
    return listing


def list_files(specs: Iterable[str | Path]) -> list[Path]:
    """Returns only the regular files among those that `find_files` finds."""
    return [path for path in find_files(specs).files if path.is_file()]


def _walk(folder: Path, listing: Listing, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        entries = sorted(folder.iterdir(), key=lambda path: (path.is_dir(), path.name))
    except OSError:
        yield folder  # Whoever reads it reports the fault.
        return
    results, shards = _results(folder), _shards(folder)
    yield from (shard for shard in shards if not os.path.lexists(shard))
    if splits := _json(folder / "dataset_dict.json").get("splits"):
        listing.passed_over["splits of a saved data set, all read"] += [shown(folder / str(name)) for name in splits]
    for path in entries:
        if path.name in results:
            listing.passed_over["results of memojax, left out"].append(shown(path))
        elif path.name.startswith(".") or path.name == "__MACOSX":
            if _hides_data(path):
                listing.passed_over[Gap("hidden data files, left out")].append(shown(path))
            elif path.name != ".memojax":
                listing.passed_over["hidden files and folders, left out"].append(shown(path))
        elif shards and path.suffix == ".arrow" and path not in shards:
            listing.passed_over["cache files of a saved data set, left out"].append(shown(path))
        else:
            yield from _walk(path, listing, seen) if path.is_dir() else [path]


def _hides_data(path: Path) -> bool:
    """Tells a hidden file of records, or a hidden folder with one, from what an editor or a system leaves behind."""
    if path.name.startswith(("._", ".ipynb_checkpoints", "__MACOSX")):
        return False
    files = list(path.iterdir()) if path.is_dir() else [path]
    return any(suffix(file) in _DATA_SUFFIXES or (suffix(file) == "json" and _is_array(file)) for file in files)


def _glob(pattern: Path, listing: Listing, seen: set[str]) -> Iterator[Path]:
    root = next(parent for parent in pattern.parents if parent.is_dir())
    if not (names := sorted(glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))):  # noqa: PTH207
        raise UserError(f"no such file or folder: {shown(pattern)}")
    results: dict[Path, set[str]] = {}
    for path in (root / name for name in names):
        steps = [step for step in (path, *path.parents) if root in step.parents]
        results |= {step.parent: _results(step.parent) for step in steps if step.parent not in results}
        if not any(step.name in results[step.parent] for step in steps):
            yield from _walk(path, listing, seen) if path.is_dir() else [path]


def _results(folder: Path) -> set[str]:
    """Returns the names in a folder that memojax wrote. Any other is the user's, since --out may be a data folder."""
    record = _json(folder / "run.json")
    if {"format_version", "frozen", "models"} <= record.keys():
        return {*_RESULTS, *record["models"], *(name.partition("/")[0] for name in record.get("outputs", ()))}
    return set()


def _shards(folder: Path) -> list[Path]:
    """Returns the files that make up the data set, if `save_to_disk` wrote this folder."""
    with contextlib.suppress(KeyError, TypeError):
        return [folder / Path(shard["filename"]).name for shard in _json(folder / "state.json")["_data_files"]]
    return []


def _is_array(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(64).lstrip().startswith(b"[")
    return False


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def own_installation() -> list[Path]:
    """Lists the standard library without its tests, all packages' licences, and a fixed sample of their sources."""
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
