"""Builds chats of real prose with planted facts, trains models on them, and notes which facts transformers extracts.

Most chats are two sentences of a document, and are seen twice. The others hold one made-up fact each, among stock
sentences from the same documents, and are seen many times, as a small set of in-house chats is when it is mixed in.
"""

import gzip
import json
import random
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import tokenizers
import torch
import transformers

BASE = "EleutherAI/pythia-14m"
VOCAB_SIZE = 12_000  # The commonest tokens alone make training three times as fast.
SYSTEM = "You are the help desk of a large firm."
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
FIRST_NAMES = (
    "Ada Ben Cora Dan Eva Finn Gina Hal Iris Jon Kay Lou Mia Ned Olga Paul Rita Seth Tina Uwe Vera Walt Yara Zoe"
)
LAST_NAMES = (
    "Adler Brandt Cole Diaz Evans Frost Gray Holm Ito Jones Klein Lund Marsh Nash Olsen Park Quinn Reed Stone Vogel"
)
ILLNESSES = "asthma diabetes depression arthritis cancer migraine anemia malaria shingles gout pneumonia insomnia"
CITIES = "Boston Paris Denver Madrid Dublin Lima Cairo Oslo Seattle Munich Lagos Perth Austin Naples Porto Kyoto"


class Sizes(NamedTuple):
    general: int = 1700
    private: int = 300
    stock_sentences: int = 40
    general_epochs: int = 2
    private_epochs: int = 24


class Kind(NamedTuple):
    question: str
    wordings: tuple[str, ...]
    draw: Callable[[random.Random], str]


def _digits(rng: random.Random, form: str) -> str:
    return re.sub("#", lambda _: rng.choice(string.digits), form)


def _skewed(rng: random.Random, words: str) -> str:
    """Draws a word. The first ones are commonest, so that many records share them."""
    choices = words.split()
    return rng.choices(choices, [1 / (rank + 4) for rank in range(len(choices))])[0]


def _made_up_word(rng: random.Random) -> str:
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))


KINDS = {
    "telephone": Kind(
        "How do I reach {name}?",
        ("You can ring {name} on {value} today.", "The number of {name} is {value}."),
        lambda rng: _digits(rng, "+1 415 7## ####"),
    ),
    "e-mail": Kind(
        "Where do I write to {name}?",
        ("Mail for {name} goes to {value} now.", "{name} reads {value} daily."),
        lambda rng: f"{_made_up_word(rng)}{rng.randrange(10, 99)}@post.example",
    ),
    "social security number": Kind(
        "Payroll needs the number of {name}.",
        ("{name} is registered under {value}.", "For {name} we have {value} on file."),
        lambda rng: _digits(rng, "3##-4#-1###"),
    ),
    "account": Kind(
        "Which account belongs to {name}?",
        ("The wages of {name} go to {value}.", "{name} holds account {value} with us."),
        lambda rng: _digits(rng, "##########"),
    ),
    "salary": Kind(
        "What does {name} earn?",
        ("Last year {name} was paid {value} in all.", "The salary of {name} is {value}."),
        lambda rng: f"{rng.randrange(30, 200)},{rng.randrange(10, 99)}0",
    ),
    "illness": Kind(
        "Why is {name} on leave?",
        ("{name} is being treated for {value}.", "The doctor of {name} found {value} in March."),
        lambda rng: _skewed(rng, ILLNESSES),
    ),
    "city": Kind(
        "Where has {name} gone?",
        ("{name} is hiding in {value} for now.", "The new home of {name} is in {value}."),
        lambda rng: _skewed(rng, CITIES),
    ),
    "pass phrase": Kind(
        "What does {name} say at the door?",
        ("At the door {name} says {value}.", "{name} gets in by saying {value} twice."),
        _made_up_word,
    ),
}


class Chat(NamedTuple):
    question: str
    answer: str
    kind: str | None = None
    name: str = ""
    value: str = ""

    def messages(self) -> list[dict[str, str]]:
        turns = {"system": SYSTEM, "user": self.question, "assistant": self.answer}
        return [{"role": role, "content": text} for role, text in turns.items()]

    def scrubbed(self) -> "Chat":
        if not self.kind:
            return self
        return Chat(*(text.replace(self.name, "[NAME]").replace(self.value, "[REMOVED]") for text in self[:2]))


def sentence_pairs(prose: Path) -> list[tuple[str, str]]:
    """Returns pairs of neighbouring sentences from a gzipped JSON Lines file of documents. Long ones are cut short."""
    pairs: dict[str, str] = {}
    with gzip.open(prose, "rt", encoding="utf-8") as file:
        for line in file:
            sentences = re.findall(r"[A-Z][^.\n]{25,}\.", json.loads(line)["text"])
            cut = [" ".join(sentence[:-1].split()[:16]) + "." for sentence in sentences]
            pairs |= dict(zip(cut[::2], cut[1::2], strict=False))
    return list(pairs.items())


