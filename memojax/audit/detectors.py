"""Finds secrets in a text: addresses, telephone and card numbers, keys, and those that the user names."""

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import regex

from memojax.data.hashing import run_hashes
from memojax.errors import UserError, first_line

RUN = 8  # Known secrets are looked up, and masked, by their runs of this many characters.
# A user's patterns may take this many seconds, and this many more for each character that they search.
_SECONDS = 2.0
_SECONDS_A_CHARACTER = 1e-6
_MOST_REPEATS = 10**7  # The library writes counted repeats out, so their product must fit in memory.


class Match(NamedTuple):
    start: int
    end: int
    kind: str


def _digits(text: str) -> list[int]:
    return list(map(int, filter(str.isdecimal, text)))


def _passes_luhn(text: str) -> bool:
    """Checks a card number: with every second digit from the right doubled, all digits add up to a multiple of ten."""
    doubled = [digit << place % 2 for place, digit in enumerate(reversed(_digits(text)))]
    return sum(_digits(str(doubled))) % 10 == 0


def _is_random(text: str) -> bool:
    """Tells a key from a name, by how often it changes between digits, capitals and small letters.

    A capital before a small letter is no change. Fewer changes do if the text calls itself a key.
    """
    body = max(regex.split("[_.-]", text), key=len)
    changes = len(regex.findall(r"\d(?=\D)|[A-Z](?=\d)|[a-z](?=[^a-z])", body))
    if regex.match(
        r"(?i)[a-z_-]*(key|token|secret)[_-]|(gh[pousr]|github_pat|hf|npm|[sprk]k|xox[abprs]|glpat)[_-]", text
    ):
        return changes >= max(2, len(body) / 8)
    return not body.isalpha() and changes >= len(body) / 4


_NUMBER = r"(?<![\w+.-]|\d )(?:{})(?!\w|[.-]\d)"
# Each has a kind, a pattern and a check. Of two matches that overlap, the one that is listed first counts.
_BUILT_IN: list[tuple[str, Any, Callable[[str], bool]]] = [
    (kind, regex.compile(pattern if kind == "email" else f"(?a){pattern}"), check)
    for kind, pattern, check in (
        ("key", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s+(?P<secret>[\w+/=\s]{40,6000}[\w+/=])", bool),
        ("email", r"(?<![\w.+%-])\w[\w.+%-]{0,63}+@(?:[\w-]{1,63}\.){1,8}\p{L}{2,24}(?![\w-])", bool),
        ("key", r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|eyJ[\w-]{8,999}+\.[\w-]{8,999}+\.[\w-]{8,999})", bool),
        ("key", r"\b(?:sk|xox[abprs]|glpat|github_pat)[_-][\w-]{16,250}", _is_random),
        ("key", r"(?<![\w/+-])(?:[A-Za-z]{2,12}+[_-]){0,3}[A-Za-z0-9]{16,128}+(?![\w/+=-])", _is_random),
        ("card", _NUMBER.format(r"[3-6]\d{3}(?:(?:[ -]?\d{4}){3}|[ -]?\d{6}[ -]?\d{4,5})"), _passes_luhn),
        (
            "phone",
            _NUMBER.format(
                r"\+\d{1,3}(?:[ .-]?(?:\(\d{1,4}\)|\d{1,12}+)){1,6}"
                r"|(?:1[ .-])?(?:\(\d{3}\) ?|[2-9]\d\d[ .-])\d{3}[ .-]\d{4}(?! \d{4})"
                r"|0[1-9]\d{0,3}[ -]\d{3,4}[ -]?\d{3,4}"
            ),
            lambda text: 9 <= len(_digits(text)) <= 15,
        ),
        (
            "key",
            r"""(?i)(?:password|passwd|passphrase|secret|token|api[ _-]?key)\w{0,12}["']?(?: ?[:=] ?| is )["']?"""
            r"""(?P<secret>[\w!#$%&*+/=?@^~-]{8,128}+)(?![(\[]|\.\w)""",
            lambda text: bool(_digits(text)) and any(map(str.isalpha, text)),
        ),
    )
]


def _secret_span(match: Any) -> tuple[int, int]:
    """Returns where a match's group `secret` starts and ends, or else the whole match."""
    return match.span("secret" if match.groupdict().get("secret") else 0)


def built_in(text: str) -> list[Match]:
    """Finds e-mail addresses, telephone and card numbers, and keys."""
    matches = []
    covered: set[int] = set()
    for kind, pattern, check in _BUILT_IN:
        for start, end in map(_secret_span, pattern.finditer(text)):
            if check(text[start:end]) and covered.isdisjoint(range(start, end)):
                covered.update(range(start, end))
                matches.append(Match(start, end, kind))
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
