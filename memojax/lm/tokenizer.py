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
            self._whole = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._whole.backend_tokenizer
        except Exception as error:  # The Rust library raises plain Exception.
            raise UserError(f"{name}: cannot read its tokenizer: {first_line(error)}") from error
        self._backend.no_padding()
        self._backend.no_truncation()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give each id the same meaning."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    @functools.cached_property
    def lead(self) -> tuple[int, ...]:
        """The ids that the tokenizer itself puts before a text, such as Llama's BOS. Pythia's tokenizer puts none."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return tuple(encoding.ids[: encoding.sequence_ids.index(0)]) if 0 in encoding.sequence_ids else ()

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def render_chat(self, messages: list[dict]) -> str:
        """The text that the model's chat template makes. transformers runs the template in Jinja's sandbox."""
        if not self._whole.chat_template:
            raise UserError(f"the tokenizer of {self.name} has no chat template")
        try:
            return str(self._whole.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template of {self.name} refuses it: {first_line(error)}") from error

    def offsets(self, text: str) -> np.ndarray:
        """The character at which each of the text's tokens starts."""
        return np.array([start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets], np.int64)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, windows: Windows | Sequence[np.ndarray]) -> list[str]:
        return self._backend.decode_batch([np.asarray(row).tolist() for row in windows], skip_special_tokens=False)
