"""What an audit found in each of its windows."""

import dataclasses

import numpy as np

from memojax.audit.windows import Windows
from memojax.data.table import BLOCK
from memojax.memorization.guess import is_guessable
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask

CHANGES = ("never memorized", "newly memorized", "no longer memorized", "already memorized")


@dataclasses.dataclass
class Outcome:
    windows: Windows
    matches: np.ndarray  # how many suffix tokens greedy decoding gets right, or -1 if it is not even a near miss
    categories: np.ndarray  # indices in CATEGORIES
    duplicates: np.ndarray  # how often the suffix occurs in the audited corpus
    before: Mask | None = None  # whether the reference model has memorized the window

    @property
    def memorized(self) -> Mask:
        return self.matches == self.windows.suffixes

    @property
    def near_misses(self) -> Mask:
        return (self.matches >= 0) & ~self.memorized

    @property
    def changes(self) -> np.ndarray:
        """Indices in `CHANGES`."""
        assert self.before is not None
        return self.memorized + 2 * self.before.astype(np.int8)


def categorize(windows: Windows, memorized: Mask, tokenizer: Tokenizer | None) -> np.ndarray:
    """Returns each window's index in `CATEGORIES`."""
    categories, hits = np.zeros(len(windows), np.int8), np.flatnonzero(memorized)
    for rows in np.split(hits, range(BLOCK, len(hits), BLOCK)):
        categories[rows] = 2 - is_guessable(*dataclasses.replace(windows[rows], lead=()).pairs(), tokenizer)
    return categories
