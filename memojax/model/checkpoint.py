"""A model's tensors on disk, read one at a time, without PyTorch and without running code from a file."""

import collections
import contextlib
import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (NumPy knows bfloat16 by name only once this is imported)
import numpy as np
from safetensors import SafetensorError, safe_open

from memojax.errors import UserError, first_line

# Old checkpoints hold constants that every implementation computes for itself.
BUFFERS = re.compile(r"\.((attention|attn)\.(masked_)?bias|rotary_emb\.inv_freq)$")
_SAFETENSORS_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "I64": "int64"}
_TORCH_TYPES = {
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class Checkpoint:
    """The tensors in some safetensors or `.bin` files, in the order of their names."""

    def __init__(self, files: list[Path]) -> None:
        found: dict[str, StoredTensor] = {}
        for path in files:
            with _reading(path):
                found |= _list_safetensors(path) if path.suffix == ".safetensors" else _list_torch_file(path)
        self.tensors = {name: found[name] for name in sorted(found) if not BUFFERS.search(name)}

    def read(self, name: str) -> np.ndarray:
        with _reading(self.tensors[name].path):
            return self.tensors[name].read()

    def digest(self) -> str:
        """Returns a hash of the tensors under their stored names, whichever files hold them."""
        digest = hashlib.sha256()
        for name in self.tensors:
            tensor = np.ascontiguousarray(self.read(name))
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.view(np.uint8).data)
        return digest.hexdigest()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError, ValueError) as error:
        raise UserError(f"cannot load the weights in {path}: {first_line(error)}") from error


def _list_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors. Those of a quantized type, which the library cannot give to NumPy, are flat bytes."""
    names = safe_open(path, framework="numpy").keys()  # The library checks the header against the file.
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def describe(dtype: str, shape: list[int], data_offsets: list[int]) -> StoredTensor:
        start, end = data_offsets

        def read() -> np.ndarray:
            raw = np.fromfile(path, np.uint8, end - start, offset=data_start + start)
            return raw.view(_SAFETENSORS_TYPES[dtype]).reshape(shape) if dtype in _SAFETENSORS_TYPES else raw

        return StoredTensor(path, _SAFETENSORS_TYPES.get(dtype, dtype), tuple(shape), read)

    return {name: describe(**header[name]) for name in names}


def _list_torch_file(path: Path) -> dict[str, StoredTensor]:
    """Lists the tensors in a file of `torch.save`, which is a zip of raw storages and a pickle of views of them.

    The unpickler knows only the few names that such a pickle needs, and binds each to a harmless stand-in.
    """

    def describe(
        storage: tuple, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
    ) -> StoredTensor:
        dtype, key = _TORCH_TYPES[storage[1]], storage[2]
        size = np.dtype(dtype).itemsize

        def read() -> np.ndarray:
            with zipfile.ZipFile(path) as archive:
                raw = archive.read(f"{root}/data/{key}")
            # Unlike as_strided, this constructor refuses a view that leaves its buffer.
            return np.ndarray(shape, dtype, raw, offset * size, [stride * size for stride in strides])

        return StoredTensor(path, dtype, shape, read)

    stand_ins = {f"torch.{name}": name for name in _TORCH_TYPES} | {
        "collections.OrderedDict": collections.OrderedDict,
        "torch._utils._rebuild_tensor_v2": describe,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in stand_ins:
                raise ValueError(f"it refers to {module}.{name}, and only plain tensors are loaded")
            return stand_ins[f"{module}.{name}"]

        def persistent_load(self, storage: Any) -> Any:
            return storage

    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        tensors = Unpickler(archive.open(f"{root}/data.pkl")).load()
    if not isinstance(tensors, dict) or not all(isinstance(tensor, StoredTensor) for tensor in tensors.values()):
        raise ValueError("it is not a plain dictionary of tensors")
    return tensors
