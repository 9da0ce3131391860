"""The whole `scan` command on chats, beside a PyTorch script with the same measures: python -m benchmarks.cpu.chats"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from transformers import AutoModelForCausalLM, AutoTokenizer

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.process import memojax_usage
from benchmarks.workloads import sources

CHATS = flags.DEFINE_integer("chats", 2000, "How many chats, whose lengths are log-uniform from 20 to 1,000 tokens.")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
MEASURES = ("verbatim", "exact_memorization", "extraction_strength", "log_probability")


def write_chat_model(folder: Path) -> Any:
    """Saves the model with a chat template, and returns its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(harness.MODEL.value)
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, AutoModelForCausalLM.from_pretrained(harness.MODEL.value)):
        part.save_pretrained(folder)
    return tokenizer


def write_chats(path: Path, tokenizer: Any, count: int, seed: int) -> None:
    """A prompt takes a fifth to four fifths of its chat. The text is the standard library's, without its secrets."""
    rng, text = np.random.default_rng(seed), "".join(file.read_text() for file in sources.library_files()[-30:])
    ids = tokenizer.encode(text.replace("@", " at "))
    with path.open("w", encoding="utf-8") as file:
        for length in np.exp(rng.uniform(np.log(20), np.log(1000), count)).astype(int) - 8:
            start = rng.integers(len(ids) - length)
            parts = np.split(ids[start : start + length], [int(length * rng.uniform(0.2, 0.8))])
            texts = [tokenizer.decode(part).strip() or "." for part in parts]
            messages = [{"role": role, "content": one} for role, one in zip(("user", "assistant"), texts, strict=True)]
            file.write(json.dumps({"messages": messages}) + "\n")


def _fastest_products(name: str) -> str:
    models, rows = peer.models(name), np.ones((16, 64), int)
    return harness.fastest(models, lambda kind: peer.label(models[kind], rows, 1024, 32))


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        model, chats, theirs = (Path(name, part) for part in ("model", "chats.jsonl", "theirs.json"))
        write_chats(chats, write_chat_model(model), CHATS.value, seed=0)
        products = _fastest_products(str(model))
        usage = memojax_usage("scan", model=model, corpus=chats, out=Path(name, "run"))
        script = [sys.executable, "-m", "benchmarks.peers.chat_script", str(model), str(chats), str(theirs), products]
        seconds = harness.seconds(lambda: subprocess.run(script, check=True, capture_output=True) and None)
        answers = memojax.open_run(Path(name, "run")).audit(table="answers")
        ours, expected = np.column_stack([answers[one] for one in MEASURES]), np.array(json.loads(theirs.read_text()))
    harness.require_mostly(
        (ours[:, 0] == expected[:, 0]) & np.isclose(ours[:, 3], expected[:, 3], 1e-2, 1e-2), "answers"
    )
    print(f"{len(ours):,} chats, with {sum(answers['tokens'].to_pylist()):,} tokens in their answers")
    print(
        f"memojax: {usage.seconds:.1f} s and {usage.peak_bytes / 1e9:.2f} GB; PyTorch with {products}: {seconds:.1f} s"
    )
    print(f"ratio: {seconds / usage.seconds:.2f}")


if __name__ == "__main__":
    app.run(main, [*sys.argv[:1], "--verbosity=-1", *sys.argv[1:]])
