"""The windows that an audit tests, and what is found in each."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.errors import UserError
from memojax.lm.tokenizer import Tokenizer
from memojax.samples.corpus import Corpus
from memojax.samples.features import complete_features
from memojax.samples.read import MOST_ROWS
from memojax.samples.table import BLOCK, Samples
from memojax.shapes import Mask
from memojax.taxonomy.taxonomy import GUESS_RECALL

CHANGES = ("never memorized", "newly memorized", "no longer memorized", "already memorized")


class Shape(NamedTuple):
    prefix: int
    suffix: int
    stride: int

    @property
    def length(self) -> int:
        return self.prefix + self.suffix

    @property
    def near(self) -> int:
        """The fewest right tokens of a near miss: 29 of 32."""
        return math.ceil(self.suffix * 29 / 32)


def choose_windows(corpus: Corpus, shape: Shape, sample: int | None, seed: int) -> np.ndarray:
    """Their positions, in order: all, or a uniform sample without replacement."""
    total = int(corpus.window_counts(shape.stride, shape.length).sum())
    if not total:
        raise UserError(
            f"no document is as long as a window of {shape.length} tokens; lower --prefix_length and --suffix_length"
        )
    if min(total, sample or total) > MOST_ROWS:
        raise UserError(
            f"the corpus has {total:,} windows, and an audit tests at most {MOST_ROWS:,}; give a lower --sample"
        )
    numbers = (
        np.sort(np.random.default_rng(seed).choice(total, sample, replace=False)) if sample and sample < total else None
    )
    return corpus.positions(shape.stride, shape.length, numbers)


def categorize(
    corpus: Corpus, tokenizer: Tokenizer, shape: Shape, positions: np.ndarray, memorized: Mask
) -> np.ndarray:
    """Each window's index in `CATEGORIES`."""
    categories, hits = np.zeros(len(positions), np.int8), np.flatnonzero(memorized)
    for rows in np.split(hits, range(BLOCK, len(hits), BLOCK)):
        samples = Samples(pa.array(rows), corpus.windows(positions[rows], shape.length))
        complete_features(samples, np.ones(len(rows), bool), tokenizer.decode, "column", shape.prefix)
        categories[rows] = GUESS_RECALL.if_memorized(samples.columns)
    return categories


@dataclasses.dataclass
class Tested:
    corpus: Corpus
    shape: Shape
    positions: np.ndarray
    matches: np.ndarray  # suffix tokens that greedy decoding gets right; -1 below a near miss
    categories: np.ndarray
    duplicates: np.ndarray  # of the suffix, in the audited corpus
    before: Mask | None = None  # whether the reference model has memorized it

    @property
    def memorized(self) -> Mask:
        return self.matches == self.shape.suffix

    @property
    def near_misses(self) -> Mask:
        return (self.matches >= 0) & ~self.memorized

    @property
    def changes(self) -> np.ndarray:
        """Indices in `CHANGES`."""
        assert self.before is not None
        return self.memorized + 2 * self.before.astype(np.int8)
