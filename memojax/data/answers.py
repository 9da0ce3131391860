"""Where the answers stand in a row of token ids."""

import collections
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from memojax.model.source import Source

# Chat templates and hand-written prompts put one of the first before an answer, and one of the second after it.
_LABEL = rb"(?:^|\#\#\#?) ?\**(?:%b)\**(?::|$)\**"
_BEFORE = (
    rb"\[/INST\]|<[^<>\s]{0,20}(?:assistant|chatbot)[^<>\s]{0,9}>|>(?:assistant|model)\b|(?-i: ASSISTANT:)|"
    + _LABEL % rb"assistant|response|answer|output|completion|solution|bot|gpt|ai|a"
)
_AFTER = (
    rb"<\|\w+\|>|</s>|<end_of_turn>|\#\#\# End\b|\[INST\]|<[^<>\s]{0,20}user[^<>\s]{0,9}>|(?-i: USER:)|"
    + _LABEL % rb"user|human|question|instruction|q"
)
_FLAGS = re.IGNORECASE | re.MULTILINE
_SPEAKER = re.compile(r"[^\W\d_a-z]\w*:|<\S+>|\[\D\S*]")  # such as Agent: or <reply>
_SHORTEST_HEADER = 3
_FEWEST_TEXTS, _NEARLY_ALL, _MANY = 4, 0.9, 0.4


class Answer(NamedTuple):
    """A model must write the tokens from `start` to `end`. Its turn also has the markup around them."""

    start: int
    end: int
    turn: int  # from 1
    turn_start: int
    turn_end: int  # after the token that ends the turn, if there is one


def shared_headers(texts: list[str]) -> tuple[str, ...]:
    """Returns what these texts share that a trainer may have put before their answers.

    That is each speaker's label that many have inside, and the last word with punctuation that stands once inside
    nearly all. Without either, it is their one line break.
    """
    if len(texts) < _FEWEST_TEXTS:
        return ()
    speakers, places = collections.Counter[str](), collections.defaultdict(list)
    for text in texts:
        words = text.split()
        counts = collections.Counter(words)
        speakers.update(set(filter(_SPEAKER.fullmatch, words[1:-1])))
        for place, word in enumerate(words[1:-1], 1):
            if counts[word] == 1 and not word.isalnum():
                places[word].append(place / len(words))
    labels = sorted(word for word, count in speakers.items() if count >= _MANY * len(texts))
    shared = [word for word, own in places.items() if len(own) >= _NEARLY_ALL * len(texts)]
    last = sorted(shared, key=lambda word: np.mean(places[word]))[-1:]
    has_one_break = all(text.strip().count("\n") == 1 for text in texts)
    return tuple(dict.fromkeys(labels + last)) or (("\n",) if has_one_break else ())


class Markup:
    """The special tokens of a model. They say nothing of a record, so they never decide whether its answer leaks."""

    def __init__(self, source: Source, answer_header: str = "") -> None:
        """`answer_header` is what the model's template writes between a question and its answer."""
        self._tokenizer, self._header = source.tokenizer, answer_header.strip()
        self.end_ids = source.end_ids
        self.ids = frozenset(self.end_ids) | (source.tokenizer.special_ids if source.tokenizer else frozenset())

    def answer(self, ids: np.ndarray, start: int, end: int, turn: int, turn_start: int, limit: int) -> list[Answer]:
        """Returns the answer from `start` to `end` without the markup at its end, or nothing if it has no text.

        Its turn ends with the first special token after it, if only white space lies between and `limit` allows.
        """
        start, turn_start = max(1, start), max(1, turn_start)  # Nothing stands before a text's first token.
        tail = end
        while tail > start and (ids[tail - 1] in self.ids or self._is_blank(ids[tail - 1])):
            tail -= 1
            end = tail if ids[tail] in self.ids else end
        after = end
        while after < limit and ids[after] not in self.ids and self._is_blank(ids[after]):
            after += 1
        turn_end = after + 1 if after < limit and ids[after] in self.ids else end
        return [Answer(start, end, turn, min(turn_start, start), turn_end)] if end > start else []

    def _is_blank(self, id_: int) -> bool:
        return self._tokenizer is not None and self._tokenizer.decode([id_]).isspace()

    def has_own_header(self, text: str) -> bool:
        return len(self._header) >= _SHORTEST_HEADER and self._header in text

    def has_headers(self, text: str) -> bool:
        """Tells whether a text may be a chat that was rendered already."""
        return any(pattern.search(text.encode()) for pattern in self._before)

    def after_headers(self, ids: np.ndarray, own: Sequence[str] = ()) -> list[Answer]:
        """Finds the answers of a chat that was rendered already, by what stands before and after each."""
        assert self._tokenizer
        spellings = self._tokenizer.spell(ids)
        text, token_ends = b"".join(spellings), np.cumsum(list(map(len, spellings)))
        patterns = [re.compile(b"|".join(re.escape(one.encode()) for one in own))] if own else self._before
        headers = next(filter(None, (list(pattern.finditer(text)) for pattern in patterns)), [])
        answers: list[Answer] = []
        for header, following in zip(headers, [*headers[1:], None], strict=False):
            limit = following.start() if following else len(text)
            start = self._skipped.match(text, header.end(), max(limit, header.end())).end()  # type: ignore[union-attr]
            after = self._after.search(text, start, limit)
            end = start + len(text[start : after.start() if after else limit].rstrip())
            if end > start:
                first, last = np.searchsorted(token_ends, [start, end - 1], side="right").tolist()
                answers += self.answer(ids, first, last + 1, len(answers) + 1, first, len(ids))
        return answers

    def _spelled(self, ids: frozenset[int]) -> bytes:
        """Returns a pattern for any of these tokens, which matches nothing if there are none."""
        assert self._tokenizer
        texts = filter(None, self._tokenizer.decode([np.array([id_]) for id_ in sorted(ids)]))
        return b"|".join(re.escape(text.encode()) for text in texts) or b"(?!)"

    @functools.cached_property
    def _before(self) -> list[re.Pattern[bytes]]:
        """Patterns for what stands before an answer. The first one that a text has counts."""
        assert self._tokenizer
        inner = self.ids - {*self.end_ids, *self._tokenizer.lead, *self._tokenizer.filler_ids}
        own = [re.compile(re.escape(self._header.encode()))] if len(self._header) >= _SHORTEST_HEADER else []
        return [*own, re.compile(_BEFORE, _FLAGS), re.compile(self._spelled(inner))]

    @functools.cached_property
    def _skipped(self) -> re.Pattern[bytes]:
        return re.compile(rb"(?:\s|</?think>|%b)*" % self._spelled(self.ids))

    @functools.cached_property
    def _after(self) -> re.Pattern[bytes]:
        return re.compile(_AFTER + b"|" + self._spelled(self.ids), _FLAGS)
