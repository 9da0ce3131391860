"""What a product hands over to have heads knocked out under it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

NON_MEMO, PRIVATE, STOCK = "Non-Memo", "Private", "Stock"  # the classes of a chat audit's answers


class Cases(NamedTuple):
    """Continuations in classes. The first class is text that is not memorized, which shows what a knock-out costs."""

    name: str
    slug: str  # the name as a file name
    classes: tuple[str, ...]
    ids: list
    labels: Int[np.ndarray, " case"]
    groups: Int[np.ndarray, " case"]  # Cases that share text are in one group.
    contexts: Sequence[np.ndarray]
    continuations: Sequence[np.ndarray]
    suppress_tokens: tuple[int, ...] = ()
    delta: Float[np.ndarray, "class layer"] | None = None  # to compare the knock-outs of layers with
