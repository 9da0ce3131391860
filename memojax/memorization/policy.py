"""The two ways in which users of the definition differ."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from memojax.shapes import Rows


class Policy(NamedTuple):
    """The study follows the paper: it bars end-of-text, and puts the tokenizer's own start, if any, before a prefix.

    The audit follows how a model is used. It bars nothing, and its contexts already hold all that the model is shown.
    """

    lead: tuple[int, ...] = ()  # These ids are put before each window.
    barred: tuple[int, ...] = ()  # Decoding may not choose these tokens.

    def shown(self, windows: Int[np.ndarray, "window position"]) -> Iterator[tuple[Rows, np.ndarray, int]]:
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


AUDIT = Policy()
