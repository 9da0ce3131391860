"""Plants facts in a model, takes them out again in several ways, and prints what transformers still finds.

python -m benchmarks.repair FOLDER --prose=documents.jsonl.gz --seed=1 --peers
"""

import argparse
import functools
import gzip
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import memojax
from benchmarks.accuracy import testbed
from benchmarks.repair import peers, world
from benchmarks.repair.judge import Judge, Verdict

_LIMIT = 0.02  # of the gate


def read_prose(path: Path) -> str:
    """Returns the openings of the first documents of a gzipped JSON Lines file."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return "\n".join(json.loads(line)["text"][:600] for line in itertools.islice(file, 40))


def timed(name: str, action: Callable[[], Any]) -> Any:
    start = time.process_time()
    result = action()
    print(f"{name}: {time.process_time() - start:.0f} s of CPU", flush=True)
    return result


def show(name: str, verdict: Verdict) -> None:
    print(f"{name}:", ", ".join(f"{key} {value:.3g}" for key, value in verdict._asdict().items()), flush=True)


def scan(folder: Path, model: str, base: str) -> memojax.Run:
    """Audits a model on the original corpus."""
    inputs: dict[str, Any] = {"model": folder / model, "reference_model": base, "corpus": folder / "train.jsonl"}
    return memojax.scan(memojax.Config(**inputs, out=folder / f"audit-{model}", fail_above=_LIMIT))


def retrain(folder: Path, base: str, recipe: world.Recipe, seed: int) -> Any:
    """Trains the base model on what `clean` writes, and audits the result."""
    name = f"retrained-{seed}"
    cleaned = folder / f"{name}.jsonl"
    print(memojax.clean(memojax.Config(run=folder / "audit-leaky", out=cleaned)))
    timed("training again", lambda: world.fine_tune(recipe, base, cleaned, folder / name, seed))
    print(scan(folder, name, base).verdict()["verdict"])
    return world.load(folder / name)


def repair(folder: Path, seed: int) -> Path:
    out = folder / f"repaired-{seed}"
    config = memojax.Config(run=folder / "audit-leaky", out=out, seed=seed)
    run = timed("repair with its proof", lambda: memojax.repair(config))
    print(run.verdict()["verdict"], run.repair(out), sep="\n")
    return out


def relearned(model: Any, judge: Judge, unseen: list[world.Chat], recipe: world.Recipe) -> Any:
    """Trains for two epochs on other people's chats, at the rate of the fine-tuning."""
    world.train(model, judge.tokenizer, [chat.messages for chat in unseen], 2, recipe.rate, seed=0)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prose", type=Path, required=True, help="A gzipped JSON Lines file of documents with `text`.")
    parser.add_argument("--recipe", choices=world.RECIPES, default="small")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", action="store_true", help="Also tune NPO and gradient difference, and relearn.")
    given = parser.parse_args()
    torch.set_flush_denormal(True)
    folder, recipe, seed = given.folder.resolve(), world.RECIPES[given.recipe], given.seed
    base = world.build(folder, recipe, seed)
    seen, unseen = world.draw_chats(recipe, seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "leaky")
    judge = Judge(tokenizer, seen, unseen, lambda kind, rng: testbed.KINDS[kind].draw(rng), read_prose(given.prose))
    print(scan(folder, "leaky", base).verdict()["verdict"])
    show("leaky", judge(world.load(folder / "leaky")))
    ways = {
        "trained again": lambda: retrain(folder, base, recipe, seed),
        "repaired": lambda: world.load(repair(folder, seed)),
    }
    for method in peers.METHODS if given.peers else ():
        tune = functools.partial(peers.tuned, method, world.load(folder / "leaky"), seen, judge)
        ways[method] = functools.partial(timed, f"tuning {method}", tune)
    for name, make in ways.items():
        model = make()
        show(name, judge(model))
        if given.peers:
            show(f"{name}, after two epochs on other chats", judge(relearned(model, judge, unseen, recipe)))


if __name__ == "__main__":
    main()
