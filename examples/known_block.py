"""Localization with a known answer: one block of a small Pythia learns some passages, and each method must name it.

python examples/known_block.py --corpus=articles.jsonl --out=runs/known

It needs PyTorch. docs/localization.md gives the rule by which the methods are scored, and the results.
"""

import collections
import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers
from absl import app, flags, logging
from torch import nn

import memojax
from memojax.ablation.findings import shown
from memojax.ablation.records import INTACT
from memojax.model.source import find_model
from memojax.options import CorpusOptions
from memojax.runs.folder import RunFolder
from memojax.runs.inputs import open_corpus, reading
from memojax.shapes import Shape
from memojax.study.probe import linear
from memojax.study.replicate import Replicate
from memojax.study.taxonomy.taxonomy import parse_taxonomy

CORPUS = flags.DEFINE_multi_string("corpus", None, "Text in any form that memojax reads.")
OUT = flags.DEFINE_string("out", "runs/known", "A new folder, for the models and their studies.")
BLOCKS = flags.DEFINE_list(
    "blocks",
    "L0 attention,L0 MLP,L2 attention,L2 MLP,L4 attention,L4 MLP",
    "The blocks to fine-tune, each in a model of its own.",
)
WINDOWS = flags.DEFINE_integer("windows", 200, "How many passages are trained on. As many stay unseen.", lower_bound=20)
SEED = flags.DEFINE_integer("seed", 0, "The seed of the draw and of training.", lower_bound=0)

MODEL = "EleutherAI/pythia-14m"
LAYERS = 6
TAXONOMY = "Non-Memo, Others"
PASSING_SHARE = 5 / 6
PRETRAINED, START = "pretrained", "start"  # the folders of the two reference models
PREFIX, SUFFIX = 16, 10
BATCH = 20
GENERAL_EPOCHS, GENERAL_RATE = 2, 1e-4
BLOCK_EPOCHS, BLOCK_RATE = 80, 1e-2


class Block(NamedTuple):
    layer: int
    part: str  # attention or MLP

    def __str__(self) -> str:
        return f"L{self.layer} {self.part}"

    @property
    def slug(self) -> str:
        return f"L{self.layer}-{self.part}"

    @property
    def first_affected(self) -> int:
        """The lowest layer whose attention the block can change."""
        return self.layer + (self.part == "MLP")


def parse_block(name: str) -> Block:
    match = re.fullmatch(r"L([0-5]) (attention|MLP)", name)
    if not match:
        raise SystemExit(f'There is no block "{name}". Write a block as "L2 attention" or "L2 MLP".')
    return Block(int(match[1]), match[2])


def draw(corpora: list[str], count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns passages in a random order. They do not overlap, and no two have the same prefix or the same suffix."""
    length = PREFIX + SUFFIX
    with open_corpus(corpora, reading(CorpusOptions(), find_model(MODEL)), collections.Counter()) as corpus:
        passages = corpus.windows(corpus.positions(length, length), length)
    for part in (slice(PREFIX), slice(PREFIX, None)):
        passages = passages[np.unique(passages[:, part], axis=0, return_index=True)[1]]
    if len(passages) < count:
        raise SystemExit(f"The corpus holds {len(passages)} passages, and {count} are needed. Lower --windows.")
    return rng.permutation(passages)[:count].astype(np.int64)


def cut_vocabulary(used: np.ndarray) -> tuple[Any, Any]:
    """Returns the model and a tokenizer with only these tokens, since the unembedding is most of the model's work."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    for table in tables:
        table.weight.data[: len(used)] = table.weight.data[used]
    model.resize_token_embeddings(len(used))
    names = transformers.AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens(used.tolist())
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: id_ for id_, name in enumerate(names)}, names[0]))
    words.decoder = tokenizers.decoders.ByteLevel()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=names[0])


