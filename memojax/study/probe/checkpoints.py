"""One taxonomy's CNNs as an Orbax checkpoint of plain NumPy arrays, which restores on any number of devices.

Orbax expects every process to take part in a save or a load.
"""

import copy
import importlib
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from memojax.errors import damaged, tensorstore_writing
from memojax.study.probe.cnn import Cnn
from memojax.study.probe.grid import Trained
from memojax.study.probe.steps import State


def _orbax() -> Any:
    """Imports Orbax. That takes a second, which a command that has no CNNs should not pay."""
    return importlib.import_module("orbax.checkpoint.experimental.v1")


def _parameters(cnn: Cnn) -> list[nnx.Param]:
    """Returns the kernels and biases in the order in which they are stored."""
    return [part for layer in (cnn.conv1, cnn.conv2, cnn.dense1, cnn.dense2) for part in (layer.kernel, layer.bias)]


def _to_vectors(cnns: list[Cnn]) -> dict[str, np.ndarray]:
    """Flattens each CNN into one vector, as Orbax's time goes by the number of arrays."""
    return {cnn.variant.name: np.concatenate([np.ravel(part[...]) for part in _parameters(cnn)]) for cnn in cnns}


def _from_vectors(vectors: dict[str, np.ndarray], like: list[Cnn]) -> list[Cnn]:
    """Returns copies of the CNNs `like`, with the weights that these vectors hold."""
    cnns = copy.deepcopy(like)
    for cnn in cnns:
        rest = vectors[cnn.variant.name]
        for part in _parameters(cnn):
            values, rest = np.split(rest, [part.size])
            part.set_value(values.reshape(part.shape))
    return cnns


def save_checkpoint(path: Path, trained: Trained, finished: bool) -> None:
    """Saves the weights and the predictions, and Adam's state too unless training is finished."""
    cnns, (adam, *_) = trained.state
    tree = {"weights": _to_vectors(cnns), "log_probabilities": trained.log_probabilities}
    if not finished:
        tree["adam"] = {"count": np.asarray(adam.count), "mu": _to_vectors(adam.mu), "nu": _to_vectors(adam.nu)}
    with tensorstore_writing():
        _orbax().save(path.resolve(), tree)


def load_checkpoint(path: Path, like: State) -> Trained:
    """Reads what `save_checkpoint` wrote. `like` is a state of the right shapes."""
    try:
        tree = _orbax().load(path.resolve())
    except Exception as error:  # Orbax wraps read errors in plain Exception.
        raise damaged(path, error) from error
    cnns, (adam, *rest) = like
    if "adam" in tree:
        stored = tree["adam"]
        moments = (_from_vectors(stored[moment], cnns) for moment in ("mu", "nu"))
        adam = adam._make([np.asarray(stored["count"]), *moments])
    return Trained(State(_from_vectors(tree["weights"], cnns), (adam, *rest)), tree["log_probabilities"])
