"""What a competent PyTorch user would write to audit chats.

python -m benchmarks.peers.chat_script CHATS OUT PRODUCTS plain|cached MODEL [REFERENCE]

It sorts the chats by length, and gives each token the two scores that the audit's rule needs: whether it is the greedy
one, and its log-probability. What all chats start with is scored once, and if it is `cached` also read once.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.peers.onednn import with_onednn

BATCH_TOKENS = 2048
LOGIT_ROWS = 256
ONEDNN_TYPES = {"oneDNN": torch.float32, "bfloat16": torch.bfloat16}


def score(model: Any, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns for each target whether it is the greedy token, and its log-probability."""
    parts = []
    for some, own in zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
        logits = model.get_output_embeddings()(some)
        chosen, peak = logits.gather(1, own[:, None]), logits.amax(1, keepdim=True)
        mass = logits.sub_(peak).exp_().sum(1, keepdim=True)
        parts.append(torch.hstack([chosen >= peak, chosen - peak - mass.log()]))
    return torch.cat(parts)


def score_texts(model: Any, rows: list[list[int]], caches: bool) -> list[torch.Tensor]:
    """Returns the scores of each text's tokens but the first."""
    columns = zip(*(row[:-1] for row in rows), strict=False)
    common = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    shared = len(common) - 1  # The last of them predicts a token that differs.
    start = model.base_model(torch.tensor([common[:-1]], device=model.device), use_cache=True) if shared > 0 else None
    of_start = (
        [score(model, start.last_hidden_state[0], torch.tensor(common[1:], device=model.device))] if start else []
    )
    shared = max(shared, 0)
    skipped = shared if caches else 0
    waiting, scores = sorted(range(len(rows)), key=lambda row: -len(rows[row])), {}
    while waiting:
        count = max(1, BATCH_TOKENS // (len(rows[waiting[0]]) - skipped))
        batch, waiting = waiting[:count], waiting[count:]
        texts = [torch.tensor(rows[row][skipped:], device=model.device) for row in batch]
        cache = None
        if start and caches:
            layers = start.past_key_values.layers
            shape = len(batch), -1, -1, -1
            cache = DynamicCache([(one.keys.expand(shape), one.values.expand(shape)) for one in layers])
        # Padding stands on the right, so a causal model needs no mask, and PyTorch takes its fastest attention.
        ids = torch.nn.utils.rnn.pad_sequence([text[:-1] for text in texts], batch_first=True)
        hidden = model.base_model(ids, past_key_values=cache, use_cache=False).last_hidden_state
        states = [own[shared - skipped : len(text) - 1] for own, text in zip(hidden, texts, strict=True)]
        found = score(model, torch.cat(states), torch.cat([text[shared - skipped + 1 :] for text in texts]))
        for row, own in zip(batch, found.split(list(map(len, states))), strict=True):
            scores[row] = torch.cat([*of_start, own])
    return [scores[row] for row in range(len(rows))]


def load(name: str, products: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return with_onednn(model, ONEDNN_TYPES[products]) if products in ONEDNN_TYPES else model


@torch.inference_mode()
def main(chats: str, out: str, products: str, kind: str, *names: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(names[0])
    records = [json.loads(line)["messages"] for line in Path(chats).read_text(encoding="utf-8").splitlines()]
    questions = [one[:-1] for one in records]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, return_dict=False)
    rows = tokenizer.apply_chat_template(records, return_dict=False)
    by_model = [score_texts(load(name, products), rows, kind == "cached") for name in names]
    results = []
    for prompt, scores in zip(prompts, by_model[0], strict=True):
        hits, logs = scores[len(prompt) - 1 :].T
        results.append([bool(hits[:-1].all()), float(logs.double().sum())])
    Path(out).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
