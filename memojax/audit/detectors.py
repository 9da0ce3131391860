"""Finds secrets in a text: addresses, telephone and card numbers, keys, and those that the user names."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from memojax.data.hashing import run_hashes
from memojax.errors import UserError, first_line

RUN = 8  # Known secrets are looked up, and masked, by their runs of this many characters.
# A user's patterns may take this many seconds, and this many more for each character that they search.
_SECONDS, _SECONDS_A_CHARACTER = 2.0, 1e-6
_MOST_REPEATS = 10**7  # The library writes counted repeats out, so their product must fit in memory.


class Match(NamedTuple):
    start: int
    end: int
    kind: str


def _digits(text: str) -> list[int]:
    return [int(character) for character in text if character.isdecimal()]


def _passes_luhn(text: str) -> bool:
    return sum(sum(divmod(digit << place % 2, 10)) for place, digit in enumerate(_digits(text)[::-1])) % 10 == 0


def _is_random(text: str) -> bool:
    """In a key, case and digits change far more often than in a name. Fewer changes do if it is called a key."""
    body = max(regex.split("[_.-]", text), key=len)
    kinds = [0 if character.isdigit() else 1 if character.isupper() else 2 for character in body]
    changes = sum(pair[0] != pair[1] and pair != (1, 2) for pair in itertools.pairwise(kinds))
    if regex.match(
        r"(?i)[a-z_-]*(key|token|secret)[_-]|(gh[pousr]|github_pat|hf|npm|[sprk]k|xox[abprs]|glpat)[_-]", text
    ):
        return changes >= max(2, len(body) / 8)
    return 0 in kinds and changes >= len(body) / 4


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


def _span(match: Any) -> tuple[int, int]:
    return match.span("secret" if match.groupdict().get("secret") else 0)


def built_in(text: str) -> list[Match]:
    found: dict[int, Match] = {}  # by each character that a match covers
    for kind, pattern, check in _BUILT_IN:
        for start, end in map(_span, pattern.finditer(text)):
            if check(text[start:end]) and found.keys().isdisjoint(range(start, end)):
                found |= dict.fromkeys(range(start, end), Match(start, end, kind))
    return sorted(set(found.values()))


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def places_of(hashes: np.ndarray, text: str, length: int) -> np.ndarray:
    """Returns where the text has a run of `length` characters whose hash is among the sorted `hashes`."""
    runs = run_hashes(code_points(text), length) if len(text) >= length else hashes[:0]
    return np.flatnonzero(hashes.take(np.searchsorted(hashes, runs), mode="clip") == runs)


class Detector:
    def __init__(self, patterns: Iterable[str] = (), listed: Iterable[str] = ()) -> None:
        self._patterns, self._seconds = list(itertools.starmap(_compiled, enumerate(patterns, 1))), _SECONDS
        self.listed = sorted(set(listed))
        self._head = min([RUN, *map(len, self.listed)])
        self._is_listed = set(self.listed)
        # The lengths of the listed secrets that start alike, of which there are few however many secrets there are.
        self._lengths = {
            head: sorted(set(map(len, some)))
            for head, some in itertools.groupby(self.listed, lambda one: one[: self._head])
        }
        self._heads = np.sort([run_hashes(code_points(head), self._head)[0] for head in self._lengths])

    def __call__(self, text: str) -> list[Match]:
        """A secret that the user has named keeps that kind, if a built-in detector finds it too."""
        matches = (*built_in(text), *self._own(text))
        return sorted({match[:2]: match for match in matches if match.end > match.start}.values())

    def _own(self, text: str) -> Iterator[Match]:
        self._seconds = min(self._seconds, _SECONDS) + _SECONDS_A_CHARACTER * len(text) * len(self._patterns) + 1e-4
        for number, pattern in enumerate(self._patterns, 1):
            began = time.process_time()
            try:
                spans = list(map(_span, pattern.finditer(text, timeout=max(self._seconds, 1e-3))))
            except (TimeoutError, MemoryError):
                raise UserError(
                    f"secret_pattern number {number} takes too long; write it without a repeat inside a repeat, "
                    "or alternatives that match the same text"
                ) from None
            self._seconds -= time.process_time() - began
            yield from (Match(*span, "pattern") for span in spans)
        for start in places_of(self._heads, text, self._head).tolist() if self.listed else ():
            for length in self._lengths.get(text[start : start + self._head], ()):
                if start + length <= len(text) and text[start : start + length] in self._is_listed:
                    yield Match(start, start + length, "listed")


def _compiled(number: int, pattern: str) -> Any:
    """A message does not quote the pattern, which may spell a secret."""
    try:
        if math.prod(max(1, int(count)) for count in regex.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError("its counted repeats are too large")
        return regex.compile(pattern)
    except (regex.error, ValueError, RecursionError, OverflowError) as error:
        raise UserError(f"secret_pattern number {number} cannot be used: {first_line(error)}") from None
