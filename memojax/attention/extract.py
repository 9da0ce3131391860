"""Windows in, stored form of their attention out."""

from collections.abc import Iterator

import numpy as np

from memojax.attention.store import Cells, window_bytes
from memojax.attention.triangle import pack
from memojax.lm.model import LanguageModel
from memojax.shapes import Mask, Rows, Suffixes, Windows

_PART_BYTES = 128 << 20
_PART_WINDOWS = 512


def extract(lm: LanguageModel, windows: Windows, likely_memorized: Mask) -> Iterator[tuple[Rows, Suffixes, Cells]]:
    """A part at a time: which of the windows it holds, their greedy suffixes and their attention.

    The attention is that of the prefix followed by the *greedy* suffix. For a memorized window that is the window
    itself. For any other it hides from the CNNs whether the text is the model's own choice.
    """
    wanted = min(_PART_WINDOWS, _PART_BYTES // window_bytes(lm.architecture.layers))
    size = max(1, wanted // lm.decoding_batch) * lm.decoding_batch
    for memorized in (True, False):  # First those whose failure shows a wrong model soonest.
        rows = np.flatnonzero(likely_memorized == memorized)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            suffixes, pooled = lm.continuation(windows[part], likely_memorized[part])
            yield part, suffixes, pack(pooled)
