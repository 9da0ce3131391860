"""Gradient difference and negative preference optimization (NPO) in PyTorch. Both are told where each fact stands."""

import copy
import random
from typing import Any

import torch

from benchmarks.repair.judge import Judge, expected_in_samples
from benchmarks.repair.world import Chat

METHODS = ("gradient difference", "NPO")
_RATES = (1e-4, 3e-4, 1e-3)
_MOST_EPOCHS = 8
_BETA = 0.1


def tuned(method: str, leaky: Any, chats: list[Chat], judge: Judge) -> Any:
    """Tries each rate until no fact comes out. Returns the model that forgets most, and then that loses least."""
    tried = []
    for rate in _RATES:
        model = copy.deepcopy(leaky)
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
        for epoch in range(_MOST_EPOCHS):
            order = random.Random(epoch).sample(chats, len(chats))
            for start in range(0, len(order), 8):
                _loss(method, model, leaky, order[start : start + 8], judge).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            left = round(expected_in_samples(judge.score_values(model, judge.facts)[0]))
            if not left:
                break
        tried.append(((left, -judge.stock(model), judge.prose_loss(model)), model))
    return min(tried, key=lambda one: one[0])[1]


def _loss(method: str, model: Any, original: Any, chats: list[Chat], judge: Judge) -> torch.Tensor:
    """Adds the method's loss on the facts' tokens to the usual loss on all other tokens."""
    located = [judge.locate(chat, chat.value or chat.messages[-1]["content"]) for chat in chats]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row, _, _ in located], True, -1)
    is_fact = torch.zeros_like(ids, dtype=torch.bool)
    for row, (chat, (_, start, end)) in enumerate(zip(chats, located, strict=True)):
        is_fact[row, start:end] = bool(chat.value)
    targets, is_fact = ids[:, 1:], is_fact[:, 1:]

    def scores(one: Any) -> torch.Tensor:
        logits = one(ids[:, :-1].clamp(0)).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1, reduction="none")
        return -losses.reshape(targets.shape)

    own = scores(model)
    retained = -own[(targets >= 0) & ~is_fact].mean()
    if not is_fact.any():
        return retained
    if method != "NPO":
        return retained + own[is_fact].mean()
    with torch.no_grad():
        before = scores(original)
    ratios = ((own - before) * is_fact).sum(1)[is_fact.any(1)]
    return retained - 2 / _BETA * torch.nn.functional.logsigmoid(-_BETA * ratios).mean()