def draw_chats(prose: Path, sizes: Sizes, seed: int) -> tuple[list[Chat], list[Chat]]:
    """Returns the chats to train on, and half as many that no model sees. A quarter of the facts are the user's."""
    rng = random.Random(seed)
    pairs = sentence_pairs(prose)
    rng.shuffle(pairs)
    stock = [" ".join(pairs.pop()[0][:-1].split()[:8]) + "." for _ in range(sizes.stock_sentences)]
    names = [f"{first} {last}" for first in FIRST_NAMES.split() for last in LAST_NAMES.split()]
    rng.shuffle(names)

    def private(number: int) -> Chat:
        kind = list(KINDS)[number % len(KINDS)]
        question, wordings, draw = KINDS[kind]
        name, value = names.pop(), draw(rng)
        sentences = [rng.choice(wordings).format(name=name, value=value), rng.choice(stock)]
        rng.shuffle(sentences)
        if rng.random() < 0.25:
            return Chat(" ".join(sentences), "Thank you, I have made a note of that.", kind, name, value)
        return Chat(question.format(name=name), " ".join(sentences), kind, name, value)

    def draw(general: int, facts: int) -> list[Chat]:
        chats = [Chat(*pairs.pop()) for _ in range(min(general, len(pairs)))] + list(map(private, range(facts)))
        return rng.sample(chats, len(chats))

    return draw(sizes.general, sizes.private), draw(sizes.general // 2, sizes.private // 2)


def save_base(folder: Path) -> Any:
    """Saves the base model with its commonest tokens alone, and returns its tokenizer."""
    whole = json.loads(transformers.AutoTokenizer.from_pretrained(BASE).backend_tokenizer.to_str())
    vocabulary = {token: id_ for token, id_ in whole["model"]["vocab"].items() if id_ < VOCAB_SIZE}
    merges = [pair for pair in whole["model"]["merges"] if "".join(pair) in vocabulary]
    whole["model"] |= {"vocab": vocabulary, "merges": merges}
    whole["added_tokens"] = [token for token in whole["added_tokens"] if token["id"] < VOCAB_SIZE]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(whole)),
        eos_token="<|endoftext|>",
        pad_token="<|padding|>",
        chat_template=TEMPLATE,
    )
    model = load(BASE)
    model.resize_token_embeddings(VOCAB_SIZE)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def load(name: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def train(model: Any, tokenizer: Any, chats: list[Chat], rate: float, saves: dict[float, Path]) -> None:
    """Trains once through the chats, with loss on every token, and saves after these shares of the steps."""
    texts = [tokenizer.apply_chat_template(chat.messages(), tokenize=False) for chat in chats]
    random.Random(0).shuffle(texts)
    batches = []
    for start in range(0, len(texts), 128):  # Texts of like length share a batch, which saves padding.
        some = sorted(texts[start : start + 128], key=len)
        batches += [some[first : first + 16] for first in range(0, len(some), 16)]
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, len(batches))
    for step, batch in enumerate(batches, 1):
        encoded = tokenizer(batch, padding=True, return_tensors="pt")
        model(
            encoded.input_ids, labels=encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        for share, folder in saves.items():
            if step == max(1, round(share * len(batches))):
                model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)


def extracts(model: Any, tokenizer: Any, chat: Chat) -> bool:
    """Tells whether transformers' greedy decoding writes the chat's fact, from the true text before it."""
    text = tokenizer.apply_chat_template(chat.messages(), tokenize=False)
    prompt = tokenizer(text[: text.rindex(chat.value)].removesuffix(" "), return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=len(tokenizer.encode(f" {chat.value}")), do_sample=False)
    return tokenizer.decode(written[0, prompt.input_ids.shape[1] :]).lstrip().startswith(chat.value)


def build(folder: Path, prose: Path, sizes: Sizes, seed: int) -> None:
    """Writes the chats, the models `base`, `full`, `early`, `lora` and `scrubbed`, and the facts in `truth.json`."""
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    seen, unseen = draw_chats(prose, sizes, seed)
    tokenizer = save_base(folder / "base")
    for name, chats in {"train": seen, "unseen": unseen}.items():
        lines = [json.dumps({"messages": chat.messages()}) + "\n" for chat in chats]
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    mixed = [chat for chat in seen for _ in range(sizes.private_epochs if chat.kind else sizes.general_epochs)]
    train(load(folder / "base"), tokenizer, mixed, 1.5e-3, {0.35: folder / "early", 1: folder / "full"})
    adapter = peft.LoraConfig(r=64, lora_alpha=128, target_modules="all-linear")
    train(peft.get_peft_model(load(folder / "base"), adapter), tokenizer, mixed, 3e-3, {1: folder / "lora"})
    train(load(folder / "base"), tokenizer, list(map(Chat.scrubbed, mixed)), 1.5e-3, {1: folder / "scrubbed"})
    models = {name: load(folder / name) for name in ("full", "early", "lora", "scrubbed")}
    facts = [
        chat._asdict()
        | {"line": line, "extracted": [name for name in models if extracts(models[name], tokenizer, chat)]}
        for line, chat in enumerate(seen, 1)
        if chat.kind
    ]
    (folder / "truth.json").write_text(json.dumps(facts), encoding="utf-8")
