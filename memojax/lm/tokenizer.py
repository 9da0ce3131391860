"""Text to ids and back, with nothing added, cut or cleaned up."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from memojax.errors import UserError, first_line
from memojax.shapes import Windows


class Tokenizer:
    def __init__(self, folder: Path, name: str) -> None:
        from transformers import AutoTokenizer

        self.name = name
        try:
            self._backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        except Exception as error:  # The Rust library raises plain Exception.
            raise UserError(f"{name}: cannot read its tokenizer: {first_line(error)}") from error
        self._backend.no_padding()
        self._backend.no_truncation()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give each id the same meaning."""
        return hashlib.sha256(json.dumps(sorted(self._backend.get_vocab().items())).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, windows: Windows) -> list[str]:
        return self._backend.decode_batch(windows.tolist(), skip_special_tokens=False)
