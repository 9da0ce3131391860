"""Finds the decoder's weights among a checkpoint's tensors, whatever wrapped the model when it was saved."""

import dataclasses

import numpy as np

from memojax.errors import UserError
from memojax.model import families
from memojax.model.architecture import Architecture
from memojax.model.checkpoint import BUFFERS, Checkpoint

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
        self.name = name
        self._checkpoint = checkpoint
        self.layout = families.find(architecture.family).LAYOUT
        self._stored: dict[str, str] = {}  # from each name without its wrappers to the name in the file
        for stored in checkpoint.tensors:
            bare = unwrapped(stored)
            if bare and self._stored.setdefault(bare, stored) != stored:
                raise UserError(f"{name}: the checkpoint has one weight twice: {self._stored[bare]} and {stored}")
        # Whatever stands before the final norm's name stands before the whole body's, be it "model.model." or nothing.
        norm = f"{self.layout.outer['final_norm']}.weight"
        self._prefix = (self._ending_in(norm) or self.layout.prefix + norm).removesuffix(norm)
        embedding = f"{self._prefix}{self.layout.outer['embedding']}.weight"
        head = self._ending_in(*(f"{head}.weight" for head in HEADS)) or f"{self.layout.head}.weight"
        tied = architecture.tied
        if tied and head in self._stored:
            # A checkpoint may have either of two tied tables, or both. A trainer may also have untied them.
            tied = embedding not in self._stored or np.array_equal(self.read(embedding), self.read(head))
            if tied:
                self._stored.setdefault(embedding, self._stored.pop(head))
        self._tables = {"embedding": embedding, "unembedding": head}
        self.architecture = dataclasses.replace(architecture, tied=tied)

    def sources(self, ours: str, layer: int | None) -> tuple[str, ...]:
        """Returns the names of the tensors that make one of our weights, in one layer if it is a block's."""
        if ours in self._tables:
            return (self._tables[ours],)
        module = ours.partition(".")[0]
        leaf = "bias" if ours.endswith(".bias") else "weight"
        if layer is None:
            return (f"{self._prefix}{self.layout.outer[module]}.{leaf}",)
        return tuple(f"{self._prefix}{self.layout.block}.{layer}.{name}.{leaf}" for name in self.layout.parts[module])

    def require_exactly(self, needed: set[str]) -> None:
        """Refuses a checkpoint that lacks one of the needed tensors, or has another one."""
        missing = needed - self._stored.keys()
        if missing:
            raise UserError(f"{self.name}: the checkpoint lacks the tensor {min(missing)}")
        spare = self._stored.keys() - needed
        if spare:
            stored = self._stored[min(spare)]
            raise UserError(f"{self.name}: the checkpoint has a tensor that its config does not explain: {stored}")

    def read(self, name: str) -> np.ndarray:
        return self._checkpoint.read(self._stored[name])

    def name_of(self, path: str) -> str | None:
        """Returns our name for a tensor of the body that PyTorch calls `path`, whatever stands before the body."""
        words = path.split(".")
        names = (self._prefix + ".".join(words[start:]) for start in range(len(words)))
        return next((name for name in names if name in self._stored), None)

    def type_of(self, name: str) -> str:
        return self._checkpoint.tensors[self._stored[name]].dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.tensors[self._stored[name]].shape

    def _ending_in(self, *endings: str) -> str | None:
        """Returns the shortest name whose last words are one of the endings."""
        names = (name for name in self._stored for ending in endings if f".{name}".endswith(f".{ending}"))
        return min(names, key=len, default=None)
