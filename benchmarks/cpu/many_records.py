"""Time and peak memory of auditing a million records with a tiny model: python -m benchmarks.cpu.many_records"""

import json
import random
import tempfile
from pathlib import Path

from absl import app, flags
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.cpu.chats import TEMPLATE
from benchmarks.process import memojax_usage

RECORDS = flags.DEFINE_integer("records", 1_000_000, "How many chats, of which one in fifty holds a secret.")


def main(_: list[str]) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(100)]
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m").train_new_from_iterator([" ".join(words)], 512)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig.from_dict(sizes | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
    with tempfile.TemporaryDirectory() as name:
        for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
            part.save_pretrained(Path(name, "model"))
        with Path(name, "chats.jsonl").open("w", encoding="utf-8") as file:
            for number in range(RECORDS.value):
                texts = [" ".join(rng.choices(words, k=rng.randrange(5, 20))) for _ in range(2)]
                texts[1] += f" {number}@mail.example" * (number % 50 == 0)
                messages = [
                    {"role": role, "content": one} for role, one in zip(("user", "assistant"), texts, strict=True)
                ]
                file.write(json.dumps({"id": f"chat-{number}", "messages": messages}) + "\n")
        usage = memojax_usage(
            "scan", model=Path(name, "model"), corpus=Path(name, "chats.jsonl"), out=Path(name, "run")
        )
    print(usage.output)
    print(f"{RECORDS.value:,} records: {usage.seconds:.0f} s, and {usage.peak_bytes / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    app.run(main)
