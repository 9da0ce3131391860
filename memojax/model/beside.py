"""Full weights that share a folder with an adapter. They are its base, or have it merged in, as torchtune's do."""

import numpy as np

from memojax.model.adapter import Adapter
from memojax.model.merging import Merged
from memojax.model.naming import Tensors

_MATRICES = 16  # The first few of the adapter's matrices tell as much as all.
_CLEAR, _NEARLY_ALL = 0.4, 0.75


def holds_update(weights: Tensors, adapter: Adapter) -> bool | None:
    """Tells whether the adapter's update is already part of the weights, or returns None if that stays open.

    A matrix that is projected on its update gives about 1 if that was added to it, and about 0 if not. A small update
    may give anything by chance, so nearly all matrices must agree.
    """
    merged = Merged(weights, adapter)
    names = [weights.name_of(f"{path}.weight") for path, roles in adapter.modules.items() if "down" in roles]
    shares = []
    for name in list(filter(None, names))[:_MATRICES]:
        matrix = weights.read(name).astype(np.float64)
        update = merged.read(name) - matrix
        shares.append(np.vdot(matrix, update) / (np.vdot(update, update) or 1))
    for answer in (False, True):
        if shares and np.mean(np.abs(np.array(shares) - answer) < _CLEAR) >= _NEARLY_ALL:
            return answer
    return None
