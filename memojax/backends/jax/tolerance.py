"""The one rule for cheap arithmetic: it may decide a row by a clear margin, and an exact pass decides all others.

A token's margin is its logit less the best other one, so a row is greedy if its least margin is positive.
"""

import math
import threading
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from memojax.shapes import Mask, Rows

Margins = Float[np.ndarray, "row token"]

# docs/method.md shows how much room these two leave.
SAMPLE_ROWS = 32  # A cheap pass decides nothing until so many rows have been scored both ways.
SAFETY = 3  # The limit is so many times the largest movement of a margin that was seen.
# This gap is not rounding. Between float32 passes of two lengths, Pythia-70m's margins move by up to 0.08.
_LENGTH_GAP = 0.25


class MarginTolerance:
    """How far one cheap pass may move a margin. It is measured on the model at hand while that works."""

    def __init__(
        self,
        floor: float,
        ceiling: float = math.inf,
        sample_rows: int = SAMPLE_ROWS,
        near_share: float = 0.1,
        of_bounds: bool = False,
    ) -> None:
        """The limit starts at `floor`, where 0 stands for exact arithmetic. At `ceiling` the pass is given up.

        Large margins move most, which is harmless, so a movement counts only within twice the limit of zero. In the
        sample it also counts for the `near_share` of margins that are nearest to zero, since all may be large. A
        tolerance is measured either on margins or, if it is `of_bounds`, on upper bounds of them.
        """
        self.limit = floor
        self._ceiling = ceiling
        self._near_share = near_share
        self._of_bounds = of_bounds
        self._rows_to_measure = sample_rows if floor else 0
        self._lock = threading.Lock()

    @property
    def is_useful(self) -> bool:
        return self.limit < self._ceiling

    def sample(self, count: int) -> Mask:
        """Marks, evenly among so many rows, those that must be scored both ways to complete the measurement."""
        wanted = min(count, max(0, self._rows_to_measure))
        return np.isin(np.arange(count), np.arange(wanted) * count // max(1, wanted))

    def decides(self, cheap: Margins, upper_bounds: bool = False) -> Mask:
        """Marks the rows whose least margin is clear of zero. Mere `upper_bounds` can only rule a row out."""
        least = cheap.min(1)
        distance = -least - _LENGTH_GAP if upper_bounds else np.abs(least)
        return (distance > self.limit) & self.is_useful

    def settle(self, cheap: Margins, exact: Callable[[Rows], Margins], upper_bounds: bool = False) -> Margins:
        """Returns the cheap margins, with exact ones in the rows that they do not decide, such as after an overflow."""
        margins = cheap.copy()
        sample = self.sample(len(cheap))
        is_settled = np.zeros(len(cheap), bool)
        while True:  # Each exact row may raise the limit, and so open more rows.
            rows = np.flatnonzero((sample | ~self.decides(cheap, upper_bounds)) & ~is_settled)
            if not rows.size:
                return margins
            margins[rows] = exact(rows)
            is_settled[rows] = True
            if upper_bounds == self._of_bounds:
                self.observe(margins[rows], cheap[rows])

    def observe(self, exact: Margins, cheap: Margins) -> None:
        """Raises the limit by how far the same margins differ in the two passes. A bound may well lie higher."""
        known = np.isfinite(exact) & np.isfinite(cheap)
        near = 2 * self.limit
        if self._rows_to_measure > 0 and known.any():
            near = max(near, float(np.quantile(np.abs(exact[known]), self._near_share, method="lower")))
        falls = exact[known].clip(-near, near) - cheap[known].clip(-near, near)
        movement = float((falls if self._of_bounds else np.abs(falls)).max(initial=0))
        with self._lock:
            self.limit = max(self.limit, SAFETY * movement)
            self._rows_to_measure -= int(known.any(1).sum())
