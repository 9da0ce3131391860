"""How the study shows a window to the model. The audit has no such policy: it shows the model what training did."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memojax.shapes import PAPER, Rows, Shape, Windows


class Policy(NamedTuple):
    """The study follows the paper: it bars end-of-text, and puts only the tokenizer's own start before a prefix."""

    shape: Shape = PAPER
    bos_ids: tuple[int, ...] = ()  # These ids are put before each window.
    suppress_tokens: tuple[int, ...] = ()  # Decoding may not choose these tokens.

    def shown(self, windows: Windows) -> Iterator[tuple[Rows, np.ndarray, int]]:
        """Yields groups of windows: their rows, their tokens as the model sees them, and how many ids were added.

        A window that already starts with those ids does not get them again.
        """
        bos_ids = np.array(self.bos_ids, windows.dtype)
        has_them = np.zeros(len(windows), bool)
        if len(bos_ids) <= windows.shape[1]:
            has_them = (windows[:, : len(bos_ids)] == bos_ids).all(1)
        for is_in_group, added in ((has_them, bos_ids[:0]), (~has_them, bos_ids)):
            rows = np.flatnonzero(is_in_group)
            if rows.size:
                yield rows, np.hstack([np.tile(added, (len(rows), 1)), windows[rows]]), len(added)

    def pairs(self, windows: Windows) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns what the model is given for each window, and what it must reproduce."""
        contexts: dict[int, np.ndarray] = {}
        for rows, tokens, _ in self.shown(windows):
            contexts.update(zip(rows, tokens[:, : -self.shape.suffix], strict=True))
        return [contexts[row] for row in range(len(windows))], list(windows[:, self.shape.prefix :])
