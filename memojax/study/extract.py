"""Windows in, stored form of their attention out."""

from collections.abc import Iterator

import numpy as np

from memojax.memorization.model import StudyModel
from memojax.memorization.windows import continued
from memojax.model.passes import Generate
from memojax.shapes import PREFIX, Mask, Rows, Suffixes, Windows
from memojax.study.store import Cells, window_bytes

_PART_BYTES = 128 << 20
_PART_WINDOWS = 512


def extract(
    lm: StudyModel, windows: Windows, likely_memorized: Mask, prefix: int = PREFIX
) -> Iterator[tuple[Rows, Suffixes, Cells]]:
    """Yields one part at a time: which of the windows it holds, their greedy suffixes and their attention.

    The attention is that of the prefix followed by the *greedy* suffix. For a memorized window that is the window
    itself. For any other it hides from the CNNs whether the text is the model's own choice.
    """
    wanted = min(_PART_WINDOWS, _PART_BYTES // window_bytes(lm.architecture.layers))
    batch = lm.runner.full_batch(Generate(prefix, windows.shape[1] - prefix))
    size = max(1, wanted // batch) * batch
    for memorized in (True, False):  # First those whose failure shows a wrong model soonest.
        rows = np.flatnonzero(likely_memorized == memorized)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            yield part, *continued(lm, lm.policy, windows[part], likely_memorized[part], prefix)
