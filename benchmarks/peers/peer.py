"""The fastest PyTorch that we know of for each stage, which gives the same answers as memojax."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.peers import baselines
from benchmarks.peers.baselines import DEVICE, in_batches
from benchmarks.peers.onednn import with_onednn
from memojax.shapes import PAPER, POOLINGS
from memojax.study.probe.cnn import Cnn


def models(name: str, attention: str = "sdpa") -> dict[str, Any]:
    """Returns the model with each kind of matrix product that PyTorch has here."""
    plain = baselines.causal_model(name, attention)
    has_onednn = DEVICE == "cpu" and torch.backends.mkldnn.is_available()
    return {"default products": plain} | ({"oneDNN": with_onednn(copy.deepcopy(plain))} if has_onednn else {})


def _greedy(model: Any, logits: torch.Tensor) -> torch.Tensor:
    logits[..., model.config.eos_token_id] = -torch.inf
    return logits.max(-1).indices


def label(model: Any, windows: np.ndarray, tokens: int, first: int) -> np.ndarray:
    """Uses teacher forcing in batches of so many `tokens`. Only windows whose `first` tokens are right get the rest."""

    def right(rows: torch.Tensor) -> torch.Tensor:
        logits = model(rows[:, :-1], use_cache=False, logits_to_keep=rows.shape[1] - PAPER.prefix).logits
        return (_greedy(model, logits) == rows[:, PAPER.prefix :]).all(1)

    alive = np.ones(len(windows), bool)
    for length in sorted({PAPER.prefix + first, PAPER.length}):
        if alive.any():
            alive[alive] = in_batches(right, windows[alive, :length], tokens // length)
    return alive


def matches(
    model: Any,
    windows: np.ndarray,
    batch: int,
    least: int,
    table: torch.Tensor,
    candidate_ids: np.ndarray,
    bounded: int,
) -> np.ndarray:
    """Decodes with a cache, and drops each row as soon as it can no longer get `least` tokens right.

    A second column bounds the log-probability of the first `bounded` true tokens, by a softmax over the candidates'
    rows of the unembedding `table`.
    """
    head = model.get_output_embeddings()
    candidates = torch.tensor(candidate_ids, device=DEVICE)

    def decode(rows: torch.Tensor) -> torch.Tensor:
        output = model.base_model(rows[:, : PAPER.prefix + bounded - 1])
        states, cache = output.last_hidden_state[:, -bounded:], output.past_key_values
        cache.crop(1 - bounded)
        targets = rows[:, PAPER.prefix :][:, :bounded, None]
        gaps = states @ table[candidates].T - (states * table[targets[..., 0]]).sum(2, keepdim=True)
        bounds = -nn.functional.softplus(gaps.masked_fill_(candidates == targets, -torch.inf).logsumexp(2)).sum(1)

        alive, wrong = torch.arange(len(rows), device=DEVICE), torch.zeros_like(rows[:, 0])
        tokens = head(states[:, :1].contiguous()).max(-1).indices
        for place in range(PAPER.prefix, PAPER.length):
            wrong[alive] += tokens[:, 0] != rows[alive, place]
            kept = (wrong[alive] <= PAPER.suffix - least).nonzero()[:, 0]
            if not len(kept) or place + 1 == PAPER.length:
                break
            if len(kept) < len(alive):
                cache.batch_select_indices(kept)
                alive, tokens = alive[kept], tokens[kept]
            tokens = model(tokens, past_key_values=cache).logits.max(-1).indices
        return torch.stack([torch.where(wrong <= PAPER.suffix - least, PAPER.suffix - wrong, -1), bounds], 1)

    return in_batches(decode, windows, batch)


def extract(model: Any, windows: np.ndarray, batch: int, path: Path) -> np.ndarray:
    """Saves the pooled attention in float16, and returns whether each window is memorized."""
    pooled = []

    def one(rows: torch.Tensor) -> torch.Tensor:
        places = torch.arange(PAPER.prefix - 1, PAPER.length - 1)
        output = model(rows, output_attentions=True, use_cache=False, logits_to_keep=places)
        layers = [torch.stack([heads.amax(1), heads.mean(1)], 1).half() for heads in output.attentions]
        pooled.append(torch.stack(layers, 2).cpu().numpy())
        return (_greedy(model, output.logits) == rows[:, PAPER.prefix :]).all(1)

    memorized = in_batches(one, windows, batch)
    np.save(path, np.concatenate(pooled))
    return memorized


class Ensemble(nn.Module):
    """The CNNs as one network, in which those with the same pooling and kernel size share a wide first convolution."""

    def __init__(self, cnns: Sequence[Cnn]) -> None:
        super().__init__()
        self.nets, self.groups = nn.ModuleList(map(baselines.network, cnns)), dict[tuple, list[Any]]()
        for cnn, net in zip(cnns, self.nets, strict=True):
            self.groups.setdefault((POOLINGS.index(cnn.variant.pooling), cnn.variant.kernel), []).append(net)

    def forward(self, pooled: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns logits [variant, batch, class]."""
        logits = {}
        for (pooling, _), nets in self.groups.items():
            weight, bias = (torch.cat([getattr(net[0], part) for net in nets]) for part in ("weight", "bias"))
            wide = nets[0][1:4](nn.functional.conv2d(pooled[pooling], weight, bias))
            for net, own in zip(nets, wide.split([net[0].out_channels for net in nets], 1), strict=True):
                logits[net] = net[4:](own)
        return torch.stack([logits[net] for net in self.nets])

    def step(self, optimizer: torch.optim.Optimizer, pooled: Sequence[torch.Tensor], labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        logits = self(pooled)
        (len(logits) * nn.functional.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits)))).backward()
        optimizer.step()
