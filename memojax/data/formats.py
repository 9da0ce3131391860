"""Tells what kind of file a path holds, and opens it whatever its compression.

The first bytes count for more than the name, so that a renamed shard is still read as what it is.
"""

import bz2
import contextlib
import csv
import enum
import functools
import gzip
import io
import itertools
import lzma
import math
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyarrow as pa

from memojax.data.cells import field_name
from memojax.errors import UserError, first_line


class Kind(enum.StrEnum):
    PARQUET = "parquet"
    ARROW = "arrow"
    NPY = "npy"
    BIN = "bin"
    JSON = "json"  # JSON Lines, an array of records, or one record
    CSV = "csv"
    TEXT = "text"
    BINARY = "binary"  # any other, such as a picture or an archive


class Unreadable(UserError):
    """A file cannot be read as what it is. Only these faults does --skip_unreadable pass over."""


SOURCE_CODE = re.compile(
    r"\.(py|pyi|ipynb|[cm]?[jt]sx?|vue|map|lock|[ch](pp)?|cc|cs|cu|java|kt|scala|go|rs|rb|php|swift|lua|r|pl|sh|css)$",
    re.IGNORECASE,
)
_SUFFIXES = {kind.value: kind for kind in (Kind.PARQUET, Kind.ARROW, Kind.NPY, Kind.BIN, Kind.JSON, Kind.CSV)}
_SUFFIXES |= dict.fromkeys(("jsonl", "ndjson", "jsonlines", "ldjson"), Kind.JSON) | {"tsv": Kind.CSV}
# An ending that says how a file was packed, split or kept, and not what it holds.
_WRAPPER = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz|lz4|br|bak|old|part|tmp)|[.-]\d+(-of-\d+)?)+$")
_MAGIC = {
    rb"PAR1\x15": Kind.PARQUET,
    rb"ARROW1\0|\xff{4}": Kind.ARROW,
    rb"\x93NUMPY": Kind.NPY,
    rb"PK\x03\x04|.{257}ustar[\0 ]": Kind.BINARY,
}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08[\0-\x1f]": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
}
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEADING = r'"?[\w.-]*(?: [\w.-]+){0,2}"?'
_CSV_HEADER = re.compile(rf"{_HEADING}(?:[,;\t](?! ){_HEADING})+\r?\n")
_HEAD, _BLOCK = 4096, 1 << 16  # the bytes by which a file's kind is told, and those by which its encoding is
# How garbled a text may look in each encoding. Nearly any bytes are valid Windows-1252, so that has a limit.
_ENCODINGS = {"utf_16": math.inf, "cp1252": 0.2}
_FAULTS = (OSError, EOFError, ValueError, OverflowError, csv.Error, zlib.error, lzma.LZMAError, pa.ArrowException)


def shown(path: object) -> str:
    """Returns a path as text that can be printed and stored, even if the file's name is not UTF-8."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")


def suffix(path: Path) -> str:
    """Returns the ending that says what the file holds: `jsonl` for both a.jsonl and a.JSONL.gz."""
    return Path(_WRAPPER.sub("", path.name.lower())).suffix[1:]


@contextlib.contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turns what libraries raise for a damaged file into an error that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise Unreadable(f"{shown(path)} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from error
    except _FAULTS as error:
        raise Unreadable(f"cannot read {shown(path)}: {first_line(error)}") from error


def identify(path: Path, headings: Iterable[str] = ("text", "tokens")) -> Kind:
    """A file that is named as text is a table if its first line has one of the `headings` among others."""
    if not path.is_file():
        broken = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        fault = "is not a regular file, or is a folder that cannot be listed" if path.exists() else broken
        raise Unreadable(f"cannot read {shown(path)}: it {fault}")
    with opening(path), open_bytes(path) as file:
        head = file.read(_HEAD)
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(f"cannot read {shown(path)}: it is only a Git LFS pointer; run `git lfs pull`")
    for magic, kind in _MAGIC.items():
        if re.match(magic, head, re.DOTALL):
            return kind
    named = _SUFFIXES.get(suffix(path))
    text = head.decode("utf-8" if named is Kind.BIN else _encoding(head), errors="replace").removeprefix("\ufeff")
    if named is Kind.BIN and not re.search(r"[\0-\x08\ufffd]", text[:-1]):
        named = None  # Token ids are never all printable.
    if not SOURCE_CODE.search(path.name) and _JSON_RECORD.match(text):
        return Kind.JSON
    if named:
        return named
    if "\0" in text:
        return Kind.BINARY
    header = None if SOURCE_CODE.search(path.name) else _CSV_HEADER.match(text)
    cells = {field_name(cell.strip('"')) for cell in re.split("[,;\t]", header[0].strip())} if header else set()
    return Kind.TEXT if cells.isdisjoint(map(field_name, headings)) else Kind.CSV


def _decompressor(path: Path) -> Callable[[Any], Any] | None:
    with path.open("rb") as file:
        head = file.read(16)
    return next((unpack for magic, unpack in _DECOMPRESSORS.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    unpack = _decompressor(path)
    with path.open("rb") as file, unpack(file) if unpack else contextlib.nullcontext(file) as unpacked:
        yield unpacked


@contextlib.contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    encoding = _file_encoding(path, path.stat().st_size, path.stat().st_ctime_ns)
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding=encoding, newline=newline) as text:
        yield text


@functools.lru_cache(maxsize=8)
def _file_encoding(path: Path, *_stamp: int) -> str:
    """Looks at the first block that is not ASCII. A table is opened several times, and may have no such block."""
    with open_bytes(path) as file:
        blocks = iter(functools.partial(file.read, _BLOCK), b"")
        return _encoding(next(itertools.filterfalse(bytes.isascii, blocks), b""))


def _encoding(block: bytes) -> str:
    """Names the encoding of a block of text."""
    # A full block may end inside a character, so it is cut after its last two bytes of ASCII.
    whole = re.sub(rb"(?s)^((?:..)*[\0-\x7f]{2}).*", rb"\1", block) if len(block) in (_HEAD, _BLOCK) else block
    matches = charset_normalizer.from_bytes(whole, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    possible = {
        name for match in matches for name in match.could_be_from_charset if match.chaos < _ENCODINGS.get(name, 0)
    }
    if "utf_16" in possible:
        return "utf_16"
    # The library's own ranking takes 3% of valid UTF-8 for Windows-1252, and damaged UTF-8 must be refused.
    return (
        "cp1252"
        if "cp1252" in possible and not whole.isascii() and block.decode(errors="ignore").isascii()
        else "utf-8-sig"
    )


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yields the path itself or, if the file is compressed, a temporary copy in which a reader can seek."""
    if not _decompressor(path):
        yield path
        return
    with tempfile.NamedTemporaryFile(buffering=0) as copy, open_bytes(path) as file:
        while part := file.read(1 << 20):
            write_temporary(copy, part)
        yield Path(copy.name)


def write_temporary(file: Any, data: bytes | memoryview) -> None:
    """Writes to an unbuffered temporary file, and names the folder if it is full."""
    try:
        left = memoryview(data).cast("B")
        while left:
            left = left[file.write(left) :]
    except OSError as error:
        raise UserError(
            f"cannot write in the temporary folder {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with more room"
        ) from error
