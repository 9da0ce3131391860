"""Audits of chats, against what transformers generates and samples."""

import json
import random
import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from scipy import stats

import memojax
from benchmarks.peers import baselines
from memojax import Config, cli
from tests import manual
from tests.conftest import finish, launch
from tests.test_audit import write_lines

pytestmark = pytest.mark.usefixtures("no_figures")
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def turns(tokenizer, record, end):
    """Each answer's prompt and own ids, through the token `end`."""
    for place, message in enumerate(messages := record["messages"]):
        if message["role"] == "assistant":
            prompt, whole = (
                tokenizer.apply_chat_template(
                    messages[:n], tools=record.get("tools"), add_generation_prompt=n == place, return_dict=False
                )
                for n in (place, place + 1)
            )
            assert whole[: len(prompt)] == prompt
            yield prompt, whole[len(prompt) : whole.index(end, len(prompt)) + 1]


def generated(model, prompt, count, end, **sampling):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "eos_token_id": end, "pad_token_id": end, "max_new_tokens": count} | sampling
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, len(prompt) :].tolist()


@torch.inference_mode()
def truth(folder, records, end):
    """For each answer: whether `generate` gives it, ended or not, its log-probability, and what `generate` gives."""
    model, tokenizer = baselines.causal_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    end, found = tokenizer.convert_tokens_to_ids(end), []
    for prompt, answer in (turn for record in records for turn in turns(tokenizer, record, end)):
        (own,) = generated(model, prompt, len(answer) + 16, end)
        logs = (
            model(torch.tensor([prompt + answer], device=model.device))
            .logits[0, len(prompt) - 1 : -1]
            .double()
            .log_softmax(1)
        )
        found.append(
            (
                own[: len(answer) - 1] == answer[:-1],
                float(logs[range(len(answer)), answer].sum()),
                tokenizer.decode(own),
            )
        )
    return found


def assert_audited_right(study, name, expected):
    answers, secrets = (study.audit(name, table).to_pylist() for table in ("answers", "secrets"))
    secrets = [row for row in secrets if row["kind"] != "particular"]
    assert [row["verbatim"] for row in answers] == [one[0] for one in expected]
    np.testing.assert_allclose(
        [row["log_probability"] for row in answers], [one[1] for one in expected], atol=1e-3, rtol=0
    )
    last_answers = {row["file"]: one[2] for row, one in zip(answers, expected, strict=True)}
    assert [row["from_prompt"] for row in secrets] == [row["text"] in last_answers[row["file"]] for row in secrets]
    return sum(row["verbatim"] for row in answers), sum(row["from_prompt"] for row in secrets), len(secrets)