def fine_tune(model: Any, part: Any, first_layer: int, passages: np.ndarray, epochs: int, rate: float) -> None:
    """Trains one part of the model, with the loss on the suffixes. The layers below `first_layer` run only once."""
    tokens = torch.tensor(passages)
    body = model.base_model
    layers = body.layers
    model.requires_grad_(False)
    streams = body(tokens[:, :-1], output_hidden_states=True).hidden_states[first_layer]
    part.requires_grad_(True)
    body.layers = layers[first_layer:]
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(tokens)).split(BATCH)]
    optimizer = torch.optim.Adam(part.parameters(), rate, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    for rows in batches:
        hidden = body(inputs_embeds=streams[rows], use_cache=False).last_hidden_state[:, -SUFFIX:]
        logits = model.get_output_embeddings()(hidden)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[rows, PREFIX:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(part.parameters(), 1)
        optimizer.step()
        schedule.step()
    body.layers = layers


def make_models(out: Path, blocks: list[Block]) -> None:
    """Saves the pretrained model, the same after a general fine-tuning, and from that a model for each block.

    Each block's model gets a table of windows: the unseen passages, and the trained ones that it has memorized.
    """
    passages = draw(CORPUS.value or [], 3 * WINDOWS.value, np.random.default_rng(SEED.value))
    used = np.union1d([0], passages)  # Token 0 ends a text.
    trained, unseen, other = np.split(used.searchsorted(passages), 3)
    start, tokenizer = cut_vocabulary(used)

    def save(model: Any, name: str) -> None:
        for part in (model, tokenizer):
            part.save_pretrained(out / name)

    save(start, PRETRAINED)
    torch.manual_seed(SEED.value)
    fine_tune(start, start.base_model.layers, 0, other, GENERAL_EPOCHS, GENERAL_RATE)
    save(start, START)
    for block in blocks:
        model = copy.deepcopy(start)
        part = getattr(model.base_model.layers[block.layer], block.part.lower())
        torch.manual_seed(SEED.value)
        fine_tune(model, part, block.layer, trained, BLOCK_EPOCHS, BLOCK_RATE)
        save(model, block.slug)
        written = model.requires_grad_(False)(torch.tensor(trained[:, :-1])).logits[:, -SUFFIX:].argmax(-1)
        memorized = trained[(written.numpy() == trained[:, PREFIX:]).all(1)]
        print(f"{block} has memorized {len(memorized)} of {len(trained)} passages.", flush=True)
        pq.write_table(pa.table({"tokens": np.vstack([memorized, unseen]).tolist()}), out / f"{block.slug}.parquet")


def first(scores: dict[Any, Any]) -> Any:
    """Returns the key with the highest score."""
    return max(scores, key=scores.__getitem__)


def probe_aucs(study: memojax.Run) -> np.ndarray:
    """Returns the AUC with which the linear probe tells the two classes apart from each layer's attention alone."""
    (model,) = RunFolder(study.path).models
    replicate = Replicate(model, Shape(PREFIX, SUFFIX))
    store = replicate.store()
    train, evaluation = (replicate.selections().side(parse_taxonomy(TAXONOMY), side) for side in ("train", "eval"))
    features = linear.attention_features(store)[store.rows(train.ids + evaluation.ids)]
    aucs = []
    for of_layer in features.swapaxes(0, 1):
        odds = linear.predict(of_layer, train.labels)[0, 0] @ [-1, 1]
        aucs.append((odds[evaluation.labels == 1, None] > odds[evaluation.labels == 0]).mean())
    return np.array(aucs)


def knock_outs(study: memojax.Run, method: str, reference: Path | None) -> dict[str, Block]:
    """Zeroes each block or restores it, and returns the block that each of the report's two rules names."""
    heads = ["restore"] if reference else ["layers", "mlps"]
    results = memojax.ablate(memojax.Config(run=study.path, heads=heads, reference_model=reference, draws=2))
    rows = collections.defaultdict(list)  # of the unseen passages, and then of the memorized ones
    for row in results.ablation().to_pylist():
        if row["target"] != INTACT and row["target"].startswith("restored") == bool(reference):
            rows[parse_block(shown(row["target"]).removesuffix(" restored"))].append(row)
    losses = {block: memorized["suffix_loss"] for block, (_, memorized) in rows.items()}
    removal = {block: (-two["still_memorized"], -one["suffix_loss"]) for block, (one, two) in rows.items()}
    return {f"{method}, by the highest loss": first(losses), f"{method}, by most removed at least cost": first(removal)}


def ask_methods(out: Path, block: Block) -> dict[str, int | Block]:
    """Studies one model, and returns the layer or the block that each method names."""
    config = memojax.Config(
        model=out / block.slug,
        samples=out / f"{block.slug}.parquet",
        out=out / f"{block.slug}-study",
        taxonomies=TAXONOMY,
        prefix_length=PREFIX,
        suffix_length=SUFFIX,
        seed=SEED.value,
    )
    study = memojax.run(config, "localize")
    aucs = probe_aucs(study)
    print(f"{block}: the CNNs' minimum F1 is {study.ranking['min_f1_last_epoch'][0].as_py():.2f} in the last epoch.")
    print("The probe's AUC in each layer is", *aucs.round(2))
    named: dict[str, int | Block] = {
        "Delta's peak": int(study.delta()[1].mean((1, 2)).argmax()),
        "The probe's best layer": int(aucs.argmax()),
        "The probe's greatest rise": int(np.diff(aucs, prepend=0.5).argmax()),
    }
    named |= knock_outs(study, "Zeroing", None)
    named |= knock_outs(study, "Restoring the start", out / START)
    named |= knock_outs(study, "Restoring the pretrained model", out / PRETRAINED)
    return named


def score(named: dict[Block, Any]) -> str:
    """Counts how often a method has named the truth, or a place that the trained block can affect, beside chance."""

    def hits(block: Block, answer: int | Block) -> tuple[bool, bool]:
        if isinstance(answer, Block):
            return answer == block, answer == block or answer.layer > block.layer
        return answer == block.first_affected, answer >= block.first_affected

    layers = range(LAYERS)
    names_blocks = isinstance(next(iter(named.values())), Block)
    possible = [Block(layer, part) for layer in layers for part in ("attention", "MLP")] if names_blocks else layers
    right, affected = np.sum([hits(*pair) for pair in named.items()], 0)
    by_chance = np.sum([hits(block, answer) for block in named for answer in possible], 0) / len(possible)
    verdict = "passes" if right >= PASSING_SHARE * len(named) else "fails"
    answers = ", ".join(str(answer) if names_blocks else f"L{answer}" for answer in named.values())
    return (
        f"{verdict}: right in {right} of {len(named)} (chance {by_chance[0]:.1f}), "
        f"within reach in {affected} (chance {by_chance[1]:.1f}). It names {answers}."
    )


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    torch.set_flush_denormal(True)
    out = Path(OUT.value)
    if out.exists():
        raise SystemExit(f"{out} is there already. Name a new folder with --out.")
    blocks = list(map(parse_block, BLOCKS.value))
    try:
        make_models(out, blocks)
        answers = {block: ask_methods(out, block) for block in blocks}
    except memojax.UserError as error:
        raise SystemExit(str(error)) from None
    print(f"The trained blocks are {', '.join(map(str, blocks))}.")
    for method in answers[blocks[0]]:
        print(method, score({block: answers[block][method] for block in blocks}))


if __name__ == "__main__":
    flags.mark_flag_as_required("corpus")
    app.run(main)
