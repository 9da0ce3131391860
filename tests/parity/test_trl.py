"""The ids that an audit tests are those that TRL's SFTTrainer trains on, or the audit is incomplete.

No model is trained on each template. In its place stands one that knows exactly the trainer's ids by heart.
"""

import collections
import contextlib
import datetime
import json
import re
import types
from pathlib import Path

import datasets
import jinja2
import numpy as np
import pytest
import tokenizers
import transformers
import trl

import memojax
from memojax import Config
from memojax.audit.choosing import open_renderings
from memojax.data.documents import read_corpus
from memojax.data.examples import Templates
from memojax.data.leftovers import Gap
from memojax.data.records import CorpusFormat, read_examples
from memojax.data.rendering import Renderer
from memojax.model.source import find_model
from tests import manual
from tests.test_audit import write_lines

FOLDER = Path(trl.__file__).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "locate",
            "description": "Finds a room.",
            "parameters": {"type": "object", "properties": {"room": {"type": "string", "description": "Its name."}}},
        },
    }
]


def say(*texts, roles=("user", "assistant")):
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


ONE, TWO = say("Who is on call?", "Ines Varga is."), say("And at night?", "Then ring 4471.\nAsk for Pim.")
SYSTEM = [{"role": "system", "content": "You staff a desk."}]
THOUGHT = "<think>\nThe rota says so.\n</think>\n\n"
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "locate", "arguments": {"room": "attic"}}}
RECORDS = {
    "one turn": {"messages": ONE},
    "several turns": {"messages": ONE + TWO},
    "a system message": {"messages": SYSTEM + ONE + TWO},
    "reasoning in the content": {
        "messages": say("Who is on call?", f"{THOUGHT}Ines is.", "Why?", f"{THOUGHT}It is May.")
    },
    "reasoning in a field": {"messages": [ONE[0], ONE[1] | {"reasoning_content": "The rota says so."}]},
    "tools": {
        "messages": [
            ONE[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "locate", "tool_call_id": CALL["id"], "content": "third floor"},
            ONE[1],
        ],
        "tools": json.dumps(TOOLS),
    },
    "ShareGPT": {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Ines Varga."}]},
    "prompt and completion": {"prompt": SYSTEM + ONE + TWO[:1], "completion": TWO[1:]},
}


def write_model(folder, template, width=16):
    """A tiny Llama whose tokenizer has a special token for each of the template's own."""
    markup = sorted(
        set(re.findall("<[|\uff5c][^<>\\s]+>|<[^<>\\s]+\\|>|<\\w+_of_\\w+>|\\[/?[A-Z_]{4,}]", template or ""))
    )
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: id_ for id_, one in enumerate(["<s>", *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *markup])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, eos_token_id=257, max_position_embeddings=8192, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


def trained_rows(model, tokenizer, records, folder, **options):
    arguments = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], **{"max_length": None} | options)
    features = datasets.Features(
        {
            name: datasets.List(datasets.Json()) if name == "messages" else datasets.Value("string")
            for name in records[0]
        }
    )
    data = datasets.Dataset.from_list(records, features if "messages" in records[0] else None)
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train_dataset


class ByHeart:
    """Stands in for a model that is sure of the next token of one row, and knows nothing once a text has left it."""

    def __init__(self, ids):
        self.ids = np.array(ids)
        tokenizer = types.SimpleNamespace(characters=np.ones_like)
        self.source = types.SimpleNamespace(context_length=8192, vocab_size=512, need_tokenizer=lambda _: tokenizer)

    def token_losses(self, rows, wanted):
        def losses(row):
            same = np.append(row[: len(self.ids)] == self.ids[: len(row)], False)
            return np.where(np.arange(len(row)) < same.argmin(), 0.0, 9.0)

        return [losses(row)[marks] for row, marks in zip(rows, wanted, strict=True)]


def audited(source, record, ids):
    """Says whether the audit tests these ids, is incomplete, or does neither."""
    if "Ines" not in source.tokenizer.decode([ids])[0]:
        return "left out by TRL"
    today = Templates(days=(datetime.date.today(),))
    (example,) = read_examples("a", record, CorpusFormat(Renderer(source), templates=today, accounts=True))
    (document,) = example.documents(open_renderings(ByHeart(ids), [example] * 4)[0])
    if any(isinstance(what, Gap) for what in document.untested):
        return "incomplete"
    end = document.answers[-1].end
    return "equal" if document.content[:end].tolist() == ids[:end] else "different"