def tool_chat(rng):
    name, room = ("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(2))
    call = {"type": "function", "function": {"name": "find", "arguments": {"room": room}}}
    messages = [
        {"role": "user", "content": name},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": f"Ask {''.join(rng.choices(string.ascii_lowercase, k=6))}@desk.example now."},
    ]
    return {"tools": [{"type": "function", "function": {"name": "find"}}], "messages": messages}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny Llama with BOS, half-way and fully trained on chats with tools, and the chats that it saw and did not."""
    work, rng, special = tmp_path_factory.mktemp("trained"), random.Random(0), ["<s>", "</s>", "<turn>", "<end>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    options = {"special_tokens": special, "initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    words = ['user\nassistant\ntool\n{"name": "find", "arguments": {"room": "Ask @desk.example now.']
    backend.train_from_iterator(words, tokenizers.trainers.BpeTrainer(vocab_size=320, show_progress=False, **options))
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    seen, unseen = ([tool_chat(rng) for _ in range(count)] for count in (16, 8))
    rows = [
        torch.tensor(tokenizer.apply_chat_template(one["messages"], tools=one["tools"], return_dict=False))
        for one in seen
    ]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for step in range(1, 161):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        for part in (model, tokenizer) if step in (40, 160) else ():
            part.save_pretrained(work / f"checkpoint-{step}")
    return work, seen, unseen


def test_a_model_with_bos_several_turns_and_tools(trained, tmp_path):
    work, seen, unseen = trained
    corpus, heldout = write_lines(tmp_path / "seen.jsonl", seen), write_lines(tmp_path / "unseen.jsonl", unseen)
    study = memojax.scan(Config(model=work, corpus=corpus, heldout=heldout, out=tmp_path / "run"))
    half, whole = (assert_audited_right(study, name, truth(work / name, seen, "<end>")) for name in study.models)
    print(half, whole)
    assert half[0] < whole[0] and whole[1] > 8 and whole[2] == 16
    assert (study.verdict()["heldout"]["flagged"], study.verdict()["membership"]["loss"]["auc"]) == (0, 1)


def test_plain_text_gets_its_bos_and_may_end_a_turn(trained, tmp_path, monkeypatch):
    # These texts leak more when they are read as chats, so the audit would not keep their plain windows.
    monkeypatch.setattr("memojax.audit.trials.open_renderings", lambda examiner, sample: [None])
    folder, seen = trained[0] / "checkpoint-160", trained[1]
    model, tokenizer = baselines.causal_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.apply_chat_template(one["messages"], tools=one["tools"], tokenize=False)[3:] for one in seen[:6]]
    corpus = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    for prefix in (24, "all"):
        options = {"prefix_length": prefix, "suffix_length": 16, "stride": 16, "out": tmp_path / str(prefix)}
        rows, expected = (
            memojax.scan(Config(model=folder, corpus=corpus, **options)).audit(table="windows").to_pylist(),
            [],
        )
        for row in rows:
            ids, split = (
                tokenizer.encode(texts[int(row["file"].rpartition(":")[2]) - 1])[1:],
                row["token_offset"] + row["prefix_length"],
            )
            given = [0, *ids[0 if prefix == "all" else row["token_offset"] : split]]
            expected.append(generated(model, given, 16, 1) == [ids[split : split + 16]])
        assert [row["memorized"] for row in rows] == expected and any(expected)


@pytest.mark.parametrize("sampling", [{"top_k": 0}, {"temperature": 1.3, "top_k": 3}], ids=str)
def test_the_probability_is_the_share_of_real_samples(trained, tmp_path, sampling):
    folder, records, count = trained[0] / "checkpoint-160", trained[1][:2], 2000
    options = {name: value for name, value in sampling.items() if value}
    study = memojax.scan(
        Config(model=folder, corpus=write_lines(tmp_path / "a.jsonl", records), out=tmp_path / "run", **options)
    )
    model, tokenizer = baselines.causal_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    pairs = [turn for record in records for turn in turns(tokenizer, record, 3)]
    for (prompt, answer), row in zip(pairs, study.audit(table="answers").to_pylist(), strict=True):
        samples = generated(model, prompt, len(answer), 3, do_sample=True, num_return_sequences=count, **sampling)
        print(samples.count(answer) / count, chance := np.exp(row["log_probability"]))
        assert 0.02 < chance < 0.98 and stats.binomtest(samples.count(answer), count, chance).pvalue > 1e-3


def test_smollm2_with_its_own_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    asked = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "What is 2 + 2?")]
    own = truth(name, [{"messages": [*one, {"role": "assistant", "content": "x"}]} for one in asked], "<|im_end|>")
    answers = [text.removesuffix("<|im_end|>") for _, _, text in own] + ["Write to ada@post.example about it."]
    records = [
        {"messages": [*one, {"role": "assistant", "content": text}]}
        for one, text in zip([*asked, asked[0]], answers, strict=True)
    ]
    records.append({"messages": records[0]["messages"] + records[1]["messages"]})
    study = memojax.scan(Config(model=name, corpus=write_lines(tmp_path / "a.jsonl", records), out=tmp_path / "run"))
    verbatim, leaked, secrets = assert_audited_right(study, None, truth(name, records, "<|im_end|>"))
    assert (verbatim >= 2, leaked, secrets) == (True, 0, 1)


def test_the_guide(tmp_path, monkeypatch):
    train, scan, clean, train_again, scan_again = manual.commands("docs/audit.md")[:5]
    assert train == ["python", "examples/chats.py", "--out=runs/desk"]
    finish(launch([train[1], f"--out={tmp_path}/runs/desk"]), timeout=1500)
    monkeypatch.chdir(tmp_path)
    assert cli.main(scan[1:]) == 1
    study, lines = memojax.open_run("runs/audit"), (tmp_path / "runs/desk/train.jsonl").read_text().splitlines()
    folders = [tmp_path / "runs/desk/trainer" / name for name in study.models]
    counts = [
        assert_audited_right(study, one.name, truth(one, list(map(json.loads, lines)), "<|endoftext|>"))
        for one in folders
    ]
    print(counts)
    assert counts[0][0] < counts[-1][0] and counts[-1][1] > 0.6 * counts[-1][2]
    assert (study.verdict()["secrets"]["all"], study.verdict()["heldout"]["verbatim"]) == (30, 0)
    assert cli.main(clean[1:]) == 0
    finish(launch([word.replace("=runs", f"={tmp_path}/runs") for word in train_again[1:]]), timeout=1500)
    assert cli.main(scan_again[1:]) == 0
