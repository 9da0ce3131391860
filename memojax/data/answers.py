"""Where the answers stand in a row of token ids. A header is the text that stands before an answer."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memojax.model.source import Source

# Chat templates and hand-written prompts put one of the first before an answer, and one of the second after it.
_LABEL = rb"(?:^|\#\#\#?) ?\**(?:%b)\**(?::|$)\**"
_WELL_KNOWN_HEADER = (
    rb"(?im)\[/INST\]|<[^<>\s]{0,20}(?:assistant|chatbot)[^<>\s]{0,9}>|>(?:assistant|model)\b|(?-i: ASSISTANT:)|"
    + _LABEL % rb"assistant|response|answer|output|completion|solution|bot|gpt|ai|a"
)
_WELL_KNOWN_END = (
    rb"<\|\w+\|>|</s>|<end_of_turn>|\#\#\# End\b|\[INST\]|<[^<>\s]{0,20}user[^<>\s]{0,9}>|(?-i: USER:)|"
    + _LABEL % rb"user|human|question|instruction|q"
)
_SPEAKER = re.compile(r"[^\W\d_a-z]\w*:|<\S+>|\[\D\S*]")  # such as Agent: or <reply>
_SHORTEST_HEADER = 3
_FEWEST_TEXTS = 4  # Fewer share words by chance.
_NEARLY_ALL = 0.9
_MANY = 0.4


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
    speakers = collections.Counter[str]()
    places = collections.defaultdict(list)
    for words in map(str.split, texts):
        counts = collections.Counter(words)
        inner_words = words[1:-1]
        speakers.update(set(filter(_SPEAKER.fullmatch, inner_words)))
        for place, word in enumerate(inner_words, 1):
            if counts[word] == 1 and not word.isalnum():
                places[word].append(place / len(words))
    headers = {word for word in speakers if speakers[word] >= _MANY * len(texts)}
    shared = [word for word in places if len(places[word]) >= _NEARLY_ALL * len(texts)]
    headers.update(sorted(shared, key=lambda word: np.mean(places[word]))[-1:])
    if not headers and all(text.strip().count("\n") == 1 for text in texts):
        return ("\n",)
    return tuple(sorted(headers, reverse=True))  # A word comes before any that it starts with, and so is tried first.


def _any_of(texts: Iterable[str]) -> bytes:
    """Returns a pattern for any of these texts, which matches nothing if there are none."""
    return "|".join(map(re.escape, filter(None, texts))).encode() or rb"\A(?!)"


class Markup:
    """The special tokens of a model. They say nothing of a record, so they never decide whether its answer leaks."""

    def __init__(self, source: Source, answer_header: str) -> None:
        """`answer_header` is what the model's template writes between a question and its answer."""
        self._tokenizer = source.tokenizer
        self._end_ids = source.end_ids
        self.ids = set(source.end_ids).union(source.tokenizer.special_ids if source.tokenizer else ())
        header = answer_header.strip()
        self._own_header = header if len(header) >= _SHORTEST_HEADER else ""

    def answer(self, ids: np.ndarray, start: int, end: int, turn: int, turn_start: int, limit: int) -> list[Answer]:
        """Returns the answer from `start` to `end` without the markup at its end, or nothing if it has no text.

        Its turn ends with the first special token after it, if only white space lies between and `limit` allows.
        """
        start = max(1, start)  # Nothing stands before a text's first token, so no model can be asked for that.
        for token in reversed(range(start, end)):
            if ids[token] in self.ids:
                end = token
            elif not self._is_blank(ids[token]):
                break
        turn_end = end
        for token in range(end, limit):
            if ids[token] in self.ids:
                turn_end = token + 1
            if turn_end > end or not self._is_blank(ids[token]):
                break
        return [Answer(start, end, turn, max(1, turn_start), turn_end)] if end > start else []

    def _is_blank(self, id_: int) -> bool:
        return self._tokenizer is not None and self._tokenizer.decode([id_]).isspace()

    def has_own_header(self, text: str) -> bool:
        """Tells whether the text has the header that the model's own template writes."""
        return bool(self._own_header) and self._own_header in text

    def has_headers(self, text: str) -> bool:
        """Tells whether a text may be a chat that was rendered already."""
        return any(pattern.search(text.encode()) for pattern in self._header_patterns)

    def after_headers(self, ids: np.ndarray, headers: tuple[str, ...]) -> list[Answer]:
        """Finds the answers of a chat that was rendered already: after these `headers`, or else after usual ones."""
        assert self._tokenizer
        spellings = self._tokenizer.spell(ids)
        text = b"".join(spellings)
        token_ends = np.cumsum(list(map(len, spellings)))
        patterns = [re.compile(_any_of(headers))] if headers else self._header_patterns
        matches = next(filter(None, (list(pattern.finditer(text)) for pattern in patterns)), [])
        limits = [header.start() for header in matches[1:]] + [len(text)]
        answers: list[Answer] = []
        for header, limit in zip(matches, limits, strict=False):
            match = self._answer_pattern.match(text, header.end(), limit)
            if match and match["answer"]:
                start = match.start("answer")
                last = start + len(match["answer"].rstrip()) - 1
                first_token, last_token = token_ends.searchsorted([start, last], "right").tolist()
                answers += self.answer(ids, first_token, last_token + 1, len(answers) + 1, first_token, len(ids))
        return answers

    @functools.cached_property
    def _header_patterns(self) -> list[re.Pattern]:
        """Patterns for what stands before an answer. The first one that a text has counts."""
        assert self._tokenizer
        inner_ids = self.ids.difference(self._end_ids, self._tokenizer.bos_ids, self._tokenizer.filler_ids)
        return list(map(re.compile, (_any_of([self._own_header]), _WELL_KNOWN_HEADER, self._any_token(inner_ids))))

    @functools.cached_property
    def _answer_pattern(self) -> re.Pattern:
        """Matches what follows a header: any markup, the answer, and what ends that."""
        special = self._any_token(self.ids)
        return re.compile(
            rb"(?:\s|</?think>|%b)*(?P<answer>(?s:.*?))(?im:%b|%b|\Z)" % (special, _WELL_KNOWN_END, special)
        )

    def _any_token(self, ids: set[int]) -> bytes:
        """Returns a pattern for the text of any of these tokens."""
        assert self._tokenizer
        return _any_of(self._tokenizer.decode([id_]) for id_ in sorted(ids))
