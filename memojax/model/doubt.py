"""How far narrow arithmetic may move a margin of one model, which is measured while that model works."""

import threading

import numpy as np

from memojax.shapes import Mask

# Narrow arithmetic decides nothing until so many rows have been scored in float32 too. The limit is then so many times
# the largest movement that was seen. docs/method.md shows how much room that leaves.
SAMPLE, SAFETY = 32, 3


class Doubt:
    def __init__(self, floor: float) -> None:
        """The limit never falls below `floor`. A floor of 0 stands for float32, about which there is no doubt."""
        self.limit, self._rows = floor, 0 if floor else SAMPLE
        self._lock = threading.Lock()

    def sample(self, count: int) -> Mask:
        """Marks, evenly among so many rows, those that must be scored both ways to complete the measurement."""
        wanted = min(count, max(0, SAMPLE - self._rows))
        return np.isin(np.arange(count), np.arange(wanted) * count // max(1, wanted))

    def observe(self, exact: np.ndarray, narrow: np.ndarray, either_way: bool = True) -> None:
        """Takes the same margins [row, place] in both arithmetics. Unless `either_way`, only a fall counts.

        Large margins move most, which is harmless, so movement counts only within twice the limit of zero. In the
        sample it also counts for the tenth of margins that are nearest to zero, since all may be large.
        """
        known, reach = np.isfinite(exact) & np.isfinite(narrow), 2 * self.limit
        if self._rows < SAMPLE and known.any():
            reach = max(reach, float(np.quantile(np.abs(exact[known]), 0.1, method="lower")))
        falls = exact[known].clip(-reach, reach) - narrow[known].clip(-reach, reach)
        movement = float((np.abs(falls) if either_way else falls).max(initial=0))
        with self._lock:
            self.limit = max(self.limit, SAFETY * movement)
            self._rows += int(known.any(1).sum())
