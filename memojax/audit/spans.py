"""The stretches of a corpus that an audit asks the model for. Each is shown to the model as it was in training."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from memojax.data.corpus import Corpus
from memojax.data.read import MOST_ROWS
from memojax.errors import UserError
from memojax.shapes import Mask, Rows


class Cutting(NamedTuple):
    """How documents and answers are cut into windows."""

    prefix: int
    suffix: int
    stride: int
    lead: tuple[int, ...] = ()  # the ids that the tokenizer puts before a text
    templated: bool = False  # A chat template decides for itself whether a text starts with those ids.
    context: int = 2**31  # the most tokens that the model takes
    all_before: bool = False  # A plain document's suffixes are given all that fits, and not only `prefix` tokens.
    end_ids: tuple[int, ...] = ()  # A trainer may leave a text's last token without a label, if it is one of these.


@dataclasses.dataclass(frozen=True)
class Spans:
    """The model is given a corpus from each origin to its split, and must reproduce it from there to the end."""

    corpus: Corpus
    lead: tuple[int, ...]
    origins: np.ndarray
    splits: np.ndarray
    ends: np.ndarray
    led: Mask  # whether `lead` is put before what it is given

    def __len__(self) -> int:
        return len(self.splits)

    def __getitem__(self, rows: Rows | Mask) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def joined(self, *others: "Spans") -> "Spans":
        names = ("origins", "splits", "ends", "led")
        return Spans(
            self.corpus, self.lead, *(np.concatenate([getattr(one, n) for one in (self, *others)]) for n in names)
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.splits

    @property
    def records(self) -> np.ndarray:
        return self.corpus.records[self.corpus.documents_at(self.splits)]

    def tokens(self) -> list[np.ndarray]:
        """Returns what the model is given for each span, followed by what it must reproduce."""
        lead, rows = np.array(self.lead, np.int32), []
        for origin, end, led in zip(self.origins.tolist(), self.ends.tolist(), self.led.tolist(), strict=True):
            tokens = self.corpus.read(origin, end - origin)
            # In a packed corpus, a window may open where a text does, and so bring its own lead.
            bare = not led or not self.lead or np.array_equal(tokens[: len(lead)], lead)
            rows.append(tokens if bare else np.concatenate([lead, tokens]))
        return rows

    def pairs(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        rows = list(zip(self.tokens(), self.lengths.tolist(), strict=True))
        return [row[:-length] for row, length in rows], [row[-length:] for row, length in rows]

    def copies_in(self, corpus: Corpus) -> np.ndarray:
        """Counts how often the tokens to reproduce occur in `corpus`."""
        counts = np.zeros(len(self), np.int64)
        for length in np.unique(self.lengths).tolist():
            rows = np.flatnonzero(self.lengths == length)
            counts[rows] = corpus.count_runs(self.corpus.hashes(self.splits[rows], length), length)
        return counts


@dataclasses.dataclass(frozen=True)
class Windows(Spans):
    """They are in the order of the corpus. Those of short documents and answers have lengths of their own."""

    positions: np.ndarray  # where a listing starts to quote each, which is at most `prefix` tokens before its split
    answers: np.ndarray  # the number of the answer that each is a part of, or -1
    cut: Mask  # The model is given only the tokens from the position on.
    total: int  # how many the corpus has, of which these may be a sample

    @property
    def is_sample(self) -> bool:
        return len(self) < self.total


class Layout:
    """Where each document's own text starts, and what the model is shown before it."""

    def __init__(self, corpus: Corpus, cutting: Cutting) -> None:
        self.corpus, self.cutting, lead = corpus, cutting, cutting.lead
        self.plain = ~np.isin(np.arange(len(corpus.names)), corpus.answers.document)
        own_lead = np.zeros(len(corpus.names), bool)
        for document in np.flatnonzero(self.plain) if lead else ():
            own_lead[document] = tuple(corpus.read(corpus.starts[document], len(lead)).tolist()) == lead
        self.starts, self.ends = corpus.starts[:-1] + own_lead * len(lead), corpus.starts[1:] - 1
        self.led = self.plain & (own_lead | (not cutting.templated))
        self.room = cutting.context - self.led * len(lead)  # how many of its own tokens fit the model

    def in_context(self, splits: np.ndarray, ends: np.ndarray) -> Spans:
        """Gives each span all that stands before it in its document, if that fits.

        If not, the start moves on in steps of half the context, so that neighbouring spans still share a pass.
        """
        documents = self.corpus.documents_at(splits)
        starts, room = self.starts[documents], self.room[documents]
        steps = -(-(ends - starts - room).clip(0) // (room // 2))
        origins = np.minimum(starts + steps * (room // 2), np.maximum(starts, splits - 1))
        return Spans(
            self.corpus, self.cutting.lead, origins, splits, np.minimum(ends, origins + room), self.led[documents]
        )

    def fits(self) -> Mask:
        """Tells for each answer whether it fits the model together with its prompt."""
        answers = self.corpus.answers
        return answers.end - self.starts[answers.document] <= self.room[answers.document]

    def windows(self, sample: int | None, seed: int) -> Windows:
        """Returns all windows of the corpus, or a uniform sample without replacement.

        In a plain document a suffix starts every `stride` tokens, and one more ends where the document does. If that
        is shorter than a window, its first half is the prefix. An answer is cut likewise from its first token on.
        """
        prefix, suffix, stride = self.cutting[:3]
        plain = np.flatnonzero(self.plain & (self.ends - self.starts > 1))
        answered, begins, ends = (self.corpus.answers[name] for name in ("document", "start", "end"))
        lengths = self.ends[plain] - self.starts[plain]
        given = np.where(lengths < prefix + suffix, lengths // 2, prefix)
        order = np.argsort(np.r_[plain, answered], kind="stable")
        documents, firsts, lasts, sizes, steps, answers = (
            np.concatenate(parts)[order]
            for parts in (
                (plain, answered),
                (self.starts[plain] + given, begins),
                (self.ends[plain], np.minimum(ends, (self.starts + self.room)[answered])),
                (np.where(lengths < prefix + suffix, lengths - given, suffix), np.minimum(ends - begins, suffix)),
                (np.full(len(plain), stride), np.full(len(answered), min(stride, suffix))),
                (np.full(len(plain), -1), np.arange(len(answered))),
            )
        )
        spare = lasts - sizes - firsts
        before = np.r_[0, np.where(spare >= 0, -(-spare // steps) + 1, 0).cumsum()]
        if min(total := int(before[-1]), sample or total) > MOST_ROWS:
            raise UserError(
                f"the corpus has {total:,} windows, and an audit tests at most {MOST_ROWS:,}; give a lower --sample"
            )
        sampled = sample is not None and sample < total
        numbers = (
            np.sort(np.random.default_rng(seed).choice(total, sample, replace=False)) if sampled else np.arange(total)
        )
        own = np.searchsorted(before, numbers, side="right") - 1
        splits = firsts[own] + np.minimum(steps[own] * (numbers - before[own]), spare[own])
        spans, cut = self.in_context(splits, splits + sizes[own]), (answers[own] < 0) & (not self.cutting.all_before)
        starts = self.starts[documents[own]]
        halved = (answers[own] < 0) & (self.ends[documents[own]] - starts < prefix + suffix)
        positions = np.where(halved, starts, np.maximum(starts, splits - prefix))
        stops = splits + sizes[own]
        is_ended = np.isin(self.corpus.last_ids, self.cutting.end_ids)[documents[own]]
        stops -= is_ended & (stops == self.ends[documents[own]]) & (sizes[own] > 1)
        fields: dict = vars(spans) | {"origins": np.where(cut, positions, spans.origins), "ends": stops}
        return Windows(**fields, positions=positions, answers=answers[own], cut=cut, total=total)
