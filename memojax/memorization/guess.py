"""A memorized continuation is a Guess if it follows from its context, and Recall if it does not.

It follows if the text counts or repeats, or if at least half of the continuation also stands in the context.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from memojax.data import templates
from memojax.data.rouge import rouge_of_pair
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask

THRESHOLD = 0.5
_RUN_UP = 32  # A text counts or repeats if it does so from this many tokens before the continuation, or more.
_ROUNDING = 1e-6  # ROUGE is a ratio of small numbers, but a table may hold it rounded, or as float32.


def resembles(score: Any, threshold: float = THRESHOLD) -> Any:
    return score >= threshold - _ROUNDING


def is_guessable(
    contexts: Iterable[np.ndarray], continuations: Iterable[np.ndarray], tokenizer: Tokenizer | None
) -> Mask:
    """Without a tokenizer there is no text, so ROUGE alone decides."""
    found = []
    for context, rest in zip(contexts, continuations, strict=True):
        follows = resembles(max(rouge_of_pair(context.tolist(), rest.tolist())))
        if tokenizer and not follows:
            (text,) = tokenizer.decode([np.concatenate([context[-max(_RUN_UP, len(rest)) :], rest])])
            follows = templates.is_incrementing(text) or templates.is_periodic(text)
        found.append(follows)
    return np.array(found, bool)
