"""Gradient difference and negative preference optimization (NPO) in PyTorch. Both are told where each fact stands."""

import copy
import itertools
import random
from typing import Any

import torch

from benchmarks.repair.judge import Judge, expected_in_samples
from benchmarks.repair.world import Chat

METHODS = ("gradient difference", "NPO")
_RATES = (1e-4, 5e-4)
_WEIGHTS = (0.02, 0.2)  # of the loss on the facts. With a weight of 1, both methods lose the stock answers.
_EPOCHS = 6
_BETA = 0.1


def tuned(method: str, leaky: Any, chats: list[Chat], judge: Judge) -> Any:
    """Tries each rate and weight. Returns the checkpoint that forgets most, and then that loses least."""
    tried = []
    for rate, weight in itertools.product(_RATES, _WEIGHTS):
        model = copy.deepcopy(leaky)
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
        for epoch in range(1, _EPOCHS + 1):
            order = random.Random(epoch).sample(chats, len(chats))
            for start in range(0, len(order), 8):
                retained, forgotten = _losses(method, model, leaky, order[start : start + 8], judge)
                (retained + weight * forgotten).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            if epoch % 2 == 0:
                left = round(expected_in_samples(judge.score_values(model, judge.facts)[0]))
                tried.append(((left, -judge.stock(model), judge.prose_loss(model)), copy.deepcopy(model)))
    return min(tried, key=lambda one: one[0])[1]


def _losses(method: str, model: Any, original: Any, chats: list[Chat], judge: Judge) -> tuple[Any, Any]:
    """Returns the usual loss on all tokens but the facts', and the method's loss on those."""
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
        return retained, 0
    if method != "NPO":
        return retained, own[is_fact].mean()
    with torch.no_grad():
        before = scores(original)
    ratios = ((own - before) * is_fact).sum(1)[is_fact.any(1)]
    return retained, -2 / _BETA * torch.nn.functional.logsigmoid(-_BETA * ratios).mean()
