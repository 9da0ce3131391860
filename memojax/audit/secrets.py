"""The secrets of a corpus, each with the tokens that spell it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memojax import progress
from memojax.audit.detectors import Detector
from memojax.audit.spans import Layout, Spans, Windows
from memojax.data.formats import open_text, opening
from memojax.model.tokenizer import Tokenizer

_PIECE, _MARGIN = 1 << 16, 4096  # A long document is searched in pieces of this many tokens, which overlap.


class Secrets(NamedTuple):
    """Each secret stands here once for each record that holds it, at its first place. Any later one is a copy."""

    spans: Spans
    kinds: list[str]
    texts: list[str]
    answers: np.ndarray  # the number of the answer that holds each, or -1


def read_listed(path: str | None) -> list[str]:
    if path is None:
        return []
    with opening(Path(path)), open_text(Path(path)) as file:
        return list(filter(None, map(str.strip, file)))


def find_secrets(layout: Layout, windows: Windows, tokenizer: Tokenizer | None, detector: Detector) -> Secrets:
    """If the windows are a sample, only the pieces of the corpus that hold one of them are searched."""
    corpus, found = layout.corpus, dict[tuple[int, str], tuple[int, int, str]]()
    with progress.bar("Finding secrets", None, "token", quiet_for=2) as bar:
        for document, first, last in _pieces(layout, windows) if tokenizer else ():
            assert tokenizer
            origin = max(layout.starts[document], first - _MARGIN)
            parts = tokenizer.spell(corpus.read(origin, min(layout.ends[document], last + _MARGIN) - origin))
            if matches := detector(text := b"".join(parts).decode(errors="surrogateescape")):
                token_ends = np.cumsum(list(map(len, parts)))
                for at, end, kind in matches:
                    start = text.find(text[at:end])  # It may also stand earlier, where no detector knew it.
                    end += start - at
                    edges = [len(text[:edge].encode(errors="surrogateescape")) for edge in (start, end)]
                    split, final = origin + np.searchsorted(token_ends, [edges[0], edges[1] - 1], side="right")
                    # Nothing stands before a text's first token, unless the tokenizer puts something there.
                    split = max(split, layout.starts[document] + (not (layout.led[document] and layout.cutting.lead)))
                    if first <= split < last and split <= final:
                        secret = text[start:end].encode(errors="replace").decode()
                        found.setdefault((corpus.records[document], secret), (split, final + 1, kind))
            bar.update(last - first)
    splits, ends = np.array([place[:2] for place in found.values()], np.int64).reshape(-1, 2).T
    answers = np.searchsorted(corpus.answers.start, ends - 1, side="right") - 1
    answers[np.append(corpus.answers.end, 0)[answers] < ends] = -1
    kinds, texts = [place[2] for place in found.values()], [text for _, text in found]
    return Secrets(layout.in_context(splits, ends), kinds, texts, answers)


def _pieces(layout: Layout, windows: Windows) -> Iterator[tuple[int, int, int]]:
    sampled = windows.is_sample
    documents = np.isin(layout.corpus.records, windows.records) if sampled else layout.ends > layout.starts
    for document in np.flatnonzero(documents).tolist():
        start, end = int(layout.starts[document]), int(layout.ends[document])
        for first in range(start, end, _PIECE):
            near = np.searchsorted(windows.splits, [first - _MARGIN, first + _PIECE + _MARGIN]) if sampled else (0, 1)
            if end - start <= _PIECE or near[0] < near[1]:
                yield document, first, min(end, first + _PIECE)
