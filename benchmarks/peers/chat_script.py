"""What a competent PyTorch user would write to audit chats.

python -m benchmarks.peers.chat_script MODEL CHATS OUT [oneDNN]

It sorts the chats by length, unembeds only the answers, and computes the audit's measures of each.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.onednn import with_onednn

BATCH_TOKENS = 2048
LOGIT_ROWS = 256


@torch.inference_mode()
def main(name: str, chats: str, out: str, products: str = "") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()  # type: ignore[arg-type]
    model = with_onednn(model) if products == "oneDNN" else model
    records = [json.loads(line)["messages"] for line in Path(chats).read_text(encoding="utf-8").splitlines()]
    prompts = tokenizer.apply_chat_template(
        [one[:-1] for one in records], add_generation_prompt=True, return_dict=False
    )
    rows = [torch.tensor(ids) for ids in tokenizer.apply_chat_template(records, return_dict=False)]
    waiting, results = sorted(range(len(rows)), key=lambda row: -len(rows[row])), {}
    while waiting:
        count = max(1, BATCH_TOKENS // len(rows[waiting[0]]))
        batch, waiting = waiting[:count], waiting[count:]
        # Padding stands on the right, so a causal model needs no mask, and PyTorch takes its fastest attention.
        ids = torch.nn.utils.rnn.pad_sequence([rows[row] for row in batch], batch_first=True).to(device)
        hidden = model.base_model(ids, use_cache=False).last_hidden_state
        states = torch.cat(
            [own[len(prompts[row]) - 1 : len(rows[row]) - 1] for own, row in zip(hidden, batch, strict=True)]
        )
        answers = [rows[row][len(prompts[row]) :] for row in batch]
        right, logs = [], []
        for some, targets in zip(
            states.split(LOGIT_ROWS), torch.cat(answers).to(device).split(LOGIT_ROWS), strict=True
        ):
            logits = model.get_output_embeddings()(some)
            right.append(logits.gather(1, targets[:, None])[:, 0] >= logits.amax(1))
            logs.append(-torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
        lengths = list(map(len, answers))
        for row, hits, own in zip(batch, torch.cat(right).split(lengths), torch.cat(logs).split(lengths), strict=True):
            strength = hits.flip(0).cumprod(0).sum() / len(hits)
            results[row] = [bool(hits.all()), float(hits.float().mean()), float(strength), float(own.double().sum())]
    Path(out).write_text(json.dumps([results[row] for row in range(len(rows))]), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
