"""The fastest Delta that we know of in PyTorch. It gives `baselines.per_head_delta` from pooled attention.

Its convolutions go back directly, since oneDNN's are faster than a Fourier transform in PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_BAND = 20


def _causal_convolution(conv: Any, maps: Tensor) -> Tensor:
    """Convolves in bands of rows, each of which ends where the kernel leaves the diagonal."""
    margin = conv.kernel_size[0] - 1
    side = maps.shape[-1] - margin
    outputs = maps.new_empty(len(maps), side, side, conv.out_channels).permute(0, 3, 1, 2)
    for top in range(0, side, _BAND):
        bottom = top + _BAND
        outputs[:, :, top:bottom, : bottom + margin] = conv(maps[:, :, top : bottom + margin, : bottom + 2 * margin])
        outputs[:, :, top:bottom, bottom + margin :] = conv.bias[:, None, None]
    return outputs


def _contrast(net: Any, maps: Tensor, labels: Tensor) -> Tensor:
    """Goes back by hand, with the classes summed before the first pool. Each ReLU comes after its pool."""
    conv1, conv2, dense1, dense2 = (module for module in net if hasattr(module, "weight"))
    first = _causal_convolution(conv1, maps)
    hidden, first_winners = functional.max_pool2d(first, 2, return_indices=True)
    second = conv2(hidden.relu_())
    pooled, second_winners = functional.max_pool2d(second, 2, return_indices=True)
    features = pooled.relu_().permute(0, 2, 3, 1)
    active = dense1(features.flatten(1)) > 0

    classes = dense2.out_features
    total = torch.zeros_like(hidden)
    for index in range(classes):
        gradient = ((dense2.weight[index].relu() * active) @ dense1.weight).view(features.shape)
        gradient = (gradient.relu_() * features.sign()).permute(0, 3, 1, 2)
        gradient = functional.max_unpool2d(gradient, second_winners, (2, 2), output_size=second.shape)
        weights = torch.where(labels == index, 1, -1 / (classes - 1)).view(-1, 1, 1, 1)
        total.addcmul_(functional.conv_transpose2d(gradient, conv2.weight).relu_(), weights)
    gradient = functional.max_unpool2d(total.mul_(hidden.sign()), first_winners, (2, 2), output_size=first.shape)
    return functional.conv_transpose2d(gradient, conv1.weight)


@torch.inference_mode()
def delta(nets: Sequence[tuple[int, Any]], pooled: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Returns the sum over each class's windows of the mean over the CNNs, which come as (pooling, network)."""
    total = torch.zeros_like(pooled[0])
    for pooling, net in nets:
        values = _contrast(net, pooled[pooling], labels).relu_()
        total.addcdiv_(values, values.amax((1, 2, 3), keepdim=True).clamp(min=1e-30))
    members = functional.one_hot(labels, nets[0][1][-1].out_features).to(total.dtype)
    return torch.einsum("bc,blyx->clyx", members, total.mul_(pooled[0])) / len(nets)
