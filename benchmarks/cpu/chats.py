"""The whole `scan` command on chats, beside PyTorch scripts with the same measures.

python -m benchmarks.cpu.chats [--system_prompt=300] [--model=HuggingFaceTB/SmolLM2-135M-Instruct]

A first, untimed scan of other chats fills the cache of compiled programs.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from absl import flags
from transformers import AutoModelForCausalLM, AutoTokenizer

import memojax
from benchmarks import harness
from benchmarks.peers import peer
from benchmarks.process import memojax_usage, python_usage
from benchmarks.workloads import sources

CHATS = flags.DEFINE_integer("chats", None, "How many chats. Default: 500 with a system prompt, and 2,000 without.")
SYSTEM = flags.DEFINE_integer("system_prompt", 0, "The tokens of a system prompt that all chats share.")
TEXT = flags.DEFINE_string("text", None, "A text file to cut the chats from. Default: the standard library's code.")
REFERENCE = flags.DEFINE_bool("reference", False, "Audit a slightly changed model, with the original as its reference.")
SCRIPTS = flags.DEFINE_list("scripts", None, "Of plain, cached and bfloat16, which is cached and rechecks nothing.")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_CHATS_TO_COMPILE = 150


def write_chat_model(folder: Path, noise: float = 0) -> Any:
    """Saves the model with a chat template, and returns its tokenizer. `noise` stands in for a fine-tuning."""
    tokenizer = AutoTokenizer.from_pretrained(harness.MODEL.value)
    tokenizer.chat_template = TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(harness.MODEL.value)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if noise and "mlp" in name:
            weight.data += noise * weight.data.std() * torch.randn_like(weight)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return tokenizer


def write_chats(path: Path, tokenizer: Any, count: int, seed: int, system: int = 0) -> None:
    """Cuts chats from a text without its e-mail addresses. A prompt takes a fifth to four fifths of one.

    Their lengths are log-uniform: from 40 to 160 tokens after a `system` prompt, and from 20 to 1,000 without.
    """
    rng = np.random.default_rng(seed)
    files = [Path(TEXT.value)] if TEXT.value else sources.library_files()[-60:]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    ids = tokenizer.encode(text.replace("@", " at "))
    opening = [{"role": "system", "content": tokenizer.decode(ids[:system])}] if system else []
    with path.open("w", encoding="utf-8") as file:
        least, most = np.log([40, 160] if system else [20, 1000])
        for length in np.exp(rng.uniform(least, most, count)).astype(int) - 8:
            start = rng.integers(system, len(ids) - length)
            parts = np.split(ids[start : start + length], [int(length * rng.uniform(0.2, 0.8))])
            texts = [tokenizer.decode(part).strip() or "." for part in parts]
            messages = [{"role": role, "content": one} for role, one in zip(("user", "assistant"), texts, strict=True)]
            file.write(json.dumps({"messages": opening + messages}) + "\n")


def _fastest_products(name: str) -> str:
    models, rows = peer.models(name), np.ones((4, 64), int)
    return harness.fastest(models, lambda kind: peer.label(models[kind], rows, 1024, 32))


def measure() -> list[harness.Result]:
    system = SYSTEM.value
    count = CHATS.value or (500 if system else 2000)
    results = []
    with tempfile.TemporaryDirectory() as name:
        model, chats, theirs = (Path(name, part) for part in ("model", "chats.jsonl", "theirs.json"))
        tokenizer = write_chat_model(model, noise=0.02 * REFERENCE.value)
        reference = {"reference_model": harness.MODEL.value} if REFERENCE.value else {}
        for run, size, seed in (("first", min(count, _CHATS_TO_COMPILE), 1), ("run", count, 0)):
            write_chats(chats, tokenizer, size, seed, system)
            usage = memojax_usage("scan", model=model, corpus=chats, template="saved", out=Path(name, run), **reference)
        answers = memojax.open_run(Path(name, "run")).audit(table="answers")
        products = _fastest_products(str(model))
        for script in SCRIPTS.value or (["plain", "cached"] if system else ["plain"]):
            way = ["bfloat16", "cached"] if script == "bfloat16" else [products, script]
            command = [
                "-m",
                "benchmarks.peers.chat_script",
                str(chats),
                str(theirs),
                *way,
                str(model),
                *reference.values(),
            ]
            seconds = python_usage(command).seconds
            is_verbatim, log_probabilities = np.array(json.loads(theirs.read_text())).T
            is_close = np.isclose(answers["log_probability"], log_probabilities, rtol=1e-2, atol=0.2)
            agrees = (np.array(answers["verbatim"]) == is_verbatim) & is_close
            if script != "bfloat16":
                harness.require_mostly(agrees, "answers")
            note = f"{way[0]}; {agrees.mean():.1%} agree; memojax takes {usage.peak_bytes / 1e9:.2f} GB"
            title = f"{count:,} chats, against the {script} script"
            results.append(harness.Result(title, usage.seconds, seconds, seconds / usage.seconds, 0, note))
    return results


if __name__ == "__main__":
    harness.main(measure)
