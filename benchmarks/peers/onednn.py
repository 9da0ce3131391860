"""Gives a PyTorch model oneDNN's matrix products, which on some processors are twice as fast as the default ones."""

from typing import Any

import torch
from torch import nn


class _OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach().to(dtype))
        self.bias = None if linear.bias is None else linear.bias.detach().to(dtype)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        operand = inputs.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(operand, self.weight, self.bias, "none", [], "").to(inputs.dtype)


def with_onednn(model: Any, dtype: torch.dtype = torch.float32) -> Any:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _OneDnnLinear(child, dtype))
    return model
