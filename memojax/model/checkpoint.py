"""A model's tensors on disk, read one at a time."""

import contextlib
import hashlib
import itertools
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors gives bfloat16 to NumPy only once this is imported)
import numpy as np
from safetensors import SafetensorError, safe_open

from memojax.errors import UserError, first_line
from memojax.model.torch_file import TorchFile

# Old checkpoints hold constants that every implementation computes for itself.
BUFFERS = re.compile(r"\.((attention|attn)\.(masked_)?bias|rotary_emb\.inv_freq)$")
_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, ValueError) as error:
        raise UserError(f"cannot load the weights in {path}: {first_line(error)}") from error


def _open(path: Path) -> Any:
    return safe_open(path, framework="numpy") if path.suffix == ".safetensors" else TorchFile(path)


def _type(file: Any, name: str) -> str:
    stored = file.get_dtype(name) if isinstance(file, TorchFile) else file.get_slice(name).get_dtype()
    return _TYPES.get(stored, stored)


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.types: dict[str, str] = {}
        for path in files:
            with _reading(path):
                file = _open(path)
                names = list(itertools.filterfalse(BUFFERS.search, file.keys()))
                self.types |= {name: _type(file, name) for name in names}
            self._files |= dict.fromkeys(names, path)

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        with _reading(self._files[name]):
            file = _open(self._files[name])
            return tuple(file.get_shape(name) if isinstance(file, TorchFile) else file.get_slice(name).get_shape())

    def read(self, name: str) -> np.ndarray:
        # Opened anew each time, so that the pages of tensors already read don't stay mapped.
        with _reading(self._files[name]):
            return _open(self._files[name]).get_tensor(name)

    def digest(self) -> str:
        """Returns a hash of the tensors under their stored names, whichever files hold them."""
        digest = hashlib.sha256()
        for name in sorted(self._files):
            tensor = np.ascontiguousarray(self.read(name))
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.view(np.uint8).data)
        return digest.hexdigest()
