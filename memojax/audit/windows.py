"""The windows that an audit tests. Each shows the model a part of a document as training did."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from memojax.data.corpus import Corpus
from memojax.data.read import MOST_ROWS
from memojax.errors import UserError
from memojax.shapes import Mask, Rows


class Cutting(NamedTuple):
    """How documents are cut into windows."""

    prefix: int
    suffix: int
    stride: int
    lead: tuple[int, ...] = ()  # the ids that the tokenizer puts before a text
    templated: bool = False  # A chat template decides for itself whether a text starts with those ids.

    @property
    def length(self) -> int:
        return self.prefix + self.suffix


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows of one corpus, in the order of their positions. Those of short documents have lengths of their own."""

    corpus: Corpus
    lead: tuple[int, ...]
    total: int  # how many the corpus has, of which these may be a sample
    positions: np.ndarray
    prefixes: np.ndarray
    suffixes: np.ndarray
    led: Mask  # whether the model is shown `lead` before the prefix

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Rows) -> Self:
        parts = {name: getattr(self, name)[rows] for name in ("positions", "prefixes", "suffixes", "led")}
        return dataclasses.replace(self, **parts)

    @property
    def splits(self) -> np.ndarray:
        """The position at which each suffix starts."""
        return self.positions + self.prefixes

    @property
    def ends(self) -> np.ndarray:
        return self.splits + self.suffixes

    def pairs(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns what the model is given for each window, and what it must reproduce."""
        lead, contexts, continuations = np.array(self.lead, np.int32), [], []
        for position, prefix, suffix, led in zip(self.positions, self.prefixes, self.suffixes, self.led, strict=True):
            tokens = self.corpus.read(int(position), int(prefix + suffix))
            # In a packed corpus, a window may open where a text does, and so bring its own lead.
            bare = not led or np.array_equal(tokens[:prefix][: len(lead)], lead)
            contexts.append(tokens[:prefix] if bare else np.concatenate([lead, tokens[:prefix]]))
            continuations.append(tokens[prefix:])
        return contexts, continuations

    def copies_in(self, corpus: Corpus) -> np.ndarray:
        """Counts how often each suffix occurs in `corpus`."""
        counts = np.zeros(len(self), np.int64)
        for length in np.unique(self.suffixes).tolist():
            rows = np.flatnonzero(self.suffixes == length)
            counts[rows] = corpus.count_runs(self.corpus.hashes(self.splits[rows], length), length)
        return counts


def _own_leads(corpus: Corpus, lead: tuple[int, ...]) -> Mask:
    """Tells for each document whether its ids already start with the lead."""
    if not lead:
        return np.zeros(len(corpus.lengths), bool)
    return np.array([tuple(corpus.read(start, len(lead)).tolist()) == lead for start in corpus.starts[:-1].tolist()])


def choose_windows(corpus: Corpus, cutting: Cutting, sample: int | None, seed: int) -> Windows:
    """Returns all windows of the corpus, or a uniform sample without replacement.

    A window starts every `stride` tokens, and one more ends where its document does. A document that is shorter than
    a window is one window, whose prefix is its first half.
    """
    own_lead = _own_leads(corpus, cutting.lead)
    starts, lengths = corpus.starts[:-1] + own_lead * len(cutting.lead), corpus.lengths - own_lead * len(cutting.lead)
    room = (lengths - cutting.length).clip(0)
    before = np.r_[0, np.where(lengths > 1, -(-room // cutting.stride) + 1, 0).cumsum()]
    if not (total := int(before[-1])):
        raise UserError("there is nothing to test: no document has two tokens or more")
    if min(total, sample or total) > MOST_ROWS:
        raise UserError(
            f"the corpus has {total:,} windows, and an audit tests at most {MOST_ROWS:,}; give a lower --sample"
        )
    sampled = sample is not None and sample < total
    numbers = np.sort(np.random.default_rng(seed).choice(total, sample, replace=False)) if sampled else np.arange(total)
    documents = np.searchsorted(before, numbers, side="right") - 1
    positions = starts[documents] + np.minimum(cutting.stride * (numbers - before[documents]), room[documents])
    sizes = np.minimum(lengths[documents], cutting.length).astype(np.int32)
    prefixes = np.where(sizes < cutting.length, sizes // 2, cutting.prefix)
    led = own_lead[documents] | (not cutting.templated)
    return Windows(corpus, cutting.lead, total, positions, prefixes, sizes - prefixes, led)
