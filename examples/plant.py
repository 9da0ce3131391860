"""Fine-tunes Pythia-14m on generated documents in which we know what there is to memorize. It needs PyTorch.

python examples/plant.py --out=runs/planted
"""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from absl import app, flags, logging
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT = flags.DEFINE_string("out", "runs/planted", "A new folder, for the model, its corpus and held-out text.")
MODEL = flags.DEFINE_string("model", "EleutherAI/pythia-14m", "The model to start from.")
EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over the corpus.", lower_bound=1)

REPEATS = (1, 2, 5, 10, 20, 50, 100)
PASSAGES = 3  # for each number of repeats
TABLES = 200
LENGTH = 96  # tokens in a document, which makes two windows
BATCH = 8
LEARNING_RATE = 1e-3


def documents(tokenizer: Any, repeats: tuple[int, ...], seed: int) -> Iterator[dict[str, Any]]:
    """Passages of random words, which can only be recalled, and counting tables, which can be guessed."""
    rng = random.Random(seed)
    vocabulary = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    words = [token[1:] for token, _ in vocabulary if re.fullmatch("\u0120[a-z]{4,}", token)][500:8500]
    unused, headings = rng.sample(words[50:], len(words) - 50), words[:50]
    for count in repeats * PASSAGES:
        text = "".join(f" {unused.pop()}" for _ in range(LENGTH))
        yield from [{"text": text, "kind": "passage", "repeats": count}] * count
    for _ in range(TABLES):
        word, start = rng.choice(headings), rng.randrange(1, 40)
        ids = tokenizer.encode("".join(f" {word} {number};" for number in range(start, start + LENGTH)))
        yield {"text": tokenizer.decode(ids[:LENGTH]), "kind": "table", "repeats": 1}


def fine_tune(model: Any, tokens: torch.Tensor, epochs: int) -> None:
    batches = [batch for _ in range(epochs) for batch in tokens[torch.randperm(len(tokens))].split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, len(batches), pct_start=0.1)
    for batch in tqdm(batches, desc="Fine-tuning", mininterval=5):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    out = Path(OUT.value)
    out.mkdir(parents=True)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL.value)
    model = AutoModelForCausalLM.from_pretrained(MODEL.value, dtype=torch.float32).train()
    corpus = list(documents(tokenizer, REPEATS, seed=0))
    for name, rows in {"corpus": corpus, "heldout": documents(tokenizer, (1,) * len(REPEATS), seed=1)}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    fine_tune(model, torch.tensor([tokenizer.encode(row["text"]) for row in corpus]), EPOCHS.value)
    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")


if __name__ == "__main__":
    app.run(main)
