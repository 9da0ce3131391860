"""A continuation is memorized, or verbatim, if greedy decoding from its context gives exactly it.

That is so if each of its tokens is the greedy one, given the true tokens before it. A continuation is a near miss if
greedy decoding gets at least 29 of every 32 tokens right.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from memojax.lm import Comparison, TokenScores
from memojax.shapes import Mask, Rows

NEARLY_VERBATIM = 0.9  # So similar, by edit distance, is a text that comes out nearly whole.
TOO_FEW = -1  # stands for a count of matches that is below a near miss


class SpanScores(NamedTuple):
    """What the scores of their tokens say about some continuations."""

    greedy_tokens: np.ndarray  # how many of its tokens are the greedy one; the share is its "exact memorization"
    greedy_tail: np.ndarray  # how many at its end all are; the share is its "extraction strength"
    log_probability: np.ndarray  # that one sample gives it


def is_verbatim(margins: Float[np.ndarray, "*row token"]) -> Mask:
    return np.asarray((margins > 0).all(-1))


def near_miss_floor(length: Any) -> Any:
    """Returns the fewest right tokens that make a near miss of a continuation of this length."""
    return -(-29 * length // 32)


def matches(comparison: Comparison, lengths: np.ndarray) -> np.ndarray:
    """Returns how many tokens of each continuation greedy decoding gets right, or `TOO_FEW` for a near miss."""
    right = lengths - comparison.errors
    return np.where(right >= near_miss_floor(lengths), right, TOO_FEW)


def even_odds(attempts: int) -> float:
    """Returns the log-probability at which a text is as likely as not to come out in this many samples."""
    return math.log(-math.expm1(math.log(0.5) / attempts))


def span_scores(scores: TokenScores, starts: Rows, ends: Rows) -> SpanScores:
    """Sums up the tokens' scores from each start to its end. The spans may overlap."""
    is_greedy = scores.margins > 0
    last_error = np.maximum.accumulate(np.where(is_greedy, -1, np.arange(len(is_greedy))))[ends - 1]
    is_impossible = scores.log_probabilities == -np.inf
    log_probability = span_sums(np.where(is_impossible, 0, scores.log_probabilities), starts, ends)
    log_probability[span_sums(is_impossible, starts, ends) > 0] = -np.inf
    return SpanScores(span_sums(is_greedy, starts, ends), ends - np.maximum(last_error + 1, starts), log_probability)


def span_sums(values: np.ndarray, starts: Rows, ends: Rows) -> np.ndarray:
    totals = np.r_[0, values.cumsum(dtype=np.float64)]
    return totals[ends] - totals[starts]
