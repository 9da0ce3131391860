"""Finds secrets in a text: addresses, telephone and card numbers, keys, and those that the user names."""

import collections
import itertools
import math
import re
import time
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from memojax.audit.patterns import NUMBERS, WORDS, Rule
from memojax.data.hashing import run_hashes
from memojax.errors import UserError, first_line

RUN = 8  # Known secrets are looked up, and masked, by their runs of this many characters.
# A user's patterns may take this many seconds, and this many more for each character that they search.
_SECONDS = 2.0
_SECONDS_A_CHARACTER = 1e-6
_MOST_REPEATS = 10**7  # The library writes counted repeats out, so their product must fit in memory.
# These pass over all text, and `re` is the faster library for that.
_DIGIT_RUN = re.compile(r"[0-9](?:[ ()./-]{0,3}[0-9]){6,}+")
_TABLE = re.compile(r"[0-9]{1,5}(?: [0-9]{1,5}){16,}+")
# JSON's escapes, a chat template's marks, and typographic spaces, hyphens and digits.
_DISGUISE = re.compile(
    r"""[\\\[<\xa0\u2009\u202f\u2011\u2010\uff0b\uff0d\uff10-\uff1a]"""
    r"""(?:(?<=\\)(?:[nrt"]|u[2-9a-f][0-9a-f]{3})|(?<=\[)/?(?:INST|[A-Z]+_[A-Z_]+)\]"""
    r"""|(?<=<)(?:[|\uff5c][^\s<>]{1,40}|/?s|eos|\w+_of_\w+)>|(?<![\\\[<]))"""
)


class Match(NamedTuple):
    start: int
    end: int
    kind: str


def _secret_span(match: Any) -> tuple[int, int]:
    """Returns where a match's group `secret` starts and ends, or else the whole match."""
    return match.span("secret" if match.groupdict().get("secret") else 0)


def _plain(match: re.Match[str]) -> str:
    """Returns a plain spelling of the same length: ASCII for a space, hyphen or digit, and line breaks for a mark."""
    found = match[0]
    if len(found) == 1:
        return unicodedata.normalize("NFKC", found).replace("\u2010", "-")
    return ' "' if found == '\\"' else "\n" * len(found)


def _is_in_table(text: str, start: int, end: int) -> bool:
    """Tells whether plain groups of digits go on, with more that are as long as one of theirs."""
    groups = text[start:end].split(" ")
    if len(groups) == 1 or not "".join(groups).isdecimal():
        return False
    before = itertools.takewhile(str.isdecimal, reversed(text[max(0, start - 32) : start].split(" ")[:-1]))
    after = itertools.takewhile(str.isdecimal, text[end : end + 32].rstrip(".").split("\n")[0].split(" ")[1:])
    alike = sum(len(group) in map(len, groups) for group in itertools.chain(before, after))
    return alike > (4 if end - start == 19 else 1)  # One card may follow another.


def _checked_end(rule: Rule, text: str, start: int, end: int) -> int:
    """Returns where a match ends if it passes its check, or else -1. A number drops its last groups until it does."""
    while end > start and not rule.check(text[start:end]):
        end = text.rfind(" ", start, end) if rule.is_number else -1
    return end


def _searches(text: str) -> Iterator[tuple[Rule, Any]]:
    """Yields each rule with the matches of its pattern, and searches only where there can be any."""
    small = text.lower()
    for rule in WORDS:
        if any(hint in small for hint in rule.hints):
            yield rule, rule.pattern.finditer(text, overlapped=rule.is_number)
    for run in _DIGIT_RUN.finditer(text):
        for rule in () if _TABLE.fullmatch(run[0]) else NUMBERS:
            yield rule, rule.pattern.finditer(text, max(0, run.start() - 3), run.end() + 2, overlapped=True)


def built_in(text: str) -> list[Match]:
    """Finds e-mail addresses, keys and passwords, and telephone, card, bank account and social security numbers."""
    text = _DISGUISE.sub(_plain, text)
    matches = []
    covered = bytearray(len(text))
    for rule, found in _searches(text):
        for start, end in map(_secret_span, found):
            if covered[start]:
                continue
            end = _checked_end(rule, text, start, end)
            if start < end and not any(covered[start:end]) and not _is_in_table(text, start, end):
                covered[start:end] = b"\1" * (end - start)
                matches.append(Match(start, end, rule.kind))
    return sorted(matches)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def places_of(hashes: np.ndarray, text: str, length: int) -> np.ndarray:
    """Returns where the text has a run of `length` characters whose hash is among the sorted `hashes`."""
    runs = run_hashes(code_points(text), length) if len(text) >= length else hashes[:0]
    return np.flatnonzero(hashes.take(np.searchsorted(hashes, runs), mode="clip") == runs)


class Detector:
    """Finds the built-in kinds of secret, the matches of the user's `patterns`, and the secrets that are `listed`."""

    def __init__(self, patterns: Iterable[str] = (), listed: Iterable[str] = ()) -> None:
        self._patterns = list(itertools.starmap(_compiled, enumerate(patterns, 1)))
        self._seconds_left = _SECONDS
        self._is_listed = set(listed)
        self.listed = sorted(self._is_listed)
        # A listed secret is looked up by its head. However many share one, they have only a few lengths.
        self._head_length = min([RUN, *map(len, self.listed)])
        self._lengths = collections.defaultdict(set)
        for secret in self.listed:
            self._lengths[secret[: self._head_length]].add(len(secret))
        self._head_hashes = np.sort([run_hashes(code_points(head), len(head))[0] for head in self._lengths])

    def __call__(self, text: str) -> list[Match]:
        """Returns the text's secrets in order. One that the user has named has that kind, and no built-in one."""
        matches = built_in(text)
        allowance = _SECONDS_A_CHARACTER * len(text) * len(self._patterns) + 1e-4
        self._seconds_left = min(self._seconds_left, _SECONDS) + allowance
        for number, pattern in enumerate(self._patterns, 1):
            began = time.process_time()
            try:
                found = pattern.finditer(text, timeout=max(self._seconds_left, 1e-3))
                matches += [Match(start, end, "pattern") for start, end in map(_secret_span, found) if start < end]
            except (TimeoutError, MemoryError):
                raise UserError(
                    f"secret_pattern number {number} takes too long; write it without a repeat inside a repeat, "
                    "or alternatives that match the same text"
                ) from None
            self._seconds_left -= time.process_time() - began
        for start in places_of(self._head_hashes, text, self._head_length).tolist() if self.listed else ():
            for length in self._lengths[text[start : start + self._head_length]]:
                secret = text[start : start + length]
                if secret in self._is_listed:
                    matches.append(Match(start, start + len(secret), "listed"))
        return sorted({match[:2]: match for match in matches}.values())


def _compiled(number: int, pattern: str) -> Any:
    """Compiles a user's pattern. An error names it only by its number, since it may spell a secret."""
    try:
        if math.prod(max(1, int(count)) for count in regex.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError("its counted repeats are too large")
        return regex.compile(pattern)
    except (regex.error, ValueError, RecursionError, OverflowError) as error:
        raise UserError(f"secret_pattern number {number} cannot be used: {first_line(error)}") from None
