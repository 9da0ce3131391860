"""Rules out a token's rivals with an unembedding in bfloat16, and leaves the close calls to float32."""

import numpy as np
from jaxtyping import Int

from memojax.kernels.unembedding import rough_table
from memojax.model.doubt import Doubt
from memojax.model.passes import Judge, Scores
from memojax.model.runner import Runner

_LEAST_DOUBT = 0.25
_HOPELESS = 1.5  # Any movement of 0.5 or more brings the doubt this far, and then no rough margin is trusted.


class Screen:
    def __init__(self, runner: Runner) -> None:
        self._runner, self.table, self.doubt = runner, rough_table(runner.decoder.unembedding), Doubt(_LEAST_DOUBT)

    @property
    def useful(self) -> bool:
        return self.doubt.limit < _HOPELESS

    def settled(
        self, rough: Scores, hidden: np.ndarray, targets: Int[np.ndarray, "row place"], barred: tuple[int, ...]
    ) -> Scores:
        """Returns margins that have float32's signs, and are float32's own where they are near zero."""
        margins, done = rough.margins.copy(), np.zeros(targets.shape, bool)
        sample = self.doubt.sample(len(margins))[:, None]
        while (asked := ~done & (sample | ~(np.abs(margins) > self.doubt.limit) | (not self.useful))).any():
            margins[asked] = self._runner.run(Judge(barred), (hidden[asked], targets[asked]))
            done |= asked
            # Here a small margin moves as far as a large one, so all count as if they had been zero.
            known = asked & np.isfinite(margins) & np.isfinite(rough.margins)
            moved = np.subtract(margins, rough.margins, out=np.full_like(margins, np.nan), where=known)
            self.doubt.observe(moved, np.zeros_like(moved))
        return rough._replace(margins=margins)
