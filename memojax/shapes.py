"""The shape of a window, and the axis names used in every signature.

window    a table's row of token ids              batch     windows that go through a network together
position  a token's place in a window             query     the position that attends
key       the position attended to                cell      a (query, key) pair with key <= query, row by row
layer     a decoder block                         head      an attention head
width     the residual stream                     vocab     a token id
pooling   max or mean over a layer's heads        variant   one of the CNNs
y, x      a feature map's rows and columns        channel   a feature map
taxonomy  one of those trained together           class     one of a taxonomy's classes
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Integer


class Shape(NamedTuple):
    """A window is `prefix` tokens that the model is given, and `suffix` tokens that it must reproduce."""

    prefix: int
    suffix: int

    @property
    def length(self) -> int:
        return self.prefix + self.suffix

    @property
    def cells(self) -> int:
        """How many (query, key) pairs a causal attention map has."""
        return self.length * (self.length + 1) // 2

    @property
    def overlap(self) -> int:
        """Two windows overlap if they share a run of this many tokens."""
        return min(self.suffix, PAPER.suffix)

    @property
    def compared(self) -> slice:
        """The tokens of a window in which such a run counts."""
        return slice(None)


class SuffixShape(Shape):
    """Only the suffixes of such windows can overlap. The prefixes of chats all share a template and a system prompt."""

    @property
    def compared(self) -> slice:
        return slice(self.prefix, None)


PAPER = Shape(32, 32)
POOLINGS = ("max", "mean")

Windows = Integer[np.ndarray, "window position"]
Suffixes = Integer[np.ndarray, "window step"]
Mask = Bool[np.ndarray, " window"]
Rows = Integer[np.ndarray, " row"]
