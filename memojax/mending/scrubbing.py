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
from memojax.data.cells import field_name
from memojax.mending.private import PLACEHOLDER

# These fields say what a record or a message is. They lose only a secret that the audit knows or the user has named.
_LABELS = ("role", "from", "speaker", "type", "id", "_id", "uid", "uuid", "record_id", "tool_call_id")
_NAMED_KINDS = ("listed", "pattern")
_WORD = re.compile(r"[^\W_](?:\S*[^\W_])?")


class Scrubber:
    """Hides all that the `detector` finds, and the record's own `words` and `passages` wherever they stand in it."""

    def __init__(self, detector: Detector, allowed: Allowed, words: Sequence[str], passages: Sequence[str]) -> None:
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
            return {self(key, True): self(part, field_name(str(key)) in _LABELS) for key, part in value.items()}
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

    def _text(self, text: str, is_label: bool) -> str:
        is_hidden = np.zeros(len(text), bool) if is_label else self._any_word.covers(text) & ~self._allowed.covers(text)
        for start, end, kind in self._detector(text):
            if (kind in _NAMED_KINDS or not is_label) and not self._allowed.holds(text[start:end]):
                is_hidden[start:end] = True
        for passage in self._passages:
            for match in re.finditer(re.escape(passage).replace("\\\n", r"\r?\n"), text):
                is_hidden[match.start() : match.end()] = True
        bounds = [0, *np.flatnonzero(np.diff(is_hidden, prepend=False, append=False)).tolist(), len(text)]
        pieces = [text[start:end] for start, end in itertools.pairwise(bounds)]
        self.replaced += [piece.replace("\r\n", "\n") for piece in pieces[1::2]]
        # The words of a name or an address become one placeholder.
        return PLACEHOLDER.join([pieces[0], *(kept for kept in pieces[2:-1:2] if kept != " "), *pieces[2:][-1:]])
