"""A model's tensors on disk, read one at a time."""

import contextlib
import hashlib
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
from memojax.lm.torch_file import TorchFile

# Old checkpoints hold constants that every implementation computes for itself.
_BUFFERS = re.compile(r"\.((attention|attn)\.(masked_)?bias|rotary_emb\.inv_freq)$")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, ValueError) as error:
        raise UserError(f"cannot load the weights in {path}: {first_line(error)}") from error


def _open(path: Path) -> Any:
    return safe_open(path, framework="numpy") if path.suffix == ".safetensors" else TorchFile(path)


class Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            with _reading(path):
                names = _open(path).keys()
            self._files |= {name: path for name in names if not _BUFFERS.search(name)}

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def read(self, name: str) -> np.ndarray:
        # Opened anew each time, so that the pages of tensors already read don't stay mapped.
        with _reading(self._files[name]):
            return _open(self._files[name]).get_tensor(name)

    def digest(self) -> str:
        """A hash of the tensors, whichever files hold them."""
        digest = hashlib.sha256()
        for name in sorted(self._files):
            tensor = np.ascontiguousarray(self.read(name))
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.view(np.uint8).data)
        return digest.hexdigest()
