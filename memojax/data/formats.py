"""Tells what kind of file a path holds, and opens it whatever its compression and its encoding.

The first bytes count for more than the name, so that a renamed shard is still read as what it is.
"""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import charset_normalizer
import pyarrow as pa

from memojax.data.cells import field_name
from memojax.errors import UserError

# "json" is also JSON Lines, and "csv" also TSV. "binary" is any other file, such as a picture or an archive.
FileKind = Literal["parquet", "arrow", "npy", "bin", "json", "csv", "text", "program", "binary"]

SOURCE_CODE = re.compile(
    r"(?i)\.(py|pyi|ipynb|[cm]?[jt]sx?|vue|map|lock|[ch](pp)?|cc|cs|cu|java|kt|scala|go|rs|rb|php|swift|lua|r|pl|sh|css)$"
)
_KIND_BY_FIRST_BYTES: dict[bytes, FileKind] = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0|\xff{4}": "arrow",
    rb"\x93NUMPY": "npy",
    rb"\x7fELF|\xcf\xfa\xed\xfe": "program",  # for Linux or macOS
    rb"(?s)PK\x03\x04|.{257}ustar[\0 ]": "binary",  # a zip or a tar archive
}
_KIND_BY_SUFFIX: dict[str, FileKind] = {
    "parquet": "parquet",
    "arrow": "arrow",
    "npy": "npy",
    "json|jsonl|ndjson|jsonlines|ldjson": "json",
    "csv|tsv": "csv",
}
_CODEC_BY_FIRST_BYTES = {
    rb"\x1f\x8b\x08[\0-\x1f]": "gz",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\xfd7zXZ\0": "xz",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zst",
    rb"\x04\x22\x4d\x18": "lz4",
}
# An ending that says how a file was packed, split or kept, and not what it holds.
_PACKING_SUFFIX = r"(\.(gz|gzip|zst|zstd|bz2|xz|lz4|br|bak|old|part|tmp)|[.-]\d+(-of-\d+)?)+$"
_JSON_RECORD = r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'
_HEADING = r'"?[\w.-]*(?: [\w.-]+){0,2}"?'
_CSV_HEADER = rf"{_HEADING}(?:[,;\t](?! ){_HEADING})+\r?\n"
_KIND_SAMPLE_BYTES = 4096
_ENCODING_SAMPLE_BYTES = 65_536


class Unreadable(UserError):
    """A file cannot be read as what it is. These are the only faults that --skip_unreadable passes over."""


class Malformed(ValueError):
    """Says what is wrong with a file, in words of ours that quote none of it. `opening` adds the file's name."""


def shown(path: object) -> str:
    """Returns a path as text that can be printed and stored, even if the file's name is not UTF-8."""
    return os.fsencode(str(path)).decode(errors="backslashreplace")


def suffix(path: Path) -> str:
    """Returns the ending that says what the file holds: `jsonl` for both a.jsonl and a.JSONL.gz."""
    return Path(re.sub(_PACKING_SUFFIX, "", path.name.lower())).suffix[1:]


@contextlib.contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turns a failure to read the file into an `Unreadable` error that names it."""
    try:
        yield
    except UserError:
        raise
    except UnicodeDecodeError:
        raise Unreadable(f"{shown(path)} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None
    except Exception as error:  # Each decompressor and each parser has exceptions of its own.
        raise Unreadable(f"cannot read {shown(path)}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """Says why a file cannot be read. A library's own words may quote the file, so only fixed ones are passed on."""
    if isinstance(error, Malformed | csv.Error | EOFError | ImportError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return f"it is damaged, cut short or in another format ({type(error).__name__})"


def identify(path: Path, headings: Iterable[str] = ("text", "tokens")) -> FileKind:
    """Returns the kind of a file. Text counts as a CSV file if its first line has one of `headings` among others."""
    with opening(path):
        if not path.is_file():
            missing = "it does not exist, or is a link to a file that does not"
            raise Malformed("it is not a regular file or a folder that can be listed" if path.exists() else missing)
        with _open_bytes(path) as file:
            head = file.read(_KIND_SAMPLE_BYTES)
        if head.startswith(b"version https://git-lfs"):
            raise Malformed("it is only a Git LFS pointer; run `git lfs pull`")
    for pattern, kind in _KIND_BY_FIRST_BYTES.items():
        if re.match(pattern, head):
            return kind
    if suffix(path) == "bin" and re.search(r"[\0-\x08\ufffd].", head.decode(errors="replace")):
        return "bin"  # Token ids are never all printable.

    text = head.decode(_encoding(head), errors="replace")
    is_code = SOURCE_CODE.search(path.name)
    if re.match(_JSON_RECORD, text) and not is_code:
        return "json"
    for suffixes, kind in _KIND_BY_SUFFIX.items():
        if re.fullmatch(suffixes, suffix(path)):
            return kind
    if "\0" in text:
        return "binary"
    header = re.match(_CSV_HEADER, text)
    is_table = header and not is_code and has_heading(re.split('[,;\t"]', header[0]), headings)
    return "csv" if is_table else "text"


def has_heading(header: Iterable[str], wanted: Iterable[str]) -> bool:
    """Tells whether the header has one of the wanted headings, in any letter case."""
    return not set(map(field_name, header)).isdisjoint(map(field_name, wanted))


def _codec(path: Path) -> Any:
    """Returns the name of the file's compression, or None if it has none."""
    with path.open("rb") as file:
        head = file.read(16)
    return next((codec for pattern, codec in _CODEC_BY_FIRST_BYTES.items() if re.match(pattern, head)), None)


def _open_bytes(path: Path) -> IO[bytes]:
    """Opens a file for reading, and decompresses it if it is compressed."""
    codec = _codec(path)
    if not codec:
        return path.open("rb")
    if codec == "lz4":  # the only one that xopen lacks
        return pa.CompressedInputStream(path.open("rb"), codec)
    from xopen import xopen

    return xopen(path, "rb", threads=0, format=codec)


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Opens a file as text, in the encoding that its first block with more than ASCII shows."""
    with _open_bytes(path) as file:
        blocks = iter(functools.partial(file.read, _ENCODING_SAMPLE_BYTES), b"")
        sample = next(itertools.filterfalse(bytes.isascii, blocks), b"")
        sample += file.read(3)  # The block may end inside the character that made it count.
    return io.TextIOWrapper(_open_bytes(path), _encoding(sample), newline=newline)


def _encoding(sample: bytes) -> str:
    """Names the encoding of some text. Text that fits none is called UTF-8, so that reading it fails.

    charset-normalizer is asked only about text without any character of UTF-8. Left to choose, it takes some valid
    UTF-8 and most damaged UTF-8 for Windows-1252, which would change the text in silence.
    """
    if sample.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    may_be_windows = not sample.isascii() and sample.decode(errors="ignore").isascii()
    return (
        "cp1252" if may_be_windows and charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]) else "utf-8-sig"
    )


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yields the path itself or, if the file is compressed, a temporary copy in which a reader can seek."""
    if not _codec(path):
        yield path
        return
    with tempfile.NamedTemporaryFile(buffering=0) as copy, _open_bytes(path) as file:
        while part := file.read(1_048_576):
            write_temporary(copy, part)
        yield Path(copy.name)


def write_temporary(file: Any, data: bytes) -> None:
    """Writes to an unbuffered temporary file, and names the folder if it is full."""
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise UserError(
            f"cannot write in the temporary folder {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with more room"
        ) from error
