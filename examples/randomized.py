"""A randomized experiment: fine-tunes a small Pythia on real passages, and lets chance decide how often it sees each.

python examples/randomized.py --corpus=articles.jsonl --corpus=code --out=runs/randomized

It needs PyTorch. It writes the model, tables of the passages with their true numbers of copies, and a config for each
study that docs/results.md describes. Then it runs those studies and prints their results. If it was stopped after the
fine-tuning, run it again with --out alone.
"""

import collections
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from absl import app, flags, logging
from torch import nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from two_classes import print_aucs

import memojax
from memojax import UserError
from memojax.data import templates
from memojax.data.hashing import run_hashes
from memojax.data.rouge import rouge
from memojax.memorization.guess import resembles
from memojax.model.source import Source, find_model
from memojax.options import CorpusOptions
from memojax.runs.inputs import open_corpus, reading
from memojax.shapes import PAPER

CORPUS = flags.DEFINE_multi_string("corpus", None, "Text in any form that memojax reads. Each one is a source.")
OUT = flags.DEFINE_string("out", "runs/randomized", "The folder for the model, the tables and the studies.")
MODEL = flags.DEFINE_string("model", "EleutherAI/pythia-14m", "The model to start from.")
SCALE = flags.DEFINE_float(
    "scale", 1, "How large the experiment is. At 1, a class has 300 + 150 windows.", lower_bound=0.01
)
SEED = flags.DEFINE_integer("seed", 0, "The seed of the draw and of training.", lower_bound=0)
STUDY = flags.DEFINE_multi_string("study", None, "Run only these studies, such as plain, mixed or curve-1500.")

FEW = 32  # A passage with more copies than this has many.
# For each kind of text, how many passages get each number of copies. A template counts or repeats, an echo's suffix
# resembles its prefix, and all other text is plain.
DESIGN = {
    "template": {0: 20, 4: 20, 16: 20, FEW: 620, 128: 10},
    "echo": {0: 20, 4: 20, 16: 20, FEW: 80, 128: 10},
    "plain": {0: 2400, 4: 60, 16: 100, FEW: 1900, 128: 490},
}
UNSHARED = 16  # No two passages share a run of this many tokens, so a passage has only the copies that we give it.
MOST_CANDIDATES = 20_000  # of a kind, from one corpus
BATCH = 32
RIVALS = 1024  # A step's softmax runs over its batch's tokens, and over this many that come nearest to beating them.
BODY_RATE, EMBEDDING_RATE, WARM_UP = 1e-3, 3e-3, 20

RECALL = "Non-Memo, Others"
COPIES = f"Non-Memo, Recite[{FEW}], Others"
# Among plain passages, only chance sets the classes apart.
TABLES = {"plain": pc.field("kind") == "plain", "mixed": pc.scalar(True)}
CURVE = (1500, 750, 300)  # training windows a class


class Passage(NamedTuple):
    tokens: list[int]
    source: str
    kind: str


def candidates(corpus: str, model: Source, rng: np.random.Generator) -> dict[str, Iterator[Passage]]:
    """Cuts a corpus into windows, and returns those of each kind in a random order."""
    with open_corpus([corpus], reading(CorpusOptions(), model), collections.Counter()) as opened:
        windows = opened.windows(rng.permutation(opened.positions(PAPER.length, PAPER.length)), PAPER.length)
    tokenizer = model.need_tokenizer("read text")
    counts = [templates.is_incrementing(text) or templates.is_periodic(text) for text in tokenizer.decode(windows)]
    kinds = np.select(
        [np.array(counts, bool), resembles(np.maximum(*rouge(windows, PAPER.prefix)))], ["template", "echo"], "plain"
    )
    return {
        kind: iter([Passage(row, corpus, kind) for row in windows[kinds == kind][:MOST_CANDIDATES].tolist()])
        for kind in DESIGN
    }


def draw(corpora: list[str], model: Source, scale: float, rng: np.random.Generator) -> pa.Table:
    """Takes passages from the corpora in turn, and then deals the numbers of copies among those of each kind."""
    pools, seen, rows = [candidates(corpus, model, rng) for corpus in corpora], set[int](), []
    for kind, arms in DESIGN.items():
        copies = rng.permutation(np.repeat(list(arms), np.ceil(scale * np.array(list(arms.values()))).astype(int)))
        waiting, chosen = collections.deque(pool[kind] for pool in pools), list[Passage]()
        while waiting and len(chosen) < len(copies):
            if passage := next(pool := waiting.popleft(), None):
                runs = set(run_hashes(np.array(passage.tokens), UNSHARED).tolist())
                if seen.isdisjoint(runs):
                    seen |= runs
                    chosen.append(passage)
                waiting.append(pool)
        if len(chosen) < len(copies):
            found = f"The corpora hold {len(chosen)} passages of the kind {kind}, and {len(copies)} are needed."
            raise SystemExit(f"{found} Add a corpus, or lower --scale.")
        rows += [
            one._asdict() | {"sequence_duplicates": count} for one, count in zip(chosen, copies.tolist(), strict=True)
        ]
    return pa.Table.from_pylist([{"sequence_id": index} | row for index, row in enumerate(rows)])


