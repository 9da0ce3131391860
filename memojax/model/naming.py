"""Finds the decoder's weights among a checkpoint's tensors, whatever wrapped the model when it was saved."""

import dataclasses

import numpy as np

from memojax.errors import UserError
from memojax.model import families
from memojax.model.architecture import Architecture
from memojax.model.checkpoint import BUFFERS, Checkpoint
from memojax.model.families.common import Layout

# These attributes hold a wrapped module, and can stand anywhere in a name. They come from torch.compile, data-parallel
# training, FSDP, activation checkpointing, Lightning, Opacus and TRL.
_WRAPPERS = {
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
    "_module",
    "pretrained_model",
}
# These have no effect on the logits of a text: the value head of reinforcement learning, and what reads images.
_UNUSED = {"v_head", "value_head", "vision_tower", "multi_modal_projector"}
HEADS = ("embed_out", "lm_head")


def unwrapped(stored: str) -> str | None:
    """Returns a tensor's name without its wrappers, or None if the tensor has no effect on the logits."""
    words = [word for word in stored.split(".") if word not in _WRAPPERS]
    bare = ".".join(words)
    return None if _UNUSED.intersection(words) or BUFFERS.search(bare) else bare


class Tensors:
    """A checkpoint's tensors under the decoder's names. `architecture.tied` says whether one table is enough."""

    def __init__(self, name: str, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self.name, self._checkpoint = name, checkpoint
        self.layout: Layout = families.find(architecture.family).LAYOUT
        # These are not read from disk again. Vectors are small and always stay, and matrices do if `holding` is set.
        self.held: dict[str, np.ndarray] = {}
        self.holding = False
        self._stored: dict[str, str] = {}  # from each name without its wrappers to the name in the file
        for stored in checkpoint.tensors:
            bare = unwrapped(stored)
            if bare and self._stored.setdefault(bare, stored) != stored:
                raise UserError(f"{name}: the checkpoint has one weight twice: {self._stored[bare]} and {stored}")
        # Whatever stands before the final norm's name stands before the whole body's, be it "model.model." or nothing.
        norm = f"{self.layout.outer['final_norm']}.weight"
        self._prefix = (self._ending_in(norm) or self.layout.prefix + norm).removesuffix(norm)
        embedding = f"{self._prefix}{self.layout.outer['embedding']}.weight"
        heads = (self._ending_in(f"{head}.weight") for head in HEADS)
        self._head = next(filter(None, heads), f"{self.layout.head}.weight")
        self._embedding, tied = embedding, architecture.tied
        if tied and embedding not in self._stored and self._head in self._stored:
            self._embedding = self._head
        elif tied and self._head in self._stored:
            # A trainer may have untied the two without saying so in the config.
            tied = np.array_equal(self.read(embedding), self.read(self._head))
            if tied:
                del self._stored[self._head]
        self.architecture = dataclasses.replace(architecture, tied=tied)

    def sources(self, ours: str, layer: int | None) -> tuple[str, ...]:
        """Returns the names of the tensors that make one of our weights, in one layer if it is a block's."""
        if ours in ("embedding", "unembedding"):
            return (self._embedding if ours == "embedding" else self._head,)
        part, leaf = ours.partition(".")[0], "bias" if ours.endswith(".bias") else "weight"
        if layer is None:
            return (f"{self._prefix}{self.layout.outer[part]}.{leaf}",)
        return tuple(f"{self._prefix}{self.layout.block}.{layer}.{name}.{leaf}" for name in self.layout.parts[part])

    def require_exactly(self, needed: set[str]) -> None:
        if missing := sorted(needed - self._stored.keys()):
            raise UserError(f"{self.name}: the checkpoint lacks the tensor {missing[0]}")
        if spare := sorted(self._stored.keys() - needed):
            raise UserError(
                f"{self.name}: the checkpoint has a tensor that its config does not explain: {self._stored[spare[0]]}"
            )

    def read(self, name: str) -> np.ndarray:
        tensor = self.held[name] if name in self.held else self._checkpoint.read(self._stored[name])
        if name not in self.held and (self.holding or tensor.ndim == 1):
            # A view would keep its whole storage alive, and in a `.bin` file that may be the whole model's.
            tensor = self.held[name] = tensor.copy()
        return tensor

    def name_of(self, path: str) -> str | None:
        """Returns our name for a tensor of the body that PyTorch calls `path`, whatever stands before the body."""
        words = path.split(".")
        names = (self._prefix + ".".join(words[start:]) for start in range(len(words)))
        return next((name for name in names if name in self._stored), None)

    def type_of(self, name: str) -> str:
        return self._checkpoint.tensors[self._stored[name]].dtype

    def _ending_in(self, ending: str) -> str | None:
        return min((name for name in self._stored if f".{name}".endswith(f".{ending}")), key=len, default=None)
