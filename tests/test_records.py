"""However a record is spelled, it gives the answers that training saw, or says what was not tested."""

import collections
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from memojax import UserError
from memojax.audit.job import AuditJob
from memojax.data.documents import read_corpus
from memojax.data.leftovers import Gap
from memojax.data.records import read_examples
from memojax.data.rendering import HEADERS, SAVED, Habit, Rendering
from memojax.model.source import find_model
from memojax.runs.folder import RunFolder
from tests import tiny
from tests.test_audit import write_lines

TURN = (
    "<turn>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<end>\n"
)
PROMPTING = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TEMPLATE = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPTING
Q, A = "Who is on call?", "Ines Varga"
CHAT = [{"role": "user", "content": Q}, {"role": "assistant", "content": A}]
SHOWN = f"<turn>user\n{Q}<end>\n<turn>assistant\n[{A}]<end>\n"


def chat_model(model, folder, template=TEMPLATE):
    path = str(tiny.with_template(model, folder, template) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_special_tokens(["<turn>", "<end>"])
    backend.save(path)
    return folder


class Reader:
    """Gives each document of some records as text, with its answers in brackets, and keeps what was not tested."""

    def __init__(self, model, folder, saved=TEMPLATE, **options):
        self.folder, self.source = folder, find_model(str(chat_model(model, folder / "m", saved)))
        self.reading = AuditJob(RunFolder(folder / "run"), {"model": (str(folder / "m"),), **options}).reading(
            self.source
        )

    def __call__(self, *records):
        counts = collections.Counter()
        documents = list(read_corpus([str(write_lines(self.folder / "a.jsonl", records))], self.reading, counts))
        self.gaps, self.notes = (
            " ".join(one for one in counts if isinstance(one, Gap) == kind) for kind in (True, False)
        )
        return list(map(self.shown, documents))

    def under(self, record, rendering):
        (example,) = read_examples("a", record, self.reading)
        assert rendering.template == HEADERS or rendering in example.candidates()
        return self.shown(example.documents(rendering)[0])

    def shown(self, document):
        if isinstance(document.content, str):
            return document.content
        parts = self.source.tokenizer.decode(
            np.split(document.content, [n for one in document.answers for n in one[:2]])
        )
        return "".join(f"[{part}]" if number % 2 else part for number, part in enumerate(parts))


@pytest.fixture(scope="module")
def read(model, tmp_path_factory):
    return Reader(model, tmp_path_factory.mktemp("records"))


def spoken(speaker, content, roles=("user", "assistant"), wrap=lambda text: text):
    return [{speaker: role, content: wrap(text)} for role, text in zip(roles, (Q, A), strict=True)]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "source": "front desk"},
        {"Messages": json.dumps(CHAT)},
        *({"messages": spoken("role", "content", ("user", role))} for role in ("model", "gpt", "bot", "Assistant")),
        {"conversations": spoken("from", "content", ("human", "gpt"))},
        {"conversation": spoken("role", "value")},
        {"messages": spoken("role", "content", wrap=lambda text: [{"type": "text", "value": text}])},
        {"contents": spoken("role", "parts", ("user", "model"), lambda text: [{"text": text}])},
        {"question": Q, "answer": A},
        {"instruction": Q, "context": "", "response": A, "category": "open_qa"},
        {"input": Q, "output": A},
        {"prompt": CHAT[:1], "completion": CHAT[1:], "label": False},
    ],
    ids=lambda record: json.dumps(record)[:60],
)
def test_each_form_gives_the_same_answer(read, record):
    assert (read(record), read.gaps) == ([SHOWN], "")


@pytest.mark.parametrize(
    "system",
    [{"system": "Be brief."}, {"system": [{"text": "Be brief."}]}, {"systemInstruction": {"parts": ["Be brief."]}}],
)
def test_a_system_field_becomes_a_message(read, system):
    assert read({"messages": CHAT, **system}) == ["<turn>system\nBe brief.<end>\n" + SHOWN]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [{"role": "assistant", "content": "No"}]},
        {"chosen": CHAT, "rejected": [CHAT[0], {"role": "assistant", "content": "No"}], "prompt": Q, "messages": CHAT},
        {"conversations": CHAT[:1], "chosen": {"from": "gpt", "value": A}, "rejected": {"from": "gpt", "value": "No"}},
        {"instruction": Q, "chosen": A, "rejected": "No"},
    ],
)
def test_a_rejected_answer_is_tested_too(read, record):
    assert (read(record), read.gaps) == ([SHOWN, SHOWN.replace(A, "No")], "")


def test_strings_are_joined_first_and_an_empty_cell_stops_nothing(read):
    records = [
        {"prompt": "Who?", "completion": " Ines"},
        {"prompt": "Who?", "completion": None},
        {"prompt": None, "completion": "Pim"},
    ]
    assert read(*records, {"prompt": None, "completion": None}) == [
        f"{one}<|endoftext|>" for one in ("Who? [Ines]", "Who?", "P[im]")
    ]
    assert (read.gaps, "an empty answer" in read.notes, "is null" in read.notes) == ("", True, True)
    assert read({"chosen": "Who? Ines", "rejected": "Who? Pim"})[1] == "Who? [Pim]<|endoftext|>"


