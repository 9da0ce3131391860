"""A memorized continuation is a Guess if it follows from its context, and Recall if it does not.

It follows if the text counts or repeats, or if at least half of the continuation also stands in the context.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from memojax.data import templates
from memojax.data.rouge import rouge
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask

THRESHOLD = 0.5
_ROUNDING = 1e-6  # ROUGE is a ratio of small numbers, but a table may hold it rounded, or as float32.


def resembles(score: np.ndarray, threshold: float = THRESHOLD) -> Mask:
    return score >= threshold - _ROUNDING


def is_guessable(
    contexts: Sequence[Any] | np.ndarray, continuations: Sequence[Any] | np.ndarray, tokenizer: Tokenizer | None
) -> Mask:
    """Without a tokenizer there is no text, so ROUGE alone decides."""
    found, alike = np.zeros(len(contexts), bool), collections.defaultdict(list)
    for row, pair in enumerate(zip(contexts, continuations, strict=True)):
        alike[len(pair[0]), len(pair[1])].append(row)
    for (prefix, _), rows in alike.items():
        windows = np.array([np.concatenate([contexts[row], continuations[row]]) for row in rows])
        found[rows] = resembles(np.maximum(*rouge(windows, prefix)))
        if tokenizer:
            found[rows] |= [
                templates.is_incrementing(text) or templates.is_periodic(text) for text in tokenizer.decode(windows)
            ]
    return found
