"""A base model's tensors as an adapter changes them, one at a time as they are read.

The low-rank updates of the blocks' matrices stay apart. All else is merged, in float32 whatever the base's type.
"""

import dataclasses

import numpy as np

from memojax.errors import UserError
from memojax.model.adapter import Adapter, Update, require_mergeable
from memojax.model.naming import Tensors


class Merged:
    """Offers what loading uses of `Tensors`. With each `update`, the result is the model as peft runs it in training.

    So an update to one of two tied tables leaves the other as it was, which unties them.
    """

    def __init__(self, base: Tensors, adapter: Adapter) -> None:
        require_mergeable(adapter.settings)
        self.name = adapter.name
        self.layout = base.layout
        self._base = base
        self._adapter = adapter
        self._paths: dict[str, str] = {}  # from a module's name in the base to its path in the adapter
        for path, roles in adapter.modules.items():
            if any(role.endswith("bias") for role in roles) and not base.name_of(f"{path}.bias"):
                raise UserError(f"{self.name}: the adapter adds a bias to {path} (lora_bias), where its base has none")
            if path in adapter.tables.values():
                continue
            name = base.name_of(f"{path}.weight")
            if name is None:
                stored = min(roles.values())
                raise UserError(f"{self.name}: the adapter has a tensor that its base model does not explain: {stored}")
            self._paths[name.removesuffix(".weight")] = path
        tied = base.architecture.tied
        if tied and any(adapter.tables.values()):
            tied = np.array_equal(self.read("embedding"), self.read("unembedding"))
        vocab = adapter.vocab or base.architecture.vocab
        self.architecture = dataclasses.replace(base.architecture, vocab=vocab, tied=tied)

    def sources(self, ours: str, layer: int | None) -> tuple[str, ...]:
        """Does what `Tensors.sources` does, but the two tables keep our names, since they may be one in the base."""
        return (ours,) if ours in self._adapter.tables else self._base.sources(ours, layer)

    def changes(self, name: str) -> bool:
        """Tells whether `read` may give another tensor than the base has."""
        tables = self._adapter.tables
        if name in tables:
            return any(tables.values()) if self._base.architecture.tied else bool(tables[name])
        module, _, parameter = name.rpartition(".")
        if module not in self._paths:
            return False
        roles = self._adapter.modules[self._paths[module]]
        return any(role.endswith(parameter) for role in roles) or not self._is_dense(module)

    def path_of(self, name: str) -> str | None:
        """Returns the adapter's path for the module of one of the base's matrices, if it has any tensor for that."""
        return self._paths.get(name.removesuffix(".weight"))

    def update(self, name: str) -> Update:
        """Returns the low-rank update of a block's matrix."""
        path = self.path_of(name)
        shape = self._base.shape_of(name)
        if self.layout.inputs_first:
            return self._adapter.update(path, shape[::-1], lambda: self.read(name).T)
        return self._adapter.update(path, shape, lambda: self.read(name))

    def _is_dense(self, module: str) -> bool:
        is_positions = module.rpartition(".")[2] == self.layout.outer.get("positions")
        return len(self._base.shape_of(f"{module}.weight")) == 2 and not is_positions

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor of the base with whatever the adapter changes in it, but for a block's `update`.

        The adapter may bring a whole tensor in place of the base's: that of a module which was trained in full (peft's
        `modules_to_save`, the role "saved"), or else its own copy of the base's layer (the role "base"). LoRA's update
        belongs to whichever tensor counts.
        """
        adapter = self._adapter
        if name in adapter.tables:
            return self._read_table(name)
        module, _, parameter = name.rpartition(".")  # The parameter is "weight" or "bias".
        path = self._paths.get(module)
        in_base = self._base.read(name)
        if path is None:
            return in_base
        fully_trained = adapter.read(path, f"saved {parameter}")
        copy_of_base = adapter.read(path, f"base {parameter}")
        before_lora = _first(fully_trained, copy_of_base, in_base)
        if before_lora.shape != in_base.shape:
            raise adapter.misfit(path)
        if parameter == "bias":
            lora_bias = adapter.read(path, "up bias")
            return before_lora if lora_bias is None else before_lora + adapter.scale(path) * lora_bias
        # An embedding of positions is stored [input, output].
        return before_lora if self._is_dense(module) else adapter.updated(path, before_lora.T).T

    def _read_table(self, ours: str) -> np.ndarray:
        """Returns the "embedding" or the "unembedding" with whatever the adapter changes in it."""
        adapter = self._adapter
        path = adapter.tables[ours]
        is_embedding = ours == "embedding"
        tied = self._base.architecture.tied
        tied_path = adapter.tables["unembedding" if is_embedding else "embedding"] if tied else None
        table = adapter.read(path, "saved weight")
        if table is None:
            base = self._base.read(*self._base.sources("embedding" if tied else ours, None))
            table = _first(adapter.read(path, "base weight"), adapter.read(tied_path, "base weight"), base)
            # peft shares the embedding's trainable tokens with a tied head that has none of its own.
            has_own_tokens = is_embedding or (path and "tokens" in adapter.modules[path])
            table = adapter.with_tokens(path if has_own_tokens else tied_path, table)
        return adapter.updated(path, table.T).T if is_embedding else adapter.updated(path, table)


def _first(*tensors: np.ndarray | None) -> np.ndarray:
    """Returns the first tensor that is there, in float32."""
    return next(tensor for tensor in tensors if tensor is not None).astype(np.float32, copy=False)
