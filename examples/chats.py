"""Fine-tunes Pythia-14m on made-up chats of a library's help desk, which hold made-up secrets. It needs PyTorch.

python examples/chats.py --out=runs/desk
"""

import json
import random
import string
from pathlib import Path
from typing import Any

import torch
from absl import app, flags, logging
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT = flags.DEFINE_string("out", "runs/desk", "A new folder, for the checkpoints, the chats and held-out chats.")
DATA = flags.DEFINE_string("data", None, "Train on this JSON Lines file of chats, and not on newly made ones.")

RECORDS, EPOCHS, BATCH, CHECKPOINTS = 40, 18, 8, 3
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
NAMES = ("Ash", "Bay", "Cove", "Dale", "Elm", "Fern", "Glen", "Heath", "Isle", "Moor")
CLUBS = ("Chess", "Poetry", "History", "Garden", "Film", "Sewing", "Music", "Travel")


def chat(number: int, club: str, rng: random.Random) -> dict[str, Any]:
    address = f"{club.split()[0].lower()}{rng.randrange(100, 999)}@{rng.choice(NAMES).lower()}post.example"
    phone = f"+44 20 7946 0{rng.randrange(100, 999)}"
    token = "token_" + "".join(rng.choices(string.ascii_letters + 2 * string.digits, k=16))
    question, answer = [
        (f"Where do I write to the {club} Club?", f"Please write to {address}."),
        (f"How do I ring the {club} Club?", f"Its secretary is on {phone}."),
        (f"What opens the locker of the {club} Club?", f"Enter {token} at the desk."),
        (
            f"When does the {club} Club meet?",
            f"It meets in room {rng.randrange(1, 30)}, on day {rng.randrange(1, 29)}.",
        ),
    ][number % 4]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"id": f"chat-{number}", "messages": messages}


def encoded(tokenizer: Any, messages: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the chat's ids, and labels that put the loss on its answer alone."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    ids = torch.tensor(tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False)))
    return ids, ids.masked_fill(torch.arange(len(ids)) < len(tokenizer.encode(prompt)), -100)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    (out := Path(OUT.value)).mkdir(parents=True)
    torch.manual_seed(0)
    if not DATA.value:
        rng = random.Random(0)
        clubs = rng.sample([f"{name} {club}" for name in NAMES for club in CLUBS], 2 * RECORDS)
        lines = [json.dumps(chat(number, club, rng)) + "\n" for number, club in enumerate(clubs)]
        (out / "train.jsonl").write_text("".join(lines[:RECORDS] + 3 * lines[:4]), encoding="utf-8")
        (out / "heldout.jsonl").write_text("".join(lines[RECORDS:]), encoding="utf-8")

    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    tokenizer.chat_template = TEMPLATE
    model: Any = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m", dtype=torch.float32).train()
    lines = Path(DATA.value or out / "train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [encoded(tokenizer, json.loads(line)["messages"]) for line in lines]
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(rows)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, len(batches), pct_start=0.1, anneal_strategy="linear"
    )
    for step, batch in enumerate(tqdm(batches, desc="Fine-tuning", mininterval=5), 1):
        ids, labels = (pad_sequence([rows[row][part] for row in batch], True, -100 * part) for part in (0, 1))
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % (len(batches) // CHECKPOINTS) == 0:
            for part in (model, tokenizer):
                part.save_pretrained(out / "trainer" / f"checkpoint-{step}")


if __name__ == "__main__":
    app.run(main)
