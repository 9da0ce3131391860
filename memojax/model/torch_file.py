"""Reads `pytorch_model.bin` without PyTorch, and without running code from the file.

The file is a zip of raw storages and a pickle that describes views of them. Our unpickler knows the few names that such
a pickle needs, and binds each to an inert stand-in.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_STORAGES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "BoolStorage": np.bool_,
    "ByteStorage": np.uint8,
}


class _Storage(NamedTuple):
    kind: str
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and name in _STORAGES:
            return name
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain tensors are loaded")

    def persistent_load(self, reference: Any) -> _Storage:
        return _Storage(reference[1], reference[2])


class TorchFile:
    """Offers what we use of a safetensors handle."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._root = archive.namelist()[0].partition("/")[0]
            self._views = _Unpickler(archive.open(f"{self._root}/data.pkl")).load()
        if not isinstance(self._views, dict) or not all(isinstance(view, _View) for view in self._views.values()):
            raise ValueError("it is not a plain dictionary of tensors")

    def keys(self) -> list[str]:
        return list(self._views)

    def get_dtype(self, name: str) -> str:
        return np.dtype(_STORAGES[self._views[name].storage.kind]).name

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._views[name].shape

    def get_tensor(self, name: str) -> np.ndarray:
        view = self._views[name]
        dtype = np.dtype(_STORAGES[view.storage.kind])
        with zipfile.ZipFile(self._path) as archive:
            raw = archive.read(f"{self._root}/data/{view.storage.key}")
        # Unlike as_strided, this constructor refuses a view that leaves its buffer.
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, raw, view.offset * dtype.itemsize, strides)
