"""Puts a reference model's weights back in the attention or the MLP of one layer of a fine-tuned model."""

import copy
from typing import Any

import jax
from flax import nnx

from memojax.backends.jax import weights
from memojax.backends.jax.windows import StudyModel
from memojax.model.checkpoint import Checkpoint
from memojax.model.layers import Weight
from memojax.model.naming import Tensors
from memojax.model.source import Source

_MLP_MODULES = ("mlp_norm.", "gate.", "up.", "down.", "down_norm.")  # A layer's other modules belong to its attention.


def _layer_weights(source: Source) -> list[Weight]:
    return [weight for weight in weights.describe(source.architecture, stacked=False) if weight.layers]


def has_same_layers(model: Source, reference: Source) -> bool:
    """Tells whether the reference is a full model whose layers' weights fit in the model's. Vocabularies may differ."""
    return not (reference.base or reference.refusal) and _layer_weights(model) == _layer_weights(reference)


def restored(lm: StudyModel, reference: Source, layer: int, mlp: bool) -> StudyModel:
    """Returns the model with the reference's weights in a layer's MLP or attention, and in the norms of that.

    Only those are read from the reference's files. The result shares the model's other arrays and its programs.
    """
    tensors = Tensors(reference.name, reference.architecture, Checkpoint(reference.weight_files))
    wanted = {weight.name: weight for weight in _layer_weights(reference) if weight.layers == range(layer, layer + 1)}
    mixed = copy.copy(lm)
    mixed.runner = copy.copy(lm.runner)
    mixed.decoder = mixed.runner.decoder = nnx.clone(lm.decoder)
    stack = next(stack for stack in mixed.decoder.blocks if layer in stack.layers)
    for path, parameter in nnx.to_flat_state(nnx.state(stack)):
        name = ".".join(map(str, path))
        if name.startswith(_MLP_MODULES) == mlp:
            array = parameter[...]
            if name in wanted:
                (of_layer,) = weights.load(tensors, [wanted[name]], array.dtype.name, lm.runner.mesh).values()
                values: Any = of_layer[0]
            else:  # These are an unmerged adapter's. Factors of 0 and a gain of 1 make no update.
                values = int(name.endswith(".gain"))
            parameter.set_value(jax.device_put(array.at[layer - stack.layers[0]].set(values), array.sharding))
    return mixed
