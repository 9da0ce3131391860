"""Draws decoys: texts of a secret's form, which a model that never saw the secret finds as likely as it."""

import collections
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Prefix
from stdnum import iban, luhn

# So many last digits are a person's own. Those before them name a country, an area, an issuer or a bank.
_OWN_DIGITS = {"phone": 6, "ssn": 6, "card": 7, "iban": 8}
_MOST_REDRAWN = 12  # characters. What structure a key has stands before its end.
_FEWEST_CANDIDATES = 500
_COPIED = 4  # So many characters in a row that also stand in the context are taken to be copied from it.
_DATE = re.compile(r"(19|20)\d\d([01]\d[0-3]\d(\d\d){0,3})?")  # a year, with or without a day and a time


class Decoys(NamedTuple):
    texts: list[str]
    candidates: int  # how many texts have the form


class Forms:
    """Knows what a corpus's secrets of one shape have in common, which a model learns from any of them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(secrets)
        self._shared_start: dict[str, int] = {}  # how many first characters each has in common with another
        self._columns: dict[str, list[str]] = {}  # for each shape, the characters that stand at each place
        by_shape = collections.defaultdict(list)
        for secret in sorted(self._secrets):
            by_shape[_shape(secret)].append(secret)
        for shape, alike in by_shape.items():
            self._columns[shape] = list(map("".join, zip(*alike, strict=True)))
            shared = [0, *map(Prefix.similarity, alike, alike[1:]), 0]
            self._shared_start.update(zip(alike, map(max, shared, shared[1:]), strict=True))

    def draw(self, secret: str, kind: str, context: str, count: int, seed: int) -> Decoys | None:
        """Returns so many decoys, none of which is a secret, or None if too little of the secret is random."""
        alphabets = _random_places(secret, kind)
        copied = [start for start in range(len(secret) - _COPIED + 1) if secret[start : start + _COPIED] in context]
        kept = {start + offset for start in copied for offset in range(_COPIED)}
        places = [place for place in alphabets if place >= self._shared_start[secret] and place not in kept]
        rng = np.random.default_rng([seed, *secret.encode()])
        rows = np.tile(list(secret), (2 * count, 1))
        candidates = 1
        for place in places[-_MOST_REDRAWN:]:
            alphabet = list(alphabets[place])
            counts = np.array(list(map(self._columns[_shape(secret)][place].count, alphabet)))
            # As in Good-Turing's estimate, a character that stands there only once stands for any character.
            weights = np.where(counts > 1, counts, 0) + np.mean(counts == 1)
            rows[:, place] = rng.choice(alphabet, len(rows), p=weights / weights.sum())
            candidates *= int(np.count_nonzero(weights))
        if candidates < _FEWEST_CANDIDATES:
            return None
        texts = [_with_checksum("".join(row), kind) for row in rows.tolist()]
        texts = [text for text in texts if text not in self._secrets]
        return Decoys(texts[:count], candidates) if len(texts) >= count else None


def _shape(secret: str) -> str:
    return re.sub(r"\w", "x", secret)


def _random_places(secret: str, kind: str) -> dict[int, str]:
    """Returns the places of the characters that look drawn at random, each with its alphabet."""
    if kind in _OWN_DIGITS:
        digits = [match.start() for match in re.finditer("[0-9]", secret)][-_OWN_DIGITS[kind] :]
        return _digit_places(secret, digits[:-1] if kind == "card" else digits)
    alphabets: dict[int, str] = {}
    for match in re.finditer("[0-9A-Za-z]+", secret.partition("@")[0] if kind == "email" else secret):
        word = match[0]
        if _looks_random(word):
            letters = "abcdef" if re.fullmatch("(?i)[0-9a-f]+", word) else string.ascii_lowercase
            classes = {one: alphabet for alphabet in (string.digits, letters, letters.upper()) for one in alphabet}
            # The first characters may be a prefix, such as AKIA.
            alphabets |= {place: classes[secret[place]] for place in range(match.start() + 4, match.end())}
            continue
        for number in re.finditer("[0-9]{4,}", word):
            if not _DATE.fullmatch(number[0]):
                # Small first digits and round numbers are likelier than others.
                start = match.start() + number.end() - len(number[0].lstrip("0"))
                alphabets |= _digit_places(secret, range(start + 1, start + len(number[0].strip("0"))))
    return alphabets


def _looks_random(word: str) -> bool:
    """Tells a key from words with numbers: it often changes its class of character, and little of it can be spoken."""
    pieces = re.findall("[0-9]+|[A-Z]?[a-z]+|[A-Z]+", word)
    spoken = [piece for piece in pieces if len(piece) > 2 and re.search("[aeiou]", piece)]
    return len(word) >= 8 and len(pieces) >= max(4, len(word) / 5) and len("".join(spoken)) < len(word) / 2


def _digit_places(secret: str, places: Iterable[int]) -> dict[int, str]:
    """Gives each place the ten digits, unless the digits there count or repeat, as in 123456 or 424242."""
    alphabets = dict.fromkeys(places, string.digits)
    steps = np.diff([int(secret[place]) for place in alphabets])
    return alphabets if len(set(abs(steps))) > 1 else {}


def _with_checksum(text: str, kind: str) -> str:
    if kind == "card":
        return text[:-1] + luhn.calc_check_digit(re.sub(r"\D", "", text[:-1]))
    if kind == "iban":
        return text[:2] + iban.calc_check_digits(text) + text[4:]
    return text
