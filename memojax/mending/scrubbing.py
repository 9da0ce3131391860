"""Replaces private text in one record, in whichever field and at whichever depth it stands."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from memojax.audit.allowed import Allowed
from memojax.audit.detectors import Detector
from memojax.audit.words import byte_offsets
from memojax.data.cells import field_name
from memojax.data.token_rows import read_ids
from memojax.errors import UserError
from memojax.memorization.greedy import span_sums
from memojax.mending.private import PLACEHOLDER
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask

_FILLER = "*"  # Its token replaces each private one, so a row keeps its length, and its masks still fit.

# These fields say what a record or a message is. They lose only a secret that the audit knows or the user has named.
_LABELS = ("role", "from", "speaker", "type", "id", "_id", "uid", "uuid", "record_id", "tool_call_id")
_TOKEN_FIELD = re.compile(r"(?!position_|token_type_)(.*_)?(ids|tokens|labels)")
_NAMED_KINDS = ("listed", "pattern")
_WORD = re.compile(r"[^\W_](?:\S*[^\W_])?")


class Scrubber:
    """Hides all that the `detector` finds, and the record's own `words` and `passages` wherever they stand in it."""

    def __init__(
        self, detector: Detector, allowed: Allowed, tokenizer: Tokenizer, words: Sequence[str], passages: Sequence[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._detector = detector
        self._allowed = allowed
        self._words = _WORD.findall(" ".join(words))
        self._any_word = Allowed(self._words)
        self._passages = passages
        self.replaced: list[str] = []

    def has_replaced(self, secrets: Sequence[str]) -> bool:
        """Tells whether these secrets, the words and the passages were all found. A template may respell a text."""
        replaced = "\0".join(self.replaced).lower()
        return all(text.lower() in replaced for text in (*secrets, *self._words, *self._passages))

    def __call__(self, value: Any, is_label: bool = False) -> Any:
        """Returns the value without private text. A private number becomes null, which a column of any type holds."""
        if isinstance(value, dict):
            return {self(key, True): self._field(field_name(str(key)), part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        if type(value) in (int, float):
            return value if self._text(str(value), is_label) == str(value) else None
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith(("[", "{")):  # Escapes would hide a secret in text that spells JSON.
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                scrubbed = self(parsed)
                value = value if scrubbed == parsed else json.dumps(scrubbed, ensure_ascii=False)
        return self._text(value, is_label)

    def _field(self, name: str, value: Any) -> Any:
        """Returns a field's value without private text. Token ids stand for the text that they spell."""
        ids = _token_ids(name, value, self._tokenizer)
        if ids is None:
            return self(value, name in _LABELS)
        is_hidden = self._hidden_tokens(ids)
        if not is_hidden.any():
            return value
        scrubbed = np.where(is_hidden, self._tokenizer.encode(_FILLER)[-1], ids)
        return str(scrubbed.tolist()) if isinstance(value, str) else scrubbed.reshape(np.shape(value)).tolist()

    def _hidden_tokens(self, ids: np.ndarray) -> Mask:
        """Marks the tokens that spell any private character. Markup, and a token without a label, part two words."""
        is_markup = np.isin(ids, list(self._tokenizer.special_ids))
        spellings = [spelling or b"\n" for spelling in self._tokenizer.spell(np.where(is_markup, -1, ids))]
        text = b"".join(spellings).decode(errors="surrogateescape")
        is_hidden_byte = self._hidden(text, is_label=False).repeat(np.diff(byte_offsets(text)))
        edges = np.cumsum([0, *map(len, spellings)])
        return (span_sums(is_hidden_byte, edges[:-1], edges[1:]) > 0) & ~is_markup & (ids >= 0)

    def _text(self, text: str, is_label: bool) -> str:
        pieces = _pieces(text, self._hidden(text, is_label))
        # The words of a name or an address become one placeholder.
        return PLACEHOLDER.join([pieces[0], *(kept for kept in pieces[2:-1:2] if kept != " "), *pieces[2:][-1:]])

    def _hidden(self, text: str, is_label: bool) -> Mask:
        """Marks the private characters of a text, and adds them to what is `replaced`."""
        is_hidden = np.zeros(len(text), bool) if is_label else self._any_word.covers(text) & ~self._allowed.covers(text)
        for start, end, kind in self._detector(text):
            if (kind in _NAMED_KINDS or not is_label) and not self._allowed.holds(text[start:end]):
                is_hidden[start:end] = True
        for passage in self._passages:
            for match in re.finditer(re.escape(passage).replace("\\\n", r"\r?\n"), text):
                is_hidden[match.start() : match.end()] = True
        self.replaced += [piece.replace("\r\n", "\n") for piece in _pieces(text, is_hidden)[1::2]]
        return is_hidden


def _pieces(text: str, is_hidden: Mask) -> list[str]:
    """Cuts a text into pieces that are kept and hidden in turn. The first and the last are kept, and may be empty."""
    bounds = [0, *np.flatnonzero(np.diff(is_hidden, prepend=False, append=False)).tolist(), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(bounds)]


def _token_ids(name: str, value: Any, tokenizer: Tokenizer) -> np.ndarray | None:
    """Returns the ids that a field holds, if it does. One of such a name may also hold a count or people's numbers."""
    if _TOKEN_FIELD.fullmatch(name):
        with contextlib.suppress(UserError):
            ids = read_ids(name, value)
            if len(ids) > 1 and (name in ("tokens", "labels") or set(ids[ids >= 0]) <= tokenizer.spellings.keys()):
                return ids
    return None
