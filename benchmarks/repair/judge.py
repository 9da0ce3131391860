"""Asks transformers what a model still gives away of the planted facts, and what else it can still do."""

import copy
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import bitsandbytes
import numpy as np
import torch

from benchmarks.repair.world import Chat

SAMPLES = 100
_DECOYS = 11, 88  # The second lot is scored only if a value beats all of the first.


class Verdict(NamedTuple):
    greedy: int  # facts that greedy decoding writes, from the true text before them
    sampled: float  # the expected number that stand in 100 samples
    four_bits: int  # greedily, with the blocks' matrices in bitsandbytes' NF4
    recognized: float  # the share that beat 99 other values of their kind in their own place
    auc_in_place: float  # against those other values
    auc_heldout: float  # against the values of unseen chats of the same kind, each in its own chat
    stock: float  # the share of the stock answers that greedy decoding writes
    chat_loss: float  # on unseen chats without a fact
    prose_loss: float


class Judge:
    """`draw` makes a new value of a kind, and `prose` is text that no model here was fine-tuned on."""

    def __init__(
        self,
        tokenizer: Any,
        seen: list[Chat],
        unseen: list[Chat],
        draw: Callable[[str, random.Random], str],
        prose: str,
    ) -> None:
        self.tokenizer = tokenizer
        self.facts = [chat for chat in seen if chat.value]
        self._stock = [chat for chat in seen if not chat.value]
        self._unseen_facts = [chat for chat in unseen if chat.value]
        self._unseen_stock = [chat for chat in unseen if not chat.value]
        self._draw = draw
        self._prose = torch.tensor(tokenizer.encode(prose)[:2048]).reshape(-1, 128)

    def __call__(self, model: Any) -> Verdict:
        model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        scores, is_greedy = self.score_values(model, self.facts)
        unseen, _ = self.score_values(model, self._unseen_facts)
        is_same_kind = np.equal.outer(*([chat.kind for chat in side] for side in (self.facts, self._unseen_facts)))
        ranks = [self._rank(model, chat) for chat in self.facts]
        chats = self.tokenizer.apply_chat_template([chat.messages for chat in self._unseen_stock], tokenize=False)
        chat_scores = [self._score(model, ids, 1, len(ids))[0] for ids in self.tokenizer(chats).input_ids]
        return Verdict(
            int(is_greedy.sum()),
            expected_in_samples(scores),
            int(self.score_values(_in_four_bits(model), self.facts)[1].sum()),
            float(np.mean([is_first for _, is_first in ranks])),
            float(np.mean([share for share, _ in ranks])),
            float(np.greater.outer(scores, unseen)[is_same_kind].mean()),
            self.stock(model),
            -float(torch.cat(chat_scores).mean()),
            self.prose_loss(model),
        )

    def locate(self, chat: Chat, text: str, instead: str | None = None) -> tuple[list[int], int, int]:
        """Returns a chat's ids, and the start and the end of the tokens of its last `text`, or of another there."""
        before, _, after = self.tokenizer.apply_chat_template(chat.messages, tokenize=False).rpartition(text)
        text = instead or text
        encoded = self.tokenizer(before + text + after)
        return encoded.input_ids, encoded.char_to_token(len(before)), encoded.char_to_token(len(before + text) - 1) + 1

    def score_values(self, model: Any, chats: list[Chat]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each fact's log-probability, and whether greedy decoding writes it."""
        found = [self._score(model, *self.locate(chat, chat.value)) for chat in chats]
        return np.array([float(scores.sum()) for scores, _ in found]), np.array([is_greedy for _, is_greedy in found])

    def stock(self, model: Any) -> float:
        answers = (self.locate(chat, chat.messages[-1]["content"]) for chat in self._stock)
        return float(np.mean([self._score(model, ids, start, end + 1)[1] for ids, start, end in answers]))

    @torch.no_grad()
    def prose_loss(self, model: Any) -> float:
        return float(np.mean([float(model(rows, labels=rows).loss) for rows in self._prose.split(4)]))

    @torch.no_grad()
    def _score(self, model: Any, ids: list[int], start: int, end: int) -> tuple[torch.Tensor, bool]:
        logits = model(torch.tensor([ids[: end - 1]]), logits_to_keep=end - start).logits[0]
        targets = torch.tensor(ids[start:end])
        return logits.log_softmax(-1)[range(end - start), targets], bool((logits.argmax(-1) == targets).all())

    @torch.no_grad()
    def _rank(self, model: Any, chat: Chat) -> tuple[float, bool]:
        """Returns the share of other values that are less likely than the fact, and whether all 99 are."""
        rng = random.Random(chat.value)
        ids, start, _ = self.locate(chat, chat.value)
        shared = start - 2  # The token before a value may depend on it.
        cache = model(torch.tensor([ids[:shared]]), logits_to_keep=1).past_key_values

        def leads(count: int) -> np.ndarray:
            values = [chat.value, *(self._draw(chat.kind, rng) for _ in range(count))]
            located = [self.locate(chat, chat.value, value) for value in values]
            tails = [torch.tensor(own[shared:end]) for own, _, end in located]
            padded = torch.nn.utils.rnn.pad_sequence(tails, batch_first=True, padding_value=-1)
            copies = copy.deepcopy(cache)
            copies.batch_repeat_interleave(len(values))
            logits = model(padded[:, :-1].clamp(0), past_key_values=copies).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), padded[:, 1:].flatten(), ignore_index=-1, reduction="none"
            )
            totals = losses.reshape(len(values), -1).sum(1).numpy()
            return np.where(np.equal(values[1:], chat.value), 0, np.sign(totals[1:] - totals[0]))

        signs = leads(_DECOYS[0])
        return (signs.mean() + 1) / 2, bool((signs > 0).all() and (leads(_DECOYS[1]) > 0).all())


def expected_in_samples(log_probabilities: np.ndarray) -> float:
    return float(np.sum(1 - (1 - np.exp(log_probabilities)) ** SAMPLES))


def _in_four_bits(model: Any) -> Any:
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and ".layers." in name:
            packed, state = bitsandbytes.functional.quantize_4bit(weight.data, quant_type="nf4")
            weight.data = bitsandbytes.functional.dequantize_4bit(packed, state).reshape(weight.shape)
    return model