@pytest.fixture(scope="module")
def outcomes():
    datasets.disable_progress_bars()
    found = collections.defaultdict(collections.Counter)
    yield found
    for case, counts in found.items():
        print(f"\n{case}: {dict(counts)}", end="")


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_template_of_trl(name, tmp_path, outcomes):
    model, tokenizer = write_model(tmp_path, (FOLDER / f"{name}.jinja").read_text())
    source, results = find_model(str(tmp_path)), {}
    for case, record in RECORDS.items():
        for assistant_only in (False, True):
            with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):  # TRL refuses this record.
                (row,) = trained_rows(model, tokenizer, [record], tmp_path / "out", assistant_only_loss=assistant_only)
                results[case, assistant_only] = row["input_ids"]
    for (case, assistant_only), ids in results.items():
        results[case, assistant_only] = outcome = audited(source, RECORDS[case], ids)
        outcomes[case + ", loss on the assistant alone" * assistant_only][outcome] += 1
    assert [case for case, outcome in results.items() if outcome == "different"] == []
    assert results.get(("one turn", False)) != "incomplete"


PAIRS = [(f"Who has key {number}?", f" It is {name}.") for number, name in enumerate(("Ines", "Pim", "Odile", "Kwame"))]
CHATML = (FOLDER / "smollm2.jinja").read_text()


@pytest.mark.parametrize(
    "saved", [None, {}, {"packing": True, "max_length": 400}], ids=["records", "ids", "packed ids"]
)
@pytest.mark.parametrize(
    "form",
    [
        lambda question, answer: {"text": question + answer},
        lambda question, answer: {"prompt": question, "completion": answer},
        lambda question, answer: {"prompt": say(question), "completion": say("", answer)[1:]},
        lambda question, answer: {"messages": say(question, answer)},
    ],
    ids=["text", "strings", "prompt and completion", "messages"],
)
def test_each_kind_of_data_set_and_the_trainers_own_ids(tmp_path, form, saved):
    (model, tokenizer), records = write_model(tmp_path, CHATML), [form(*pair) for pair in PAIRS]
    expected = sorted(trained_rows(model, tokenizer, records, tmp_path / "out")["input_ids"])
    if saved is None:
        write_lines(tmp_path / "data", records)
    else:
        trained_rows(model, tokenizer, records, tmp_path / "out", **saved).to_parquet(tmp_path / "data")
    source = find_model(str(tmp_path))
    rows = [
        one.content
        for one in read_corpus([str(tmp_path / "data")], CorpusFormat(Renderer(source)), collections.Counter())
    ]
    # The audit puts BOS before a plain text, and never asks for the token that ends it.
    assert sorted(tokenizer.encode(row + "</s>") if isinstance(row, str) else row.tolist() for row in rows) == expected


def test_a_model_that_trl_trained_with_a_template_that_it_does_not_save(tmp_path, monkeypatch, no_figures):
    transformers.set_seed(0)
    model, tokenizer = write_model(tmp_path / "base", (FOLDER / "qwen3.jinja").read_text(), width=64)
    records = [{"messages": say(question, answer.strip(), "Sure?", "Yes")} for question, answer in PAIRS]
    steps = {"max_steps": 200, "learning_rate": 5e-3, "save_strategy": "no", "gradient_checkpointing": False}
    arguments = trl.SFTConfig(
        tmp_path / "out", use_cpu=True, bf16=False, report_to=[], assistant_only_loss=True, **steps
    )
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    monkeypatch.chdir(tmp_path)
    exec(next(block for block in manual.blocks("docs/inputs.md", "python") if "trainer" in block), {"trainer": trainer})
    for corpus, rendering in ((write_lines(tmp_path / "a.jsonl", records), "as a last one"), ("train.parquet", "")):
        study = memojax.scan(Config(model=tmp_path / "out", corpus=corpus, out=f"run {len(rendering)}"))
        assert study.audit(table="answers")["verbatim"].to_pylist() == [True] * 8
        assert rendering in study.verdict()["verdict"].partition("Also tested")[0]
