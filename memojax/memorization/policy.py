"""How the study shows a window to the model. The audit has no such policy: it shows the model what training did."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memojax.shapes import PAPER, Rows, Shape, Windows


class Policy(NamedTuple):
    """The study follows the paper: it bars end-of-text, and puts only the tokenizer's own start before a prefix."""

    shape: Shape = PAPER
    lead: tuple[int, ...] = ()  # These ids are put before each window.
    barred: tuple[int, ...] = ()  # Decoding may not choose these tokens.

    def shown(self, windows: Windows) -> Iterator[tuple[Rows, np.ndarray, int]]:
        """Yields groups of windows: their rows, their tokens as the model sees them, and how many ids were added.

        A window that already starts with the lead gets no second one.
        """
        lead = np.array(self.lead, windows.dtype)
        led = np.zeros(len(windows), bool)
        if len(lead) <= windows.shape[1]:
            led = (windows[:, : len(lead)] == lead).all(1)
        for rows, added in ((np.flatnonzero(led), lead[:0]), (np.flatnonzero(~led), lead)):
            if rows.size:
                yield rows, np.hstack([np.tile(added, (len(rows), 1)), windows[rows]]), len(added)

    def pairs(self, windows: Windows) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns what the model is given for each window, and what it must reproduce."""
        seen = {row: one for rows, tokens, _ in self.shown(windows) for row, one in zip(rows, tokens, strict=True)}
        return [seen[row][: -self.shape.suffix] for row in range(len(seen))], list(windows[:, self.shape.prefix :])
