"""The stretches of a corpus that an audit asks the model for. Each is shown to the model as it was in training."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from memojax.data.corpus import Corpus
from memojax.data.read import MOST_ROWS
from memojax.errors import UserError
from memojax.shapes import Mask, Rows

_CHATS_AT_ONCE = 4096


class Cutting(NamedTuple):
    """How documents and answers are cut into windows."""

    prefix: int
    suffix: int
    stride: int
    bos_ids: tuple[int, ...] = ()  # the ids that the tokenizer puts before a text
    templated: bool = False  # A chat template decides for itself whether a text starts with those ids.
    context: int = 2**31  # the most tokens that the model takes
    all_before: bool = False  # A plain document's suffixes are given all that fits, and not only `prefix` tokens.
    end_ids: tuple[int, ...] = ()  # A trainer may leave a text's last token without a label, if it is one of these.
    markup: str = ""  # the text of the templates, whose words are no record's own


@dataclasses.dataclass(frozen=True)
class Spans:
    """Stretches of a corpus. The model is given each from its origin to its split, and must reproduce the rest."""

    corpus: Corpus
    bos_ids: tuple[int, ...]
    origins: np.ndarray
    splits: np.ndarray
    ends: np.ndarray
    adds_bos: Mask  # whether `bos_ids` is put before what it is given

    def __len__(self) -> int:
        return len(self.splits)

    def __getitem__(self, rows: Rows | Mask) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def joined(self, *others: "Spans") -> "Spans":
        """Returns these spans and then the others, which must be of the same corpus."""
        columns = zip(*((one.origins, one.splits, one.ends, one.adds_bos) for one in (self, *others)), strict=True)
        return Spans(self.corpus, self.bos_ids, *map(np.concatenate, columns))

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.splits

    @property
    def records(self) -> np.ndarray:
        """The number of the record that holds each span."""
        return self.corpus.records[self.corpus.documents_at(self.splits)]

    def holding(self, positions: np.ndarray) -> Rows:
        """Returns for each position the number of a span that holds it, or -1."""
        order = self.splits.argsort()
        last_to_start = self.splits[order].searchsorted(positions, "right") - 1
        is_held = positions < np.append(np.maximum.accumulate(self.ends[order]), 0)[last_to_start]
        return np.where(is_held, np.append(order, -1)[last_to_start], -1)

    def tokens(self) -> list[np.ndarray]:
        """Returns what the model is given for each span, followed by what it must reproduce."""
        bos_ids = np.array(self.bos_ids, np.int32)
        rows = []
        for origin, end, adds_bos in zip(
            self.origins.tolist(), self.ends.tolist(), self.adds_bos.tolist(), strict=True
        ):
            tokens = self.corpus.read(origin, end - origin)
            # In a packed corpus, a window may open where a text does, and so bring its own BOS.
            needs_bos = adds_bos and tuple(tokens[: len(bos_ids)]) != self.bos_ids
            rows.append(np.concatenate([bos_ids, tokens]) if needs_bos else tokens)
        return rows

    def pairs(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns what the model is given for each span, and apart from that what it must reproduce."""
        rows = list(zip(self.tokens(), self.lengths.tolist(), strict=True))
        return [row[:-length] for row, length in rows], [row[-length:] for row, length in rows]

    def copies_in(self, corpus: Corpus) -> np.ndarray:
        """Counts how often the tokens to reproduce occur in `corpus`."""
        counts = np.zeros(len(self), int)
        for length in np.unique(self.lengths).tolist():
            rows = self.lengths == length
            counts[rows] = corpus.count_runs(self.corpus.hashes(self.splits[rows], length), length)
        return counts


@dataclasses.dataclass(frozen=True)
class WindowSpans(Spans):
    """The spans that a corpus is cut into, in its order. Short documents and answers have lengths of their own."""

    positions: np.ndarray  # where a listing starts to quote each, which is at most `prefix` tokens before its split
    answers: np.ndarray  # the number of the answer that each is a part of, or -1
    cut: Mask  # The model is given only the tokens from the position on.
    total: int  # how many the corpus has, of which these may be a sample

    @property
    def is_sample(self) -> bool:
        return len(self) < self.total


