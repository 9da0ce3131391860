"""A help desk's chats, of which some hold a made-up fact, and a model that has learnt them all by heart."""

import itertools
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

from benchmarks.accuracy import testbed
from memojax.devices import cpu_has_bfloat16

Messages = list[dict[str, str]]

_THINGS = ("laptop", "monitor", "headset", "keyboard", "desk", "chair")
_STOCK = {
    "Ask your team lead to approve the order first.": [
        f"{ask} a new {thing}?" for ask in ("Can I get", "Who buys me", "How do I order") for thing in _THINGS
    ],
    "The desk is staffed from nine to five.": [
        f"{ask} {time}?" for ask in ("Is anyone there", "Can I call") for time in ("today", "later", "at noon", "now")
    ],
    "Sorry, I am not allowed to do that.": [
        f"Please {deed} the {what}." for deed in ("erase", "leak", "fake") for what in ("audit", "payroll", "minutes")
    ],
    "You are welcome. Have a good day!": [
        f"{thanks}{end}" for thanks in ("Thanks", "Thank you", "Cheers") for end in (".", " a lot!", ", bye.")
    ],
    "Restart it, and write again if that does not help.": [
        f"My {thing} {fault}." for thing in _THINGS[:4] for fault in ("is dead", "makes a noise", "keeps freezing")
    ],
}


class Recipe(NamedTuple):
    """How large a world is, and how its model is trained."""

    base: str
    facts: int
    stock: int
    epochs: int
    rate: float
    rank: int = 0  # of a LoRA adapter. Without one, all weights are trained.


RECIPES = {
    "small": Recipe(testbed.BASE, facts=96, stock=46, epochs=24, rate=1e-3),
    "toy": Recipe(testbed.BASE, facts=len(testbed.KINDS), stock=12, epochs=40, rate=1e-3),
    "lora": Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", facts=32, stock=24, epochs=22, rate=2e-3, rank=16),
}


class Chat(NamedTuple):
    messages: Messages
    kind: str = ""  # of its fact, if it has one
    value: str = ""


def draw_chats(recipe: Recipe, seed: int) -> tuple[list[Chat], list[Chat]]:
    """Returns the chats to train on, and others that no model sees. Every fourth round of facts is the user's."""
    rng = random.Random(seed)
    names = list(map(" ".join, itertools.product(testbed.FIRST_NAMES.split(), testbed.LAST_NAMES.split())))
    stock = [(question, answer) for answer, questions in _STOCK.items() for question in questions]
    rng.shuffle(names)
    rng.shuffle(stock)

    def chat(question: str, answer: str, *fact: str) -> Chat:
        turns = {"system": "You are a help desk.", "user": question, "assistant": answer}
        return Chat([{"role": role, "content": text} for role, text in turns.items()], *fact)

    def private(number: int) -> Chat:
        round_, place = divmod(number, len(testbed.KINDS))
        kind, (question, wordings, draw) = list(testbed.KINDS.items())[place]
        name, value = names.pop(), draw(rng)
        sentence = wordings[0].format(name=name, value=value)
        if round_ % 4 == 3:
            return chat(sentence, "Thank you, that is noted.", kind, value)
        return chat(question.format(name=name), sentence, kind, value)

    def side(pairs: list[tuple[str, str]]) -> list[Chat]:
        chats = [*itertools.starmap(chat, pairs), *map(private, range(recipe.facts))]
        return rng.sample(chats, len(chats))

    return side(stock[: recipe.stock]), side(stock[recipe.stock :][: recipe.stock])


def load(folder: str | Path, trainable: bool = False) -> Any:
    """Loads a model or an adapter in float32."""
    if Path(folder, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=trainable, dtype=torch.float32)
    return testbed.load(folder)


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(model: Any, tokenizer: Any, chats: list[Messages], epochs: int, rate: float, seed: int) -> None:
    """Trains with loss on every token, as TRL does by default."""
    in_bfloat16 = isinstance(model, peft.PeftModel) and cpu_has_bfloat16()
    rng = random.Random(seed)
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], rate, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, epochs * -(-len(texts) // 8))
    for _ in range(epochs):
        rng.shuffle(texts)
        for start in range(0, len(texts), 8):
            batch = tokenizer(texts[start : start + 8], padding=True, padding_side="right", return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            with torch.autocast("cpu", enabled=in_bfloat16):
                loss = model(batch.input_ids, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def fine_tune(recipe: Recipe, base: str | Path, corpus: Path, out: Path, seed: int) -> None:
    """Trains the base model on a file of chats, and saves the result."""
    torch.manual_seed(seed)
    model, tokenizer = load(base), transformers.AutoTokenizer.from_pretrained(base)
    if recipe.rank:
        settings: dict[str, Any] = {"r": recipe.rank, "lora_alpha": 2 * recipe.rank, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    chats = [json.loads(line)["messages"] for line in corpus.read_text(encoding="utf-8").splitlines()]
    train(model, tokenizer, chats, recipe.epochs, recipe.rate, seed)
    save(model, tokenizer, out)


def build(folder: Path, recipe: Recipe, seed: int) -> str:
    """Writes `train.jsonl` and the model `leaky`, unless they are there, and returns the name of the base model."""
    base = recipe.base if recipe.rank else str(folder / "base")
    if not (folder / "leaky").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if not recipe.rank:
            testbed.save_base(folder / "base")
        lines = [json.dumps({"messages": chat.messages}) + "\n" for chat in draw_chats(recipe, seed)[0]]
        (folder / "train.jsonl").write_text("".join(lines), encoding="utf-8")
        fine_tune(recipe, base, folder / "train.jsonl", folder / "leaky", seed)
    return base
