"""The size of a window, and the axis names used in every signature.

window    a row of a table: 64 token ids          batch     windows that go through a network together
position  a token's place in a window             query     the position that attends
key       the position attended to                cell      a (query, key) pair with key <= query, row by row
layer     a decoder block                         head      an attention head
width     the residual stream                     vocab     a token id
pooling   max or mean over a layer's heads        variant   one of the CNNs
y, x      a feature map's rows and columns        channel   a feature map
taxonomy  one of those trained together           class     one of a taxonomy's classes
"""

import numpy as np
from jaxtyping import Bool, Integer

PREFIX = 32
SUFFIX = 32
WINDOW = PREFIX + SUFFIX
POOLINGS = ("max", "mean")
CELLS = WINDOW * (WINDOW + 1) // 2

Windows = Integer[np.ndarray, "window 64"]
Suffixes = Integer[np.ndarray, "window 32"]
Mask = Bool[np.ndarray, " window"]
Rows = Integer[np.ndarray, " row"]
