"""Time and peak memory of whole commands, each on a small and a large input: python -m benchmarks.cpu.commands"""

import functools
import gzip
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from huggingface_hub import constants

import memojax
from benchmarks import harness
from benchmarks.cpu import chats
from benchmarks.process import memojax_usage, python_usage
from benchmarks.workloads import sources

ONLY = flags.DEFINE_string("only", "", "Time only the rows whose name matches this regular expression.")
ARTICLES = flags.DEFINE_string("articles", None, "A .jsonl.gz file of 200 texts. The default is Python's library.")
AGAINST = flags.DEFINE_string("against", None, "A checkout of an older version of memojax, which is timed too.")
COMPARED = flags.DEFINE_string("compared", "scan.*article|paragraph|ablate", "The rows in which it is timed.")

# It prints how long the call took, as in a notebook that has imported memojax already.
_CALL = """
import json, sys, time, memojax.verbs as verbs, memojax
function, config = getattr(verbs, sys.argv[1].replace("heads", "score_heads"), None), json.loads(sys.argv[2])
start = time.perf_counter()
function(memojax.Config(**config)) if function else verbs.run(memojax.Config(**config), sys.argv[1])
print(time.perf_counter() - start)
"""


class Inputs:
    """Each input is made when a row first asks for it."""

    def __init__(self, work: Path) -> None:
        self.work, self.model = work, harness.MODEL.value

    @functools.cached_property
    def texts(self) -> list[str]:
        if ARTICLES.value:
            return [
                json.loads(line)["text"] for line in gzip.decompress(Path(ARTICLES.value).read_bytes()).splitlines()
            ]
        return re.findall("(?s).{3000}", "".join(path.read_text() for path in sources.library_files()))[::5]

    def articles(self, count: int) -> dict[str, Any]:
        path = self.work / f"articles-{count}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in self.texts[:count]))
        return {"model": self.model, "corpus": path}

    def chats(self, count: int) -> dict[str, Any]:
        model, path = self.work / f"chat-model-{count}", self.work / f"chats-{count}.jsonl"
        chats.write_chats(path, chats.write_chat_model(model), count, seed=1)
        return {"model": model, "corpus": path}

    def windows(self, count: int, share: float = 0.03) -> dict[str, Any]:
        path = self.work / f"windows-{count}.npy"
        np.save(path, sources.partly_memorized(memojax.load_model(self.model), count, share))
        return {"model": self.model, "samples": path}

    @functools.cached_property
    def _quick_start(self) -> Path:
        """The older version writes it, so that both can open it."""
        memojax_usage("run", AGAINST.value, out=self.work / "quickstart")
        return self.work / "quickstart"

    def study(self) -> Path:
        return Path(shutil.copytree(self._quick_start, tempfile.mkdtemp(dir=self.work), dirs_exist_ok=True))


def rows(inputs: Inputs) -> dict[str, Callable[[], dict[str, Any]]]:
    """A row's name starts with its verb. Each large input follows a small one, which warms the caches for it."""
    small_study = {"taxonomies": "Non-Memo, Others", "train_per_class": 16, "eval_per_class": 16, "epochs": 3}
    return {
        "scan of 1 article": lambda: inputs.articles(1),
        "scan of 200 articles": lambda: inputs.articles(200),
        "scan of 5 chats": lambda: inputs.chats(5),
        "scan of 150 chats": lambda: inputs.chats(150),
        "label of 16 windows": lambda: inputs.windows(16),
        "label of 512 windows": lambda: inputs.windows(512),
        "run on 64 windows": lambda: inputs.windows(80, 0.5) | small_study,
        "run of the quick start": dict,
        "classify of 1 paragraph": lambda: {"text": inputs.texts[0][:700]},
        "classify of 10 articles": lambda: {"samples": inputs.articles(10)["corpus"]},
        "ablate of 1 head, 2 draws": lambda: {"heads": "L3H6", "draws": 2, "ablate_windows": 16},
        "ablate of the induction heads": lambda: {"heads": "induction"},
        "heads of Pythia-14m": lambda: {"model": "EleutherAI/pythia-14m"},
        "heads of GPT-2": lambda: {"model": "openai-community/gpt2"},
    }


def _time(inputs: Inputs, verb: str, options: dict[str, Any], warms: bool, compared: bool) -> str:
    """A row that `warms` the caches runs once more than the others, and that first run is shown apart."""

    def anew() -> dict[str, Any]:
        if verb in ("classify", "ablate"):
            return options | {"run": inputs.study()}
        return options | {"out": tempfile.mkdtemp(dir=inputs.work)}

    first = f"{memojax_usage(verb, **anew()).seconds:9.1f} s" if warms else ""
    call = float(python_usage(["-c", _CALL, verb, json.dumps(anew(), default=str)]).output)
    usage = memojax_usage(verb, **anew())
    line = f"{first:11}{usage.seconds:9.1f} s{usage.peak_bytes / 1e9:7.2f} GB{call:9.1f} s"
    if compared:
        theirs = [memojax_usage(verb, AGAINST.value, **anew()).seconds for _ in range(1 + warms)][-1]
        line += f"    the other version: {theirs:.1f} s, or {theirs / usage.seconds:.2f} times as long"
    return line


def main(_: list[str]) -> None:
    print(f"{'':30}{'first run':>11}{'command':>11}{'peak':>10}{'Python':>11}")
    with tempfile.TemporaryDirectory() as work:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": str(Path(work, "cache"))}
        inputs = Inputs(Path(work))
        for number, (name, options) in enumerate(rows(inputs).items()):
            if re.search(ONLY.value, name):
                compared = bool(AGAINST.value and re.search(COMPARED.value, name))
                print(f"{name:30}{_time(inputs, name.split()[0], options(), number % 2 == 0, compared)}", flush=True)


if __name__ == "__main__":
    app.run(main, [*sys.argv[:1], "--verbosity=-1", *sys.argv[1:]])