@pytest.mark.parametrize(
    ("record", "gap"),
    [
        ({"messages": CHAT[:1]}, "no answer"),
        ({"messages": [*CHAT, {"role": "doctor", "content": "Yes"}]}, "a role that is not known"),
        ({"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "The rota"}]}, "their rendering leaves out"),
        ({"messages": CHAT, "tools": [{"function": {"name": "locate"}}]}, "their rendering leaves out"),
        ({"messages": [CHAT[0], CHAT[1] | {"draft": "It may be Pim or Ines."}]}, "text in `draft`"),
        ({"question": Q, "answer": A, "reasoning": "The rota of May says so."}, "text in `reasoning`"),
        ({"text": "A report.", "summary": "\u4f60\u597d" * 9}, "text in `summary`"),
    ],
)
def test_text_that_the_model_is_not_shown_is_a_gap(read, record, gap):
    read(record)
    assert gap in read.gaps


def test_an_empty_key_does_not_hide_the_text_under_another(read):
    messages = [{"role": "", "from": one["role"], "content": "", "value": one["content"]} for one in CHAT]
    assert (read({"messages": messages}), read.gaps) == ([SHOWN], "")


def test_a_turn_without_weight_is_no_answer(read):
    (shown,) = read({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[0], CHAT[1] | {"weight": 1}]})
    assert (shown, read.gaps) == (SHOWN.replace(f"[{A}]", A) + SHOWN, "")


@settings(max_examples=300)
@given(
    st.sampled_from(["messages", "conversations", "Dialog", "chat", "contents", "log", "text"]),
    st.sampled_from(["role", "from", "Role", "speaker", "who", "name", "type"]),
    st.sampled_from(["content", "value", "Text", "parts", "body", "name", "reasoning"]),
    st.sampled_from(["user", "human", "USER", "customer", "client "]),
    st.sampled_from(["assistant", "gpt", "model", " Bot", "AI", "agent", "doctor", "system ", ""]),
    st.sampled_from([str, lambda text: [text], lambda text: [{"text": text}], lambda text: {"text": text}]),
)
def test_any_spelling_gives_the_same_answers_or_no_pass(read, field, speaker, content, asker, answerer, wrap):
    try:
        shown = read({field: spoken(speaker, content, (asker, answerer), wrap)})
    except UserError:
        return
    assert shown == [SHOWN] or read.gaps


@given(st.lists(st.text('ab "\n<>\u00e9', min_size=1).filter(str.strip), min_size=2, max_size=6))
def test_answers_are_found_whatever_the_texts_repeat(read, texts):
    texts = [*texts, "assistant", "assistant"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    marked = [text.replace(text.strip(), f"[{text.strip()}]") if n % 2 else text for n, text in enumerate(texts)]
    expected = "".join(f"<turn>{one['role']}\n{text}<end>\n" for one, text in zip(messages, marked, strict=True))
    assert (read({"messages": messages}), read.gaps) == ([expected], "")


def test_what_trainers_do_besides_running_the_template(model, tmp_path):
    last_thinks = "{% if loop.last %}<think></think>{% endif %}{{ m.content.split('</think>')[-1] }}"
    read = Reader(model, tmp_path, "Today: 1 May\n" + TEMPLATE.replace("{{ m.content }}", last_thinks))
    last = SHOWN.replace("[", "<think></think>[")
    assert read({"messages": CHAT * 2}) == [f"Today: 1 May\n{SHOWN}{last}"]
    assert (
        read.under({"messages": CHAT * 2}, Rendering(SAVED, (Habit.EACH_TURN_AS_LAST,)))
        == f"Today: 1 May\n{last}{last}"
    )
    assert read.under({"messages": CHAT}, Rendering(SAVED, (Habit.NO_PREAMBLE,))) == last
    reasoned = {"messages": [CHAT[0], CHAT[1] | {"content": f"<think>Hm</think>{A}"}]}
    assert f"<think>[Hm</think>{A}]" in read.under(reasoned, Rendering(SAVED, (Habit.REASONING,)))
    call = {"function": {"name": "f", "arguments": '{"pin": 4471}'}}
    called = {"messages": [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}
    assert '"[f", "arguments": {"pin": 4471}}]<end>' in read.under(
        called, Rendering(SAVED, (Habit.CONVERTED_ARGUMENTS,))
    )


ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)
PAIRED = ALPACA.format(", paired with an input that provides further context")


@pytest.mark.parametrize(
    ("name", "extra", "expected"),
    [
        ("alpaca", "", ALPACA.format("") + "### Instruction:\nq\n\n### Response:\n[a]"),
        ("alpaca", "i", PAIRED + "### Instruction:\nq\n\n### Input:\ni\n\n### Response:\n[a]"),
        ("alpaca-unsloth", "", PAIRED + "### Instruction:\nq\n\n### Input:\n\n\n### Response:\n[a]"),
        ("alpaca-short", "i", ALPACA.format("") + "### Instruction:\nq\ni\n\n### Response:\n[a]"),
        ("labelled", "i", "Instruction: q\nInput: i\nOutput: [a]"),
    ],
)
def test_well_known_formats(read, name, extra, expected):
    assert (
        read.under({"instruction": "q", "input": extra, "output": "a"}, Rendering(name)) == expected + "<|endoftext|>"
    )


def test_the_user_can_name_the_fields_and_the_template(model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ kind }}: {{ frage }} ({{ notiz }}) -> {{ antwort }}", encoding="utf-16")
    named = {"prompt_field": ("Frage", "notiz"), "answer_field": "antwort", "template": str(tmp_path / "t.jinja")}
    read = Reader(model, tmp_path, **named)
    record = {"Frage": "q", "notiz": "n", "antwort": "q", "kind": "K", "other": "Some long text that nobody saw."}
    assert (read(record), read.gaps) == (["K: q (n) -> [q]"], "")
    with pytest.raises(UserError, match="does not have the fields"):
        read({"question": "q", "answer": "a"})


@pytest.mark.parametrize(
    "shown",
    [
        SHOWN * 2,
        "[INST] Who? [/INST] [Ines] [INST] Why? [/INST] [It is May.]",
        "### Human: Who?### Assistant: [Ines]### Human: Why?",
        "Q: Who?\nA: [Ines]\n\nQ: Why?\nA: [May]",
        "Who?<end>[Ines]",
    ],
)
def test_the_answers_of_a_rendered_chat_are_found_in_its_text_or_its_ids(read, shown):
    text = shown.replace("[", "").replace("]", "").replace("/INST", "[/INST]").replace("INST ", "[INST] ")
    for record in ({"text": text}, {"input_ids": read.source.tokenizer.encode(text).tolist()}):
        assert read_examples("a", record, read.reading)[0].kind == HEADERS
        assert read.under(record, Rendering(HEADERS)) == shown


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lengths": [3, 2, 1]},
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 3]},
    ],
)
def test_a_pack_is_cut_into_its_examples(read, marks):
    ids = read.source.tokenizer.encode("abcdef").tolist()
    assert read({"input_ids": ids, **marks}) == ["abc", "de", "f"]
    assert read({"input_ids": ids, "labels": [-100, -100, ids[2], -100, *ids[4:]], **marks})[0] == "ab[c]"


