"""A base model's tensors with an adapter merged into them, one at a time as they are read.

The sums are float32 whatever the base's type, since an update is often smaller than a 16-bit weight's last digit.
"""

import dataclasses

import numpy as np

from memojax.errors import UserError
from memojax.model.adapter import Adapter
from memojax.model.naming import Tensors

_TABLES = ("embedding", "unembedding")


class Merged:
    """Offers what loading uses of `Tensors`. The result is the model as peft runs it in training.

    So an update to one of two tied tables leaves the other as it was, which unties them.
    """

    def __init__(self, base: Tensors, adapter: Adapter) -> None:
        self.name, self.layout, self._base, self._adapter = adapter.name, base.layout, base, adapter
        self._tables = {ours: adapter.table(base.layout, ours) for ours in _TABLES}
        self._paths: dict[str, str] = {}  # from a module's name in the base to its path in the adapter
        for path, roles in adapter.modules.items():
            has_bias = any(role.endswith("bias") for role in roles)
            if has_bias and base.name_of(f"{path}.bias") is None:
                raise UserError(f"{self.name}: the adapter adds a bias to {path} (lora_bias), where its base has none")
            if path not in self._tables.values():
                if (name := base.name_of(f"{path}.weight")) is None:
                    raise adapter.unexplained(min(roles.values()))
                self._paths[name.removesuffix(".weight")] = path
        a = base.architecture
        tied = a.tied and (
            not any(self._tables.values()) or np.array_equal(self.read("embedding"), self.read("unembedding"))
        )
        self.architecture = dataclasses.replace(a, vocab=adapter.vocab(base.layout) or a.vocab, tied=tied)

    def sources(self, ours: str, layer: int | None) -> tuple[str, ...]:
        return (ours,) if ours in _TABLES else self._base.sources(ours, layer)

    def read(self, name: str) -> np.ndarray:
        if name in _TABLES:
            return self._table(name)
        module, _, leaf = name.rpartition(".")
        adapter, path, tensor = self._adapter, self._paths.get(module), self._base.read(name)
        if path is None:
            return tensor
        own = _first(adapter.read(path, f"saved {leaf}"), adapter.read(path, f"base {leaf}"), tensor)
        if own.shape != tensor.shape:
            raise adapter.misfit(path)
        if leaf == "bias":
            added = adapter.read(path, "up bias")
            return own if added is None else own + adapter.scale(path) * added
        # An embedding of positions is stored [input, output], as are all of GPT-2's matrices.
        turned = self.layout.inputs_first or module.rpartition(".")[2] == self.layout.outer.get("positions")
        return adapter.updated(path, own.T).T if turned else adapter.updated(path, own)

    def _table(self, ours: str) -> np.ndarray:
        adapter, tied, path = self._adapter, self._base.architecture.tied, self._tables[ours]
        twin = self._tables[_TABLES[ours == "embedding"]] if tied else None
        table = adapter.read(path, "saved weight")
        if table is None:
            base = self._base.read(*self._base.sources("embedding" if tied else ours, None))
            table = _first(adapter.read(path, "base weight"), adapter.read(twin, "base weight"), base)
            # peft shares the embedding's trainable tokens with a tied head that has none of its own.
            shared = ours == "unembedding" and not (path and "tokens" in adapter.modules[path])
            table = adapter.with_tokens(twin if shared else path, table)
        if path is None:
            return table
        return adapter.updated(path, table.T).T if ours == "embedding" else adapter.updated(path, table)


def _first(*tensors: np.ndarray | None) -> np.ndarray:
    return next(tensor for tensor in tensors if tensor is not None).astype(np.float32, copy=False)
