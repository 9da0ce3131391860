"""Puts decoys beside each private span: texts of its sort, which a model that never saw it finds about as likely.

The audit's decoys prove that a secret is known, and so exist only for secrets with a random form. These say how far
training must go, which is needed for every span.
"""

import collections
import random
import re
import string
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from memojax.mending.private import PLACEHOLDER, Private
from memojax.model.tokenizer import Tokenizer

PROSE = " ".join(" ".join(topics.values()).split())  # English text that comes with every Python
LONGEST = 2048  # tokens of a text in training
FOR_TRAINING = 2  # So many decoys set a span's goal,
_FOR_TESTING = 8  # and so many others show whether it got there.
_COUNT = FOR_TRAINING + _FOR_TESTING + 1
_DRAWS = 40
_FEWEST_ALIKE = 4  # Fewer words than this do not show what belongs in a place.
_SHORT = 4  # In a span of more than so many words, those with fewer letters are grammar, and stay.
_WORD = re.compile(r"([^\W_]+)")
_CLASSES = {one: both for both in (string.digits, string.ascii_lowercase, string.ascii_uppercase) for one in both}


class Lineup(NamedTuple):
    row: int  # of its span
    context: np.ndarray
    true: np.ndarray
    decoys: list[np.ndarray]
    surrogate: np.ndarray  # one more decoy, which is trained on, and so measures nothing
    placeholder: np.ndarray


def draw_lineups(private: Private, tokenizer: Tokenizer, context_length: int, seed: int) -> list[Lineup]:
    """Returns a lineup for each span that has anything before it."""
    rng = random.Random(seed)
    line_break = len(tokenizer.encode("\n"))

    def encoded(texts: list[str]) -> list[np.ndarray]:
        """A tokenizer may put a space before a text, so each is encoded after a line break."""
        return [ids[line_break:] for ids in tokenizer.encode(["\n" + text for text in texts])]

    askable = []
    for row, (context, true) in enumerate(zip(*private.spans.pairs(), strict=True)):
        if not len(context):
            context, true = true[:1], true[1:]
        if len(true):
            text = b"".join(tokenizer.spell(true[: LONGEST // 2])).decode(errors="replace")
            askable.append((row, context, true[: LONGEST // 2], text))
    words = _Words({(private.slots[row], text): None for row, _, _, text in askable}, tokenizer, rng)
    lineups = []
    for row, context, true, text in askable:
        drawn = (words.decoy(private.slots[row], text) for _ in range(_DRAWS))
        decoys = [ids for ids in encoded([one for one in drawn if one != text]) if len(ids)]
        if not any(map(str.isdigit, text)):  # A made-up word with more tokens than a real one is far less likely.
            decoys = [decoys[one] for one in np.argsort([abs(len(ids) - len(true)) for ids in decoys], kind="stable")]
        decoys += [np.array(rng.choices(context, k=len(true))) for _ in range(_COUNT)]
        decoys = decoys[:_COUNT]
        rng.shuffle(decoys)
        [placeholder] = encoded([text[: len(text) - len(text.lstrip(" "))] + PLACEHOLDER])
        room = max(1, min(context_length, LONGEST) - max(map(len, [true, placeholder, *decoys])))
        lineups.append(Lineup(row, context[-room:], true, decoys[1:], decoys[0], placeholder))
    return lineups


class _Words:
    """Knows which words stand at each place in the spans of each slot."""

    def __init__(self, spans: dict[tuple[int, str], None], tokenizer: Tokenizer, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        self._alike = collections.defaultdict[tuple, list[str]](list)
        for slot, text in spans:
            for place, word in enumerate(_WORD.findall(text)):
                self._alike[_sort(slot, place, word)].append(word)
        self._ordinary = sorted(set(re.findall(r"\b[a-z]{4,}\b", PROSE)))

    def decoy(self, slot: int, text: str) -> str:
        parts = _WORD.split(text)
        words = parts[1::2]
        for place, word in enumerate(words):
            alike = self._alike[_sort(slot, place, word)]
            if not word.isalpha():
                parts[2 * place + 1] = "".join(self._character(alike, index) for index in range(len(word)))
            elif len(alike) >= _FEWEST_ALIKE:
                parts[2 * place + 1] = self._word(word, alike)
            elif len(word) >= _SHORT or len(words) <= _SHORT:
                other = self._rng.choice(self._ordinary)
                parts[2 * place + 1] = other.title() if word.istitle() else other
        return "".join(parts)

    def _character(self, alike: list[str], index: int) -> str:
        """Draws a word's character. If none of a few others has it there, it stands for any character of its class."""
        drawn, *others = (word[index] for word in self._rng.sample(alike, min(len(alike), 16)))
        return drawn if drawn in others else self._rng.choice(_CLASSES.get(drawn, drawn))

    def _word(self, word: str, alike: list[str]) -> str:
        """Draws a like word. The model may know a rare one's end from its start, so that is made of two halves."""
        first, second = self._rng.sample(alike, 2)
        if len(self._tokenizer.encode(f" {word}")) == 1:
            return first
        return first[: len(first) // 2] + second[len(second) // 2 :]


def _sort(slot: int, place: int, word: str) -> tuple:
    """Words that have digits are alike only if they are equally long."""
    return slot, place, 0 if word.isalpha() else len(word)