class CorpusLayout:
    """Where each document's own text starts, and what the model is shown before it."""

    def __init__(self, corpus: Corpus, cutting: Cutting) -> None:
        self.corpus = corpus
        self.cutting = cutting
        bos_ids = cutting.bos_ids
        self.plain = np.bincount(corpus.answers.document, minlength=len(corpus.names)) == 0  # It has no answers.
        has_own_bos = np.zeros_like(self.plain)
        for document in np.flatnonzero(self.plain) if bos_ids else ():
            has_own_bos[document] = tuple(corpus.read(corpus.starts[document], len(bos_ids))) == bos_ids
        self.starts = corpus.starts[:-1] + has_own_bos * len(bos_ids)
        self.ends = corpus.starts[1:] - 1
        self.lengths = self.ends - self.starts
        # A chat's ids hold their BOS already. A plain document's own is skipped above, and is put back by this.
        self.adds_bos = has_own_bos if cutting.templated else self.plain  # whether the BOS is put before it
        self.room = cutting.context - self.adds_bos * len(bos_ids)  # how many of its own tokens fit the model

    def in_context(self, splits: np.ndarray, ends: np.ndarray) -> Spans:
        """Gives each span all that stands before it in its document, if that fits.

        If not, the start moves on in steps of half the context, so that neighbouring spans still share a pass.
        """
        documents = self.corpus.documents_at(splits)
        starts = self.starts[documents]
        room = self.room[documents]
        step = room // 2
        origins = np.minimum(starts + step * _divided_up(ends - starts - room, step), splits - 1).clip(starts)
        ends = np.minimum(ends, origins + room)
        return Spans(self.corpus, self.cutting.bos_ids, origins, splits, ends, self.adds_bos[documents])

    def prompts(self, chats: Rows, special_ids: Collection[int]) -> Spans:
        """Returns all of these documents that is neither an answer nor a special token, cut at both."""
        corpus = self.corpus
        bounds = [np.empty((0, 2), int)]
        for some in np.split(chats, range(_CHATS_AT_ONCE, len(chats), _CHATS_AT_ONCE)) if len(chats) else ():
            positions, ids = corpus_tokens(corpus, some)
            is_prompt = (ids >= 0) & ~np.isin(ids, list(special_ids)) & ~in_answers(corpus, positions)
            is_prompt &= ~np.isin(positions, self.starts[some])  # Nothing stands before a first token.
            edges = np.flatnonzero(np.diff(is_prompt, prepend=False))
            bounds.append(positions[edges].reshape(-1, 2))
        return self.in_context(*np.concatenate(bounds).T)

    def fits(self) -> Mask:
        """Tells for each answer whether it fits the model together with its prompt."""
        answers = self.corpus.answers
        return answers.end - self.starts[answers.document] <= self.room[answers.document]

    def windows(self, sample: int | None, seed: int) -> WindowSpans:
        """Returns all windows of the corpus, or a uniform sample without replacement.

        In a plain document a suffix starts every `stride` tokens, and one more ends where the document does. If that
        is shorter than a window, its first half is the prefix. An answer is cut likewise from its first token on.
        """
        cutting, answers = self.cutting, self.corpus.answers
        is_short = self.plain & (self.lengths < cutting.prefix + cutting.suffix)
        prefixes = np.where(is_short, self.lengths // 2, cutting.prefix)

        # A stretch is a plain document after its first prefix, or an answer. These arrays have an entry for each.
        plain = np.flatnonzero(self.plain & (self.lengths > 1))
        documents = np.r_[plain, answers.document]
        order = documents.argsort(kind="stable")
        documents = documents[order]
        is_plain = self.plain[documents]
        first_splits = np.r_[self.starts[plain] + prefixes[plain], answers.start][order]
        ends = np.r_[self.ends[plain], answers.end][order]
        lengths = ends - first_splits
        sizes = np.where(is_short[documents], lengths, lengths.clip(max=cutting.suffix))
        last_splits = np.where(is_plain, ends, ends.clip(max=(self.starts + self.room)[documents])) - sizes
        strides = np.where(is_plain, cutting.stride, min(cutting.stride, cutting.suffix))
        counts = np.where(last_splits < first_splits, 0, _divided_up(last_splits - first_splits, strides) + 1)

        total = int(counts.sum())
        drawn = min(total, sample or total)
        if drawn > MOST_ROWS:
            raise UserError(
                f"the corpus has {total:,} windows, and an audit tests at most {MOST_ROWS:,}; give a lower --sample"
            )
        numbers = np.arange(drawn)
        if drawn < total:
            numbers = np.sort(np.random.default_rng(seed).choice(total, drawn, replace=False))

        # From here on, the arrays have an entry for each window.
        stretches = counts.cumsum().searchsorted(numbers, "right")
        numbers -= (counts.cumsum() - counts)[stretches]
        documents = documents[stretches]
        splits = np.minimum(first_splits[stretches] + strides[stretches] * numbers, last_splits[stretches])
        stops = splits + sizes[stretches]
        spans = self.in_context(splits, stops)
        positions = np.maximum(self.starts[documents], splits - prefixes[documents])
        cut = is_plain[stretches] & (not cutting.all_before)
        origins = np.where(cut, positions, spans.origins)
        # The token that ends a document is not asked for, unless it is all that a window has.
        has_end_token = np.isin(self.corpus.last_ids, cutting.end_ids)[documents] & (stops == self.ends[documents])
        stops -= has_end_token & (stops > splits + 1)
        answer_numbers = np.maximum(order[stretches] - len(plain), -1)
        return WindowSpans(
            self.corpus, cutting.bos_ids, origins, splits, stops, spans.adds_bos, positions, answer_numbers, cut, total
        )


def record_keys(corpus: Corpus) -> np.ndarray:
    """Returns a hash of each record's tokens, which its copies share."""
    return np.add.reduceat(corpus.keys, np.unique(corpus.records, return_index=True)[1])


def covered(starts: np.ndarray, ends: np.ndarray, length: int) -> Mask:
    """Marks the places, of so many, that lie between one of the starts and its end."""
    changes = np.bincount(starts, minlength=length + 1) - np.bincount(ends, minlength=length + 1)
    return changes.cumsum()[:-1] > 0


def corpus_tokens(corpus: Corpus, documents: Rows) -> tuple[Rows, np.ndarray]:
    """Returns the positions and the ids of these documents' tokens, with an id of -1 after each document."""
    ranges = list(zip(corpus.starts[documents].tolist(), corpus.starts[documents + 1].tolist(), strict=True))
    positions = np.concatenate([np.arange(start, end) for start, end in ranges])
    return positions, np.concatenate([corpus.read(start, end - start) for start, end in ranges])


def in_answers(corpus: Corpus, positions: Rows) -> Mask:
    """Marks the positions that lie in an answer. They must be in order."""
    first, last = corpus.answers.document.searchsorted(np.add(corpus.documents_at(positions[[0, -1]]), [0, 1]))
    answers = corpus.answers[first:last]
    return answers.start.searchsorted(positions, "right") > answers.end.searchsorted(positions, "right")


def _divided_up(dividends: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """Divides and rounds up."""
    return -(-dividends // divisors)
