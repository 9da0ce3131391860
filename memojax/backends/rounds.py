"""Compares greedy decoding with true continuations in rounds, so that a row that has failed is soon dropped."""

from collections.abc import Callable

import numpy as np

from memojax.lm import Counts, Texts, Written
from memojax.shapes import Rows

_FEW_ROWS = 8  # So few rows go from the first round straight to the last.


def _round_lengths(lengths: Counts, max_errors: Counts) -> list[Counts]:
    """Returns how many tokens each round decodes.

    Once decoding has left the text it seldom finds its way back, so most rows are out after a few tokens.
    """
    return [np.minimum(lengths, max_errors + 4), np.minimum(lengths, 4 * max_errors + 4), lengths]


def count_errors(generate: Callable[[Rows, Counts], Written], continuations: Texts, max_errors: Counts) -> Counts:
    """Counts each row's wrong tokens, until it has too many. `generate` gets rows and their steps."""
    lengths = np.array(list(map(len, continuations)), int)
    errors = np.zeros_like(lengths)
    decoded = np.zeros_like(lengths)
    for number, steps in enumerate(_round_lengths(lengths, max_errors)):
        rows = np.flatnonzero((errors <= max_errors) & (steps > decoded))
        if rows.size > (_FEW_ROWS if number == 1 else 0):
            decoded[rows] = steps[rows]
            for row, written in zip(rows.tolist(), generate(rows, steps[rows]), strict=True):
                errors[row] = np.count_nonzero(written[: steps[row]] != continuations[row][: steps[row]])
    return errors