def in_bfloat16() -> torch.autocast:
    """Runs products in bfloat16, on a processor that has instructions for them."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu.get_capabilities().get("avx512_bf16", False))


@torch.no_grad()
def rivals(hidden: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The tokens whose logits come nearest to the target's, or exceed it most, at some position of the batch."""
    own = (hidden * outputs[targets]).sum(1, keepdim=True)
    # With this extra column, the product gives each logit less the target's.
    hidden, outputs = torch.cat([hidden, -own], 1), nn.functional.pad(outputs, (0, 1), value=1)
    with in_bfloat16():
        hidden = hidden.T.contiguous()
        leads = torch.cat([(part @ hidden).amax(1) for part in outputs.split(256)])
    return leads.topk(min(RIVALS, len(leads))).indices


def fine_tune(model: Any, tokens: torch.Tensor, copies: torch.Tensor) -> None:
    """Makes one pass over all copies in a random order, with the loss on every token.

    Most of a small model's work is its unembedding, so we train only the embeddings of the tokens that occur in some
    passage, trained on or not. Every other token then gets the mean of their logits, which is never the greatest.
    """
    used, ids = tokens.unique(return_inverse=True)
    embedding, unembedding = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    # A vector that all rows share changes no probability, and would drown the logits in bfloat16.
    outputs = nn.Parameter(unembedding.detach()[used] - unembedding.detach()[used].mean(0))
    inputs = nn.Parameter(embedding.detach()[used])
    for layer in model.base_model.layers:  # Pythia's attention scores are too large for bfloat16.
        layer.mlp.forward = in_bfloat16()(layer.mlp.forward)
    batches = ids.repeat_interleave(copies, 0)[torch.randperm(int(copies.sum()))].split(BATCH)
    groups = [{"params": model.base_model.layers.parameters()}, {"params": [inputs, outputs], "lr": EMBEDDING_RATE}]
    optimizer = torch.optim.Adam(groups, BODY_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / len(batches))
    )
    for batch in (bar := tqdm(batches, desc="Fine-tuning", mininterval=30)):
        embedded, targets = nn.functional.embedding(batch[:, :-1], inputs), batch[:, 1:].flatten()
        hidden = model.base_model(inputs_embeds=embedded, use_cache=False).last_hidden_state.flatten(0, 1)
        chosen, places = torch.cat([targets, rivals(hidden, outputs, targets)]).unique(return_inverse=True)
        with in_bfloat16():
            logits = hidden @ outputs[chosen].T
        loss = nn.functional.cross_entropy(logits, places[: len(targets)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
    with torch.no_grad():
        unembedding[:] = outputs.mean(0)
        embedding[used], unembedding[used] = inputs, outputs


def write_studies(out: Path, passages: pa.Table, scale: float) -> None:
    """Writes the tables of passages, and a config for each study."""

    def write_config(name: str, table: str, train: int, evaluation: int, **options: Any) -> None:
        paths = {"model": out / "model", "samples": out / f"{table}.parquet", "out": out / name}
        options |= {key: str(path.resolve()) for key, path in paths.items()}
        options |= {"train_per_class": round(train * scale), "eval_per_class": round(evaluation * scale), "epochs": 8}
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in options.items())
        (out / f"{name}.toml").write_text("".join(lines), encoding="utf-8")

    for name, rows in TABLES.items():
        pq.write_table(passages.filter(rows), out / f"{name}.parquet")
    write_config("plain", "plain", 300, 150, taxonomies=[RECALL, COPIES], repeats=3, controls=True)
    compared = ["Non-Memo, Guess, Others", f"Non-Memo, Recite[{FEW}], Reconstruct, Others"]
    write_config("mixed", "mixed", 300, 150, taxonomies=compared, repeats=3)
    for size in CURVE:
        write_config(f"curve-{size}", "plain", size, 750, taxonomies=[RECALL])


def run_study(path: Path) -> None:
    """Runs the study of one config, with the controls of each of its taxonomies, and prints what it found."""
    taxonomies = tomllib.loads(path.read_text(encoding="utf-8"))["taxonomies"]
    for taxonomy in taxonomies:
        study = memojax.run(memojax.Config.from_toml(path, localize=taxonomy), "train")
        print_aucs(study, taxonomy, [0, 1] if taxonomy == RECALL else [1, 2])
    print(study.summary())


def prepare(out: Path) -> None:
    """Draws the passages, fine-tunes the model on them, and writes both."""
    if out.exists():
        raise SystemExit(f"{out} is there already. Name a new folder with --out, or leave out --corpus to go on.")
    source = find_model(MODEL.value)
    if source.architecture.family != "gpt_neox":
        raise SystemExit(f"{MODEL.value} is not a Pythia model.")
    passages = draw(CORPUS.value or [], source, SCALE.value, np.random.default_rng(SEED.value))
    torch.manual_seed(SEED.value)
    model = AutoModelForCausalLM.from_pretrained(MODEL.value, dtype=torch.float32)
    fine_tune(model, *(torch.tensor(passages[name].to_pylist()) for name in ("tokens", "sequence_duplicates")))
    model.save_pretrained(out / "model")
    AutoTokenizer.from_pretrained(MODEL.value).save_pretrained(out / "model")
    write_studies(out, passages, SCALE.value)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    out = Path(OUT.value)
    try:
        if CORPUS.value:
            prepare(out)
        for name in STUDY.value or [*TABLES, *(f"curve-{size}" for size in CURVE)]:
            path = out / f"{name}.toml"
            if not path.exists():
                raise SystemExit(f"{path} is not there. A new experiment needs --corpus.")
            run_study(path)
    except UserError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    app.run(main)
