"""Text to ids and back, with nothing added, cut or cleaned up."""

import datetime
import functools
import hashlib
import json
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import tokenizers

from memojax.errors import UserError, first_line
from memojax.model.cache import cached
from memojax.shapes import Windows

# Some chat templates write today's date. The default is the one that Llama 3's uses where there is no clock.
TEMPLATE_DATE = datetime.date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARK = "memojax"
# transformers may read any of these files to build a tokenizer.
_FILES = (
    "*config.json",
    "tokenizer*",
    "*tokens*.json",
    "*.model",
    "vocab.*",
    "merges.*",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on, in order.
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = dict(zip(_ALPHABET, sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET), strict=True))


class Tokenizer:
    """A model's tokenizer as transformers builds it. Once that is cached, only a chat template needs transformers."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.folder = folder
        try:
            files = {path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}
            described = cached("tokenizers", files, self._describe)
            self._backend = tokenizers.Tokenizer.from_str(described["backend"])
        except Exception as error:  # The Rust library raises plain Exception.
            raise UserError(f"{name}: cannot read its tokenizer: {first_line(error)}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = described["splits_special_tokens"]
        self.pad_id: int | None = described["pad_id"]
        self.end_id: int | None = described["end_id"]
        self.has_chat_template = bool(described["chat_template"])
        self.bos_token: str = described["special_tokens"].get("bos_token", "")
        self.answer_header: str = described["answer_header"]  # of the saved chat template
        self._described = described

    @functools.cached_property
    def _transformers_tokenizer(self) -> Any:
        return _load(self.folder)

    def _describe(self) -> dict[str, Any]:
        """Returns all that the cache keeps of transformers' tokenizer."""
        whole = self._transformers_tokenizer
        return {
            "backend": whole.backend_tokenizer.to_str(),
            "splits_special_tokens": whole.backend_tokenizer.encode_special_tokens,
            "pad_id": whole.pad_token_id,
            "end_id": whole.eos_token_id,
            "chat_template": whole.chat_template,
            "special_tokens": whole.special_tokens_map,
            "answer_header": self.header_in(whole.chat_template) if isinstance(whole.chat_template, str) else "",
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """Two tokenizers have the same fingerprint if they give each id the same meaning."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    @functools.cached_property
    def digest(self) -> str:
        """Two tokenizers have the same digest if they give every text and every chat the same ids."""
        return hashlib.sha256(json.dumps(self._described, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids of the added tokens that are markup, such as end-of-text or the start of a turn."""
        added = self._backend.get_added_tokens_decoder()
        return frozenset(id_ for id_, token in added.items() if token.special)

    @property
    def filler_ids(self) -> set[int | None]:
        """The ids of BOS, of padding and of the unknown token, as far as the tokenizer has them."""
        tokens = (self._described["special_tokens"].get(f"{name}_token") for name in ("bos", "pad", "unk"))
        return {self._backend.token_to_id(token) for token in tokens if token}

    def has_token(self, token: str) -> bool:
        return self._backend.token_to_id(token) is not None

    @functools.cached_property
    def bos_ids(self) -> tuple[int, ...]:
        """The ids that the tokenizer itself puts before a text, such as Llama's BOS. Pythia's tokenizer puts none."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return tuple(encoding.ids[: encoding.sequence_ids.index(0)]) if 0 in encoding.sequence_ids else ()

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        """The bytes that each token stands for in the middle of a text. They may be only a part of a character."""
        # Each token is decoded after another one, since decoding may drop a space at the start of a text.
        anchor = self.encode("a").tolist()
        anchor_length = len(self.decode(anchor))
        vocabulary = self.vocabulary
        texts = self._backend.decode_batch([[*anchor, id_] for id_ in vocabulary.values()], skip_special_tokens=False)
        spellings = {}
        for (token, id_), text in zip(vocabulary.items(), texts, strict=True):
            is_partial = "\ufffd" in text
            if is_partial and re.fullmatch("<0x[0-9A-F]{2}>", token):
                spellings[id_] = bytes.fromhex(token[3:5])
            elif is_partial and set(token) <= _BYTES.keys():
                spellings[id_] = bytes(_BYTES[character] for character in token)
            else:
                spellings[id_] = text[anchor_length:].encode()
        return spellings

    def spell(self, ids: np.ndarray) -> list[bytes]:
        """Returns the bytes of each token. An id that the tokenizer lacks has none."""
        return [self.spellings.get(id_, b"") for id_ in ids.tolist()]

    def characters(self, ids: np.ndarray) -> np.ndarray:
        """Counts the characters that start in each token. A byte from 0x80 to 0xBF goes on with an earlier one."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        counts = [sum(byte >> 6 != 2 for byte in spelling) for spelling in self.spell(distinct)]
        return np.array(counts, np.int32)[inverse]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def chat_template(self, with_tools: bool = False) -> str | None:
        """Returns the Jinja text that was saved with the tokenizer. Some have another one for chats with tools."""
        saved = self._described["chat_template"]
        if not isinstance(saved, dict):
            return saved
        return (saved.get("tool_use") if with_tools else None) or saved.get("default")

    def render_chat(
        self, messages: list[dict], template: str, variables: dict[str, Any], today: datetime.date = TEMPLATE_DATE
    ) -> str:
        """Returns the text that a Jinja template makes of the messages and of variables such as `tools`.

        transformers runs the template in Jinja's sandbox.
        """
        # transformers passes no function on to a template, so the date is written into the template's text.
        template = _TODAY.sub(lambda call: repr(today.strftime(call[2])), template)
        try:
            return str(
                self._transformers_tokenizer.apply_chat_template(
                    messages, tokenize=False, chat_template=template, **variables
                )
            )
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template refuses it: {_refusal(error, template)}") from None

    def header_in(self, template: str) -> str:
        """Returns what a template writes between a question and its answer, or nothing if it refuses a question."""
        try:
            text = self.render_chat([{"role": "user", "content": _MARK}], template, {"add_generation_prompt": True})
        except UserError:
            return ""
        return text.rpartition(_MARK)[2] if _MARK in text else ""

    def offsets(self, text: str) -> np.ndarray:
        """Returns the character at which each of the text's tokens starts."""
        return self.encode_with_offsets(text)[1][:, 0]

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the text's ids, and for each of them its first character and the one after its last."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    @overload
    def encode(self, texts: str) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...
    def encode(self, texts: str | Sequence[str]) -> np.ndarray | list[np.ndarray]:
        """Returns the ids of one text, or a list with the ids of each of several texts."""
        if isinstance(texts, str):
            return self.encode([texts])[0]
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    @overload
    def decode(self, rows: Windows | Sequence[np.ndarray]) -> list[str]: ...
    @overload
    def decode(self, rows: Sequence[int]) -> str: ...
    def decode(self, rows: Any) -> str | list[str]:
        """Returns the text of one flat row of ids, or a list with the text of each of several rows."""
        is_one_row = np.ndim(rows[0]) == 0 if len(rows) else getattr(rows, "ndim", 2) == 1
        if is_one_row:
            return self.decode([np.asarray(rows)])[0]
        return self._backend.decode_batch([np.asarray(row).tolist() for row in rows], skip_special_tokens=False)


def _refusal(error: Exception, template: str) -> str:
    """Says where and why a template failed. Its error may quote the chat, so only words of the template are shown."""
    from jinja2 import TemplateError, TemplateSyntaxError

    reason = type(error).__name__
    message = first_line(error)
    if isinstance(error, TemplateSyntaxError):
        reason = message
    elif type(error) is TemplateError:  # The template has called `raise_exception`.
        openings = [message[: word.end()] for word in re.finditer(r"\S+", message)]
        reason = max((opening for opening in openings if opening in template), key=len, default=reason)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    return f"{reason} (line {lines[-1]} of the template)" if lines else reason


def _load(folder: Path) -> Any:
    """Loads transformers' tokenizer, and undoes what it changes in those that are saved under Llama's class."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    def saved(name: str) -> dict[str, Any]:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    named = saved("tokenizer_config.json").get("tokenizer_class") or saved("config.json").get("model_type")
    parts = saved("tokenizer.json") if "llama" in str(named).lower() else {}
    # Many byte-level tokenizers are saved under Llama's class. Some versions of transformers then rebuild them as
    # sentencepiece tokenizers, with other ids, while the generic class takes tokenizer.json as it is.
    if '"ByteLevel"' in json.dumps([parts.get("pre_tokenizer"), parts.get("decoder")]):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    whole = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if parts.get("normalizer"):
        # transformers 4 saved this file and trained with it. Version 5 would put no space after a special token.
        as_saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        whole.backend_tokenizer.normalizer = as_saved.normalizer
        whole.backend_tokenizer.pre_tokenizer = as_saved.pre_tokenizer
    return whole