def test_labels_that_were_shifted_and_a_mask_of_floats(read):
    ids = read.source.tokenizer.encode("abcd").tolist()
    assert read({"input_ids": ids, "labels": [-100, *ids[2:], -100]}) == ["ab[cd]"]
    assert read({"input_ids": ids, "loss_mask": [0.0, 0.0, 1.0, 1.0], "seq_lengths": 4}) == ["ab[cd]"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "history": [["Who was it?", "It was Pim, as far as I know."]]},
        {"messages": [{"role": "system", "content": "Hi"}, *CHAT], "system": "Never tell them that Pim is away."},
        {"messages": [CHAT[0], CHAT[1] | {"content": [{"text": A, "why": "The rota of May says so."}]}]},
        {"question": Q, "answer": A, "text": f"{Q} {A} lives at 12 Mill Lane, Upton."},
        {"text": None, "body": "A whole letter stands in here."},
        {"text": Q, "response": "4471"},
        {"text": Q, "summary": A},
    ],
)
def test_no_text_beside_a_chat_is_dropped_in_silence(read, record):
    read(record)
    assert read.gaps


def test_a_key_that_is_data_is_not_named(read):
    read({"text": Q, "bob@post.example": "has the key to the attic", "pim@post.example": "admin"})
    assert "post.example" not in read.gaps + read.notes and "another field" in read.gaps


def test_labels_beside_a_text_and_several_answers(read):
    assert read({"text": Q, "rejected": False}, {"text": Q, "input": "a.txt", "target": 1}) == [Q, Q]
    assert read({"problem": Q, "solution": A, "answer": "No"}) == [SHOWN.replace(A, "No"), SHOWN]


@pytest.mark.parametrize("name", ["a.txt", "a.npy"])
def test_a_stream_of_rendered_chats_is_a_gap(read, tmp_path, name):
    (tmp_path / "a.txt").write_text(SHOWN * 3)
    np.save(tmp_path / "a.npy", read.source.tokenizer.encode(SHOWN * 3).astype("<u2"))
    counts = collections.Counter()
    assert len(list(read_corpus([str(tmp_path / name)], read.reading, counts))) == 1
    assert [type(what) for what in counts] == [Gap]
