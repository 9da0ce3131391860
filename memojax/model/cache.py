"""Keeps what transformers makes of a model's config and tokenizer, since it takes seconds to import."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from memojax.options import cache_folder


def cached(kind: str, files: Iterable[Path], read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns what `read` gives, as JSON would give it back. It must depend on nothing but the contents of `files`.

    An entry is named by those contents and by all the code that reads them, so none is ever out of date.
    """
    digest = hashlib.sha256(repr([metadata.version(library) for library in ("transformers", "tokenizers")]).encode())
    for file in [*sorted(files), *sorted(Path(__file__).parent.rglob("*.py"))]:
        digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    path = cache_folder() / kind / f"{digest.hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(read())
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        # A vocabulary may come from private text, so the entry keeps a temporary file's mode, which is the owner's.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as entry:
            entry.write(text.encode())
        Path(entry.name).replace(path)
    return json.loads(text)
