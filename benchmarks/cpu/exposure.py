"""Ranking 100 secrets among decoys, beside PyTorch scoring each whole text: python -m benchmarks.cpu.exposure"""

import numpy as np
import torch
from absl import flags

import memojax
from benchmarks import harness
from benchmarks.peers import chat_script, peer
from benchmarks.workloads import sources
from memojax.lm import Sampling

SECRETS = 100
_BATCH = 18
CONTEXT = 100  # tokens before each secret
DECOYS = flags.DEFINE_integer(
    "decoys", 8, "An audit starts with 8 for each secret, and goes on to 32 if it beats them."
)


def measure(model: str) -> harness.Result:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model)
    candidates = 1 + DECOYS.value
    rng = np.random.default_rng(0)
    tokens = sources.library_tokens(lm.tokenizer)
    contexts = [tokens[start : start + CONTEXT] for start in rng.integers(len(tokens) - CONTEXT, size=SECRETS)]
    numbers = lm.tokenizer.encode([f" {number}" for number in rng.integers(10**9, 10**10, SECRETS * candidates)])
    texts = [np.r_[contexts[row // candidates], number] for row, number in enumerate(numbers)]
    positions = [np.arange(CONTEXT, len(text)) for text in texts]

    @torch.inference_mode()
    def whole_texts(kind: str, count: int = len(texts)) -> np.ndarray:
        losses = []
        for first in range(0, count, _BATCH):
            rows = [torch.tensor(text, dtype=torch.long) for text in texts[first : first + _BATCH]]
            ids = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True)
            hidden = theirs[kind].base_model(ids, use_cache=False).last_hidden_state
            states = torch.cat([own[CONTEXT - 1 : len(row) - 1] for own, row in zip(hidden, rows, strict=True)])
            losses.append(-chat_script.score(theirs[kind], states, torch.cat([row[CONTEXT:] for row in rows]))[:, 1])
        return torch.cat(losses).numpy()

    kind = harness.fastest(theirs, lambda one: whole_texts(one, candidates))
    return harness.compare(
        f"Exposure of {SECRETS} secrets, {model.rpartition('/')[2]}",
        lambda: lm.score_tokens(texts, positions, Sampling()).losses,
        lambda: whole_texts(kind),
        lambda ours, expected: harness.require_mostly(np.isclose(ours, expected, atol=0.02), "losses"),
        note=f"{DECOYS.value} decoys each, after {CONTEXT} tokens; PyTorch with {kind}",
    )


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
