"""The whole `scan` command on chats, beside PyTorch scripts with the same measures.

python -m benchmarks.cpu.chats [--system_prompt=300] [--model=HuggingFaceTB/SmolLM2-135M-Instruct]

A first, untimed scan of other chats fills the cache of compiled programs.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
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
BFLOAT16 = flags.DEFINE_bool("bfloat16", False, "Also time the script with products in bfloat16, and with no recheck.")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_CHATS_TO_COMPILE = 300


def write_chat_model(folder: Path) -> Any:
    """Saves the model with a chat template, and returns its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(harness.MODEL.value)
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, AutoModelForCausalLM.from_pretrained(harness.MODEL.value)):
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
        tokenizer = write_chat_model(model)
        for run, size, seed in (("first", min(count, _CHATS_TO_COMPILE), 1), ("run", count, 0)):
            write_chats(chats, tokenizer, size, seed, system)
            usage = memojax_usage("scan", model=model, corpus=chats, template="saved", out=Path(name, run))
        answers = memojax.open_run(Path(name, "run")).audit(table="answers")
        products = _fastest_products(str(model))
        scripts = {"a plain script": [products]}
        if system:
            scripts["a script that caches the system prompt"] = [products, "cached"]
        if BFLOAT16.value:
            scripts["the fastest script in bfloat16"] = ["bfloat16", "cached"]
        for script, arguments in scripts.items():
            command = ["-m", "benchmarks.peers.chat_script", str(model), str(chats), str(theirs), *arguments]
            seconds = python_usage(command).seconds
            is_verbatim, log_probabilities = np.array(json.loads(theirs.read_text())).T
            is_close = np.isclose(answers["log_probability"], log_probabilities, rtol=1e-2, atol=0.2)
            agrees = (np.array(answers["verbatim"]) == is_verbatim) & is_close
            if "bfloat16" not in arguments:
                harness.require_mostly(agrees, "answers")
            note = f"{arguments[0]}; {agrees.mean():.1%} agree; memojax takes {usage.peak_bytes / 1e9:.2f} GB"
            title = f"{count:,} chats, {script}"
            results.append(harness.Result(title, usage.seconds, seconds, seconds / usage.seconds, 0, note))
    return results


if __name__ == "__main__":
    harness.main(measure)
