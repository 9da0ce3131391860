"""Hides secrets, and all else that may be private, in what is shown. A masked text keeps its length."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from memojax.audit.detectors import RUN, built_in, code_points, places_of
from memojax.audit.outcome import Questions
from memojax.audit.spans import covered
from memojax.data.hashing import run_hashes, scramble

BULLET = "\u2022"
_ID_PARTS = re.compile(r"[^\W\d_]+|\d(?:[\W_]?\d)*")  # words, and numbers with their separators
_LONGEST_COUNT = 6  # digits
_WORD = re.compile(r"\w+")


class Masker:
    """Puts a bullet in place of each character of a secret, so a text keeps its length.

    Any run of eight characters of a known secret is hidden. That covers one which a quotation cuts through, and one
    which a model has written with a mistake.
    """

    def __init__(self, secrets: Collection[str]) -> None:
        self._runs = {}  # the hashes of the secrets' runs of characters, by the length of a run
        for length in {min(RUN, len(secret)) for secret in secrets}:
            joined = "\0".join(secret for secret in secrets if min(RUN, len(secret)) == length)
            self._runs[length] = np.unique(run_hashes(code_points(joined), length))

    def __call__(self, text: str, detect: bool = True) -> str:
        """Returns the text with the known secrets hidden and, if asked to `detect` them, any others too.

        Names and ids are masked without `detect`, since many look like keys.
        """
        characters = code_points(text).copy()
        for length, hashes in self._runs.items():
            characters[places_of(hashes, text, length)[:, None] + np.arange(length)] = ord(BULLET)
        for start, end, _ in built_in(text) if detect else ():
            characters[start:end] = ord(BULLET)
        return _as_text(characters)


def masked_by_place(questions: Questions, starts: np.ndarray, ends: np.ndarray, texts: Sequence[str]) -> Iterator[str]:
    """Yields the corpus's texts from each start to its end, with the tokens that may be private hidden.

    Those are the secrets and, in a chat, each name, each number and each word that the other records do not predict.
    """
    assert questions.tokenizer
    corpus = questions.corpus
    hidden = [np.empty(0, int), *(np.arange(start, end) for start, end in questions.secrets.places)]
    chats = [document for document in np.unique(corpus.documents_at(starts)) if _is_chat(questions, document)]
    for block, expectation in questions.read_words(np.array(chats, int)):
        words = block.words
        in_document = words.key + scramble(words.document)
        is_private = expectation.is_name | expectation.is_particular
        private = words[np.isin(in_document, in_document[is_private])]  # Its copies are too.
        hidden.append(block.positions[covered(private.start, private.end, len(block.positions))])
    positions = np.unique(np.concatenate(hidden))
    for start, end, text in zip(starts.tolist(), ends.tolist(), texts, strict=True):
        is_hidden = np.zeros(end - start, bool)
        is_hidden[positions[slice(*positions.searchsorted([start, end]))] - start] = True
        by_character = is_hidden.repeat(questions.tokenizer.characters(corpus.read(start, end - start)))
        has_broken_character = "\ufffd" in text.lstrip("\ufffd")
        if has_broken_character and len(text) > len(by_character):  # It has put us out of step.
            by_character = np.full(len(text), is_hidden.any())
        # Counting from the end keeps us in step with a tokenizer that drops the space before a text.
        from_the_end = np.flatnonzero(by_character[::-1])
        characters = code_points(text).copy()
        places = len(text) - 1 - from_the_end[from_the_end < len(text)]
        characters[places[~np.strings.isspace(characters[places].view("U1"))]] = ord(BULLET)
        yield _as_text(characters)


def masked_like(
    questions: Questions, positions: np.ndarray, quotations: list[str], written: list[str | None]
) -> Iterator[str | None]:
    """Masks what the model wrote at each position, given the masked quotation of the true text there.

    The model may write another record's name or value. So in a chat, and wherever the quotation hides something, only
    the words that the quotation shows are shown.
    """
    documents = questions.corpus.documents_at(positions)
    for own, quotation, document in zip(written, quotations, documents, strict=True):
        if own and (BULLET in quotation or _is_chat(questions, document)):
            own = _with_only(set(_WORD.findall(quotation)), own)
        yield own


def _with_only(words: set[str], text: str) -> str:
    """Hides all other words of a text."""
    return _WORD.sub(lambda match: match[0] if match[0] in words else BULLET * len(match[0]), text)


def _is_chat(questions: Questions, document: int) -> bool:
    """Tells whether a document is a chat, even without an answer, or looks like one that was rendered already."""
    corpus, layout, renderer = questions.corpus, questions.layout, questions.renderer
    if not layout.plain[document] or corpus.renderings[corpus.records[document]]:
        return True
    ids = corpus.read(layout.starts[document], layout.lengths[document].clip(max=layout.room[document] + 1))
    return len(ids) <= layout.room[document] and renderer.markup.has_headers(renderer.tokenizer.decode([ids])[0])


def overlaid(text: str, masked: str) -> str:
    """Returns a text with the bullets of another masking of it added."""
    return _as_text(np.where(code_points(masked) == ord(BULLET), code_points(masked), code_points(text)))


class IdMasker:
    """Shows of an id only what tells nothing of its record: a short number, and words that many ids have."""

    def __init__(self, ids: Collection[str]) -> None:
        counts = collections.Counter(part for id_ in ids for part in set(_ID_PARTS.findall(id_)))
        self._common = {part for part, count in counts.items() if count >= max(3, len(ids) / 4)}

    def __call__(self, id_: str) -> str:
        def shown(match: re.Match) -> str:
            part = match[0]
            is_harmless = len(part) <= _LONGEST_COUNT if part[0].isdigit() else part in self._common
            return part if is_harmless else BULLET * len(part)

        return _ID_PARTS.sub(shown, id_)


def _as_text(characters: np.ndarray) -> str:
    return characters.tobytes().decode("utf-32-le", "surrogatepass")
