"""Plain PyTorch, as the papers' authors use it. It is the parity tests' oracle, and `peer` builds on it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from memojax.shapes import PAPER
from memojax.study.probe.cnn import Cnn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE)


def network(cnn: Cnn) -> nn.Sequential:
    """The paper's CNN, with the weights of ours."""
    layers: list[nn.Module] = []
    for conv in (cnn.conv1, cnn.conv2):
        side, _, inputs, outputs = conv.kernel[...].shape
        layers += [_with_weights(nn.Conv2d(inputs, outputs, side), conv, (3, 2, 0, 1))]
        layers += [nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)]
    layers.append(_FlattenChannelsLast())
    for dense in (cnn.dense1, cnn.dense2):
        inputs, outputs = dense.kernel[...].shape
        layers += [_with_weights(nn.Linear(inputs, outputs), dense, (1, 0)), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers[:-2]).to(DEVICE)


class _FlattenChannelsLast(nn.Module):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _with_weights(module: nn.Module, ours: Any, order: tuple[int, ...]) -> nn.Module:
    module.load_state_dict({"weight": tensor(ours.kernel[...]).permute(order), "bias": tensor(ours.bias[...])})
    return module


def adamw(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(net.parameters(), lr=1e-3, weight_decay=0.1, fused=True)


def train_step(net: nn.Module, optimizer: torch.optim.Optimizer, maps: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(maps), labels).backward()
    optimizer.step()


def pool_heads(attention: torch.Tensor, pooling: str, ties: bool = False) -> torch.Tensor:
    """`ties` asks for the form of max whose gradient goes to one head."""
    return attention.mean(2) if pooling == "mean" else attention.max(2).values if ties else attention.amax(2)


def guide(net: nn.Module) -> nn.Module:
    """Guided backpropagation, by hooks on the ReLU modules."""
    for module in net.modules():
        if isinstance(module, nn.ReLU):
            module.register_full_backward_hook(lambda _, inputs, __: (inputs[0].clamp(min=0),))
    return net


def per_head_delta(
    nets: Sequence[tuple[str, nn.Module]], attention: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """The sum over each class's windows of the mean over the CNNs, given as (pooling, guided network)."""
    attention = attention.detach().requires_grad_()
    total = torch.zeros_like(attention[:, :, 0].detach())
    for pooling, net in nets:
        logits = net(pool_heads(attention, pooling, ties=True))
        classes = logits.shape[1]
        contrast = torch.zeros_like(attention.detach())
        for index in range(classes):
            (gradient,) = torch.autograd.grad(logits[:, index].sum(), attention, retain_graph=True)
            contrast.addcmul_(gradient, torch.where(labels == index, 1, -1 / (classes - 1)).view(-1, 1, 1, 1, 1))
        peak = contrast.clamp_(min=0).amax((1, 2, 3, 4)).clamp(min=1e-30)
        total += contrast.mul_(attention.detach()).amax(2) / peak.view(-1, 1, 1, 1)
    return torch.einsum("bc,blyx->clyx", nn.functional.one_hot(labels, classes).to(total.dtype), total) / len(nets)


def causal_model(name: str | Path, attention: str | None = None) -> Any:
    """By default transformers takes the fastest attention that the family has."""
    return (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=attention).to(DEVICE).eval()
    )


def in_batches(function: Callable[[torch.Tensor], torch.Tensor], rows: np.ndarray, batch: int) -> np.ndarray:
    with torch.inference_mode():
        return torch.cat([function(part) for part in tensor(rows.astype(np.int64)).split(batch)]).cpu().numpy()


def generate(model: Any, windows: np.ndarray, batch: int) -> np.ndarray:
    """The greedy suffixes. `min_new_tokens` bars end-of-text."""

    def one(prefixes: torch.Tensor) -> torch.Tensor:
        lengths = {"min_new_tokens": PAPER.suffix, "max_new_tokens": PAPER.suffix}
        return model.generate(prefixes, attention_mask=torch.ones_like(prefixes), do_sample=False, **lengths)[
            :, PAPER.prefix :
        ]

    return in_batches(one, windows[:, : PAPER.prefix], batch)


def extract(model: Any, windows: np.ndarray, path: Path, batch: int) -> np.ndarray:
    """Writes every head's attention to HDF5 in float16, and gives whether each window is memorized."""
    import h5py  # benchmarks.gpu runs without it.

    config = model.config
    with h5py.File(path, "w") as file:
        shape = (len(windows), config.num_hidden_layers, config.num_attention_heads, 64, 64)
        maps, written = file.create_dataset("attention", shape, np.float16), 0

        def one(tokens: torch.Tensor) -> torch.Tensor:
            nonlocal written
            output = model(tokens, output_attentions=True, use_cache=False, logits_to_keep=PAPER.suffix + 1)
            maps[written : written + len(tokens)] = torch.stack(output.attentions, 1).half().cpu().numpy()
            written += len(tokens)
            output.logits[..., config.eos_token_id] = -torch.inf
            return (output.logits[:, :-1].argmax(-1) == tokens[:, PAPER.prefix :]).all(1)

        return in_batches(one, windows, batch)


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
