"""The secrets of a corpus, each with the tokens that spell it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memojax import progress
from memojax.audit.detectors import Detector, Match
from memojax.audit.spans import CorpusLayout, Spans, WindowSpans
from memojax.audit.words import byte_offsets, to_tokens
from memojax.data.formats import open_text, opening
from memojax.data.rendering import readable
from memojax.model.tokenizer import Tokenizer

_PIECE = 1 << 16  # A long document is searched in pieces of this many tokens,
_MARGIN = 4096  # each with this many more on both sides.


class Secrets(NamedTuple):
    """Each secret stands here once for each record that holds it, at its first place. Any later one is a copy."""

    spans: Spans
    kinds: list[str]
    texts: list[str]
    answers: np.ndarray  # the number of the answer that holds each, or -1
    places: Sequence[tuple[int, int]] = ()  # the start and the end of every find, copies too, for masking


def read_listed(path: str | None) -> list[str]:
    """Returns the secrets that a file lists, one on each line."""
    if path is None:
        return []
    with opening(Path(path)), open_text(Path(path)) as file:
        return list(filter(None, map(str.strip, file)))


def find_secrets(
    layout: CorpusLayout, windows: WindowSpans, tokenizer: Tokenizer | None, detector: Detector
) -> Secrets:
    """Searches the corpus's text for secrets, and finds their tokens. Without a tokenizer it finds none."""
    corpus = layout.corpus
    found: dict[tuple[int, str], Match] = {}  # each secret's tokens, by its record and its text
    places = []
    with progress.bar("Finding secrets", None, "token", quiet_for=2) as bar:
        for document, first, last in _pieces(layout, windows) if tokenizer else ():
            assert tokenizer
            start = layout.starts[document]
            origin = max(start, first - _MARGIN)
            spellings = tokenizer.spell(corpus.read(origin, min(layout.ends[document], last + _MARGIN) - origin))
            # Nothing stands before a text's first token, unless the tokenizer puts something there.
            earliest = start if layout.adds_bos[document] and layout.cutting.bos_ids else start + 1
            for secret, match, (own_start, own_end) in _secrets_in(spellings, detector):
                if secret in layout.cutting.markup and match.kind not in ("listed", "pattern"):
                    continue  # The template wrote it, and not the record.
                places.append((origin + own_start, origin + own_end))
                split = max(origin + match.start, earliest)
                end = origin + match.end
                if first <= split < min(last, end):
                    found.setdefault((corpus.records[document], secret), Match(split, end, match.kind))
            bar.update(last - first)
    matches = found.values()
    splits = np.array([match.start for match in matches], int)
    ends = np.array([match.end for match in matches], int)
    answers = corpus.answers.start.searchsorted(ends) - 1  # the last to start before the secret ends
    answers[np.append(corpus.answers.end, 0)[answers] < ends] = -1
    kinds = [match.kind for match in matches]
    return Secrets(layout.in_context(splits, ends), kinds, [text for _, text in found], answers, places)


def _secrets_in(spellings: list[bytes], detector: Detector) -> Iterator[tuple[str, Match, tuple[int, int]]]:
    """Yields each secret in the tokens that have these spellings, with its first place and this one, both in tokens."""
    text = b"".join(spellings).decode(errors="surrogateescape")
    matches = detector(text)
    if not matches:
        return
    token_ends = np.cumsum(list(map(len, spellings)))
    offsets = byte_offsets(text)
    for start, end, kind in matches:
        secret = text[start:end]
        first = text.find(secret)  # It may also stand earlier, where no detector knew it.
        first_place, own_place = np.transpose(
            to_tokens(offsets, token_ends, [first, start], [first + len(secret), end])
        )
        yield readable(secret), Match(first_place[0], first_place[1], kind), tuple(own_place)


def _pieces(layout: CorpusLayout, windows: WindowSpans) -> Iterator[tuple[int, int, int]]:
    """Yields the document, the start and the end of each piece to search.

    Of a sample, those are the records that have a window, and in a long document only the pieces near one.
    """
    is_searched = np.isin(layout.corpus.records, windows.records) if windows.is_sample else layout.lengths > 0
    for document in np.flatnonzero(is_searched).tolist():
        start, end = int(layout.starts[document]), int(layout.ends[document])
        for first in range(start, end, _PIECE):
            if windows.is_sample and end - start > _PIECE:
                before, after = windows.splits.searchsorted([first - _MARGIN, first + _PIECE + _MARGIN])
                if before == after:
                    continue
            yield document, first, min(end, first + _PIECE)
