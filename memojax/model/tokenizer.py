"""Text to ids and back, with nothing added, cut or cleaned up."""

import contextlib
import datetime
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import tokenizers

from memojax.errors import UserError, first_line
from memojax.model.cache import cached
from memojax.shapes import Windows

# Some chat templates write today's date. They get this one, which Llama 3's template uses where there is no clock.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARK = "memojax"
# transformers may read any of these files to build a tokenizer.
_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "*.model", "vocab.*", "merges.*", "tekken.json"]
_FILES += ["chat_template.*", "additional_chat_templates/*"]
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on, in order.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._folder = name, folder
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
        self.has_chat_template: bool = described["has_chat_template"]

    @functools.cached_property
    def _whole(self) -> Any:
        """This is transformers' tokenizer, which only a chat template needs once the cache has the rest."""
        return _load(self._folder)

    def _describe(self) -> dict[str, Any]:
        whole = self._whole
        return {
            "backend": whole.backend_tokenizer.to_str(),
            "splits_special_tokens": whole.backend_tokenizer.encode_special_tokens,
            "pad_id": whole.pad_token_id,
            "end_id": whole.eos_token_id,
            "has_chat_template": bool(whole.chat_template),
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """Two tokenizers have the same fingerprint if they give each id the same meaning."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()

    @functools.cached_property
    def lead(self) -> tuple[int, ...]:
        """The ids that the tokenizer itself puts before a text, such as Llama's BOS. Pythia's tokenizer puts none."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return tuple(encoding.ids[: encoding.sequence_ids.index(0)]) if 0 in encoding.sequence_ids else ()

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that the chat template puts after an answer, if it puts one."""
        chat, added = (
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}],
            self._backend.get_added_tokens_decoder(),
        )
        with contextlib.suppress(UserError):
            return next(
                (id_ for id_ in self.encode(self.render_chat(chat).rpartition(_MARK)[2]).tolist() if id_ in added), None
            )
        return None

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        """The bytes that each token stands for in the middle of a text. They may be only a part of a character."""
        anchor, vocabulary = self.encode("a").tolist(), self.vocabulary
        texts, skip = (
            self._backend.decode_batch([[*anchor, id_] for id_ in vocabulary.values()], False),
            len(self.decode(anchor)),
        )
        found = {}
        for (token, id_), text in zip(vocabulary.items(), texts, strict=True):
            if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", token):
                found[id_] = bytes.fromhex(token[3:5])
            elif "\ufffd" in text and set(token) <= _BYTES.keys():
                found[id_] = bytes(map(_BYTES.__getitem__, token))
            else:
                found[id_] = text[skip:].encode()
        return found

    def characters(self, ids: np.ndarray) -> np.ndarray:
        """Counts the characters that start in each token. A byte from 0x80 to 0xBF goes on with an earlier one."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        counts = [sum(byte >> 6 != 2 for byte in self.spellings.get(id_, b"")) for id_ in distinct.tolist()]
        return np.array(counts, np.int32)[inverse]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def render_chat(self, messages: list[dict], **variables: Any) -> str:
        """Returns the text that the model's chat template makes of the messages and of variables such as `tools`.

        transformers runs the template in Jinja's sandbox.
        """
        if not self.has_chat_template:
            raise UserError(
                f"the tokenizer of {self.name} has no chat template; put the one that training used into "
                "chat_template.jinja beside the tokenizer's files, or beside a copy of them that --tokenizer names"
            )
        try:
            # transformers passes no function on to a template, so the date is written into the template's text.
            template = self._whole.get_chat_template(None, variables.get("tools"))
            template = _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
            return str(self._whole.apply_chat_template(messages, tokenize=False, chat_template=template, **variables))
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template of {self.name} refuses it: {first_line(error)}") from error

    def offsets(self, text: str) -> np.ndarray:
        """Returns the character at which each of the text's tokens starts."""
        return np.array([start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets], np.int64)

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
        if np.ndim(rows[0]) == 0 if len(rows) else getattr(rows, "ndim", 2) == 1:
            return self.decode([np.asarray(rows)])[0]
        return self._backend.decode_batch([np.asarray(row).tolist() for row in rows], skip_special_tokens=False)


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    def saved(name: str) -> dict[str, Any]:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    # Many byte-level tokenizers are saved under Llama's class. Some versions of transformers then rebuild them as
    # sentencepiece tokenizers, with other ids, while the generic class takes tokenizer.json as it is.
    named = saved("tokenizer_config.json").get("tokenizer_class") or saved("config.json").get("model_type")
    if "llama" in str(named).lower():
        parts = saved("tokenizer.json")
        if '"ByteLevel"' in json.dumps([parts.get("pre_tokenizer"), parts.get("decoder")]):
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
