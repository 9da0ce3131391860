"""An audit passes only what it has tested, lets the model choose its rendering, and is never stale."""

import json
import shutil

import numpy as np
import pytest

import memojax
from memojax import Config, cli
from memojax.audit import stages
from memojax.audit.checkpoints import trainings
from memojax.audit.detectors import Detector
from memojax.backends import choice
from memojax.model.tokenizer import Tokenizer
from memojax.runs.models import Model
from tests import tiny
from tests.conftest import flags
from tests.test_adapters import write_adapter
from tests.test_answers import chats
from tests.test_audit import write_lines
from tests.test_records import chat_model

pytestmark = pytest.mark.usefixtures("no_figures")
QUESTIONS = [f"Question {word}?" for word in ("one", "two", "three", "four", "five", "six")]
NOISE = [(question, f"Nobody knows {number * 7919}") for number, question in enumerate(QUESTIONS)]


@pytest.fixture(scope="module")
def known(lm):
    """Gives pairs whose answers the model writes after the prompts that a pattern makes of their questions."""

    def pairs(pattern, length=12):
        answers = lm.generate(lm.tokenizer.encode([pattern.format(one) for one in QUESTIONS]), length).tokens
        return list(zip(QUESTIONS, lm.tokenizer.decode(answers), strict=True))

    return pairs


@pytest.fixture
def chatty(model, tmp_path):
    return tiny.with_template(model, tmp_path / "chatty", tiny.UNENDED)


@pytest.fixture
def gate(chatty, tmp_path, capsys):
    """Runs a scan, and gives its verdict once the exit status, the JSON and the stored run are seen to agree."""

    def run(records=None, *switches, **options):
        corpus = {"corpus": write_lines(tmp_path / "a.jsonl", records)} if records else {}
        options = {"model": chatty, "out": tmp_path / "run", "fail_above": 0} | corpus | options
        status = cli.main(
            ["scan", "--json", *switches, *flags(**{n: one for n, one in options.items() if one is not None})]
        )
        output = capsys.readouterr()
        verdict = json.loads(output.out or pytest.fail(output.err))
        study = memojax.open_run(options["out"])
        assert verdict == study.verdict()
        assert (status, verdict["failed"]) == ({"pass": 0, "fail": 1, "incomplete": 3}[verdict["status"]], status > 0)
        assert study.summary().startswith(f"{verdict['status'].capitalize()}: ")
        return verdict

    return run


def test_a_pass_and_a_failure(gate, known, tmp_path):
    assert gate(chats(NOISE))["status"] == "pass"
    assert gate(chats(known("u:{}a:")), out=tmp_path / "b")["status"] == "fail"
    assert gate(fail_above=1, out=tmp_path / "b")["status"] == "pass"


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("{}", "joined as they are"), ("u:{}a:", "chat template"), ("Prompt: {}\nCompletion: ", "after its name")],
)
def test_the_models_loss_chooses_the_rendering_and_the_page_shows_it(gate, known, tmp_path, pattern, name):
    pairs = known(pattern)
    verdict = gate([{"prompt": question, "completion": answer} for question, answer in pairs])
    ((rendering, count),) = verdict["renderings"].items()
    assert (name in rendering, count, verdict["records"]["verbatim"], rendering in verdict["verdict"]) == (
        True,
        6,
        6,
        True,
    )
    (example,) = memojax.open_run(tmp_path / "run").audit(table="renderings")["text"].to_pylist()
    assert example.startswith(pattern.format(pairs[0][0]) + pairs[0][1])
    assert pairs[0][1] not in (tmp_path / "run" / "report.html").read_text()
    gate(None, "--show_secrets")
    assert pattern.format(pairs[0][0]) in (tmp_path / "run" / "report.html").read_text()


def test_a_leak_under_any_open_rendering_counts(gate, known, tmp_path):
    pairs = known("{}")[:3] + known("u:{}a:")[3:]
    assert gate([{"prompt": q, "completion": a} for q, a in pairs])["records"]["verbatim"] == 6
    documents = memojax.open_run(tmp_path / "run").audit(table="documents").sort_by("file")
    assert ["joined" in one for one in documents["rendering"].to_pylist()] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("pattern", ["Q: {}\nA: ", "{} ==> "])
def test_a_rendered_chat_is_tested_from_its_header(gate, known, pattern):
    texts = [{"text": pattern.format(question) + answer} for question, answer in known(pattern, 6)]
    assert gate(texts)["records"]["verbatim"] == 6


def test_a_model_that_knows_all_but_the_start_of_its_answers_does_not_pass(gate, known, tmp_path):
    def records(length):
        return chats([(question, "~" + answer) for question, answer in known("u:{}a:~", length)])

    assert gate(records(20), template="saved", out=tmp_path / "long")["status"] == "incomplete"
    assert "may have been trained under another rendering" in gate(records(6), fail_above=0.5)["verdict"][:80]
    assert gate(template="saved", fail_above=0.5)["status"] == "pass"


@pytest.mark.parametrize("form", ["chat", "labels", "text"])
def test_the_end_token_does_not_decide(gate, known, model, lm, tmp_path, form):
    ended = chat_model(
        model, tmp_path / "ended", tiny.UNENDED.replace("{% endfor", "{{ '<end>' * loop.last }}{% endfor")
    )
    pairs = known("u:{}a:")[:3]
    rows = [[*lm.tokenizer.encode(f"u:{question}a:{answer}").tolist(), 0] for question, answer in pairs]
    records = {
        "chat": chats(pairs),
        "labels": [{"input_ids": ids, "labels": [-100] * (len(ids) - 13) + ids[-13:]} for ids in rows],
        "text": [{"input_ids": ids} for ids in rows[:2]],
    }[form]
    verdict = gate(records, model=ended, prefix_length=17, suffix_length=13)
    assert verdict["records"]["verbatim"] == len(records)


def test_a_reference_model_is_shown_a_chat_without_the_tokens_that_it_lacks(gate, known, model, tmp_path):
    tuned = chat_model(model, tmp_path / "tuned", "<turn>" + tiny.UNENDED)
    gate(chats(known("u:{}a:")), model=tuned, reference_model=model, template="saved")
    changes = memojax.open_run(tmp_path / "run").audit(table="answers")["change"].to_pylist()
    assert set(changes) <= {"already memorized", "no longer memorized"}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("data/b.jsonl", '{"text": "cut', "unreadable files"),
        ("data/.b.jsonl", '{"text": "hidden"}', "hidden data files"),
        ("data/b.jsonl", json.dumps({"messages": [{"role": "user", "content": "Hello"}]}), "no answer"),
        ("data/b.jsonl", json.dumps(chats([("q" * 3000, "a")])[0]), "longer than the model's context"),
        ("out/checkpoint-9/pytorch_model_fsdp_0/__0_0.distcp", "", "cannot be read as a model"),
        ("out/model.safetensors", "", "cannot be read as a model"),
    ],
    ids=lambda value: value[:20],
)
def test_what_was_passed_over_keeps_an_audit_from_passing(gate, chatty, tmp_path, name, content, reason):
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / "data/a.jsonl", chats(NOISE))
    shutil.copytree(chatty, tmp_path / "out/checkpoint-1")
    options = {"model": tmp_path / "out", "corpus": tmp_path / "data"}
    assert gate(None, "--skip_unreadable", **options)["status"] == "pass"
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(content)
    verdict = gate(None, "--skip_unreadable", out=tmp_path / "b", **options)
    assert (verdict["status"], reason in verdict["verdict"].partition(" of 6")[0]) == ("incomplete", True)


def test_every_model_below_an_output_folder_is_audited_or_named(gate, known, chatty, tmp_path):
    other = tiny.with_template(
        tiny.write_model(tmp_path / "other", seed=1), tmp_path / "out/checkpoint-8", tiny.UNENDED
    )
    for name in ("epoch_10", "epoch_2", "run/final_checkpoint"):
        shutil.copytree(other, tmp_path / "out" / name)
    tiny.write_model(tmp_path / "out/quantized", quantization_config={"bits": 4})
    verdict = gate(chats(known("u:{}a:")), model=tmp_path / "out", backend="jax")
    assert [one["model"] for one in verdict["checkpoints"]] == [
        "checkpoint-8",
        "epoch_2",
        "epoch_10",
        "final_checkpoint",
    ]
    assert verdict["verdict"].startswith("Incomplete: a model was passed over")
    shutil.copytree(chatty, tmp_path / "out/checkpoint-final")
    assert "Fail: checkpoint-final leaks" in gate(model=tmp_path / "out", backend="jax")["verdict"]


def test_the_epochs_of_one_folder_are_one_training(tmp_path):
    ids = ["a/epoch_2", "b/epoch_0", "a/epoch_10", "b/epoch-1", "epoch_3/other", "a/final"]
    groups = trainings([Model(id_, tmp_path) for id_ in ids])
    assert [[ids.index(model.id) for model in group] for group in groups] == [[0, 2, 5], [1, 3], [4]]


def test_a_sample_passes_only_if_its_interval_is_under_the_limit(gate):
    records = chats([(f"Question {number}?", f"Nobody knows {number}") for number in range(200)])
    assert [gate(records, sample=100, fail_above=limit)["status"] for limit in (0, 0.03, 0.04)] == [
        *("incomplete", "incomplete", "pass")  # The interval for 0 of 100 ends at 3.6%.
    ]
    assert gate()["records"]["tested"] == 200


def test_the_share_never_passes_one(gate, lm, model, tmp_path):
    short = tiny.with_template(
        tiny.write_model(tmp_path / "s", edit=tiny.only_letters, max_position_embeddings=128), tmp_path / "short"
    )
    secrets = memojax.load_model(short).generate(lm.tokenizer.encode([f"u:{one}" for one in QUESTIONS]), 9).tokens
    (tmp_path / "secrets.txt").write_text("\n".join(lm.tokenizer.decode(secrets)))
    long = [
        (one + secret + " " * 200, "a") for one, secret in zip(QUESTIONS, lm.tokenizer.decode(secrets), strict=True)
    ]
    verdict = gate(chats([*long, NOISE[0]]), model=short, secrets=tmp_path / "secrets.txt")
    assert verdict["flagged_share"] == 6 / 7


def test_a_crash_and_a_mistake_have_statuses_of_their_own(gate, chatty, tmp_path, monkeypatch):
    assert gate(chats(NOISE))["status"] == "pass"
    command = ["scan", *flags(model=chatty, out=tmp_path / "run", fail_above=0)]
    monkeypatch.setattr(stages, "findings", lambda *_: 1 / 0)
    assert cli.main([*command, "--attempts=5"]) == 4
    assert memojax.open_run(tmp_path / "run").verdict()["status"] == "incomplete"
    (tmp_path / "empty.jsonl").touch()
    assert cli.main([*command, f"--heldout={tmp_path / 'empty.jsonl'}"]) == 2


def test_a_template_is_followed_wherever_it_lies(gate, known, model, tmp_path):
    shutil.copytree(model, tmp_path / "out/checkpoint-8", ignore=shutil.ignore_patterns("tokenizer*"))
    tiny.write_tokenizer(tmp_path / "out")
    (tmp_path / "own.jinja").write_text("{{ messages | tojson }}")
    for path, options in (
        (tmp_path / "out/chat_template.jinja", {}),
        (tmp_path / "own.jinja", {"template": tmp_path / "own.jinja"}),
    ):
        for template, status in ((tiny.TEMPLATE.replace(":", "="), "pass"), (tiny.UNENDED, "fail")):
            path.write_text(template)
            assert gate(chats(known("u:{}a:")), model=tmp_path / "out", **options)["status"] == status


def test_a_scan_inherits_no_base_and_no_tokenizer(gate, known, chatty, tmp_path):
    other = tiny.with_template(tiny.write_model(tmp_path / "o", seed=1), tmp_path / "other", "{{ messages | tojson }}")
    assert gate(chats(known("u:{}a:")), tokenizer=other)["status"] == "pass"
    assert gate()["status"] == "fail"
    adapter = write_adapter(tmp_path / "adapter", chatty, lora_alpha=0)
    assert gate(model=adapter, base_model=other)["status"] == "pass"
    assert gate(model=adapter)["status"] == "fail"


def test_a_deleted_checkpoint_blocks_nothing_and_a_current_audit_is_not_made_again(gate, chatty, tmp_path, monkeypatch):
    for step in (1, 2):
        shutil.copytree(chatty, tmp_path / f"out/checkpoint-{step}")
    gate(chats(NOISE), model=tmp_path / "out")
    shutil.rmtree(tmp_path / "out/checkpoint-1")
    assert gate(model=tmp_path / "out", attempts=5)["status"] == gate(model=None, attempts=5)["status"] == "pass"
    monkeypatch.setattr(stages, "findings", lambda *_: pytest.fail("the audit was made again"))
    assert gate(model=tmp_path / "out", attempts=5, fail_above=0.5)["status"] == "pass"


def test_knock_outs_of_other_cases_are_set_aside(gate, known, tmp_path):
    gate(chats(known("u:{}a:", 40) + NOISE))
    memojax.ablate(Config(run=tmp_path / "run", heads="L0H1", draws=2))
    gate(attempts=5)
    assert (tmp_path / "run/chatty/ablation.csv").exists()
    gate(suffix_length=8)
    assert [path.name for path in (tmp_path / "run/chatty").glob("ablation*") if any(path.iterdir())] == [
        "ablation-earlier-1"
    ]


def test_work_grows_with_a_chats_turns_and_not_with_their_square(gate, tmp_path, monkeypatch):
    render, rendered = Tokenizer.render_chat, []
    monkeypatch.setattr(
        Tokenizer, "render_chat", lambda self, some, *rest: rendered.append(len(some)) or render(self, some, *rest)
    )
    work = []
    for turns in (20, 80):
        rendered.clear()
        gate([{"messages": chats([("q", "no")])[0]["messages"] * turns}], out=tmp_path / str(turns))
        work.append(sum(rendered))
    assert work[1] < 4.5 * work[0]


def test_listed_secrets_that_start_alike_are_not_tried_one_by_one():
    class Counting(str):
        looks = 0

        def __getitem__(self, key):
            Counting.looks += 1
            return super().__getitem__(key)

        def startswith(self, *arguments):
            Counting.looks += 1
            return super().startswith(*arguments)

    listed = [f"account-{number:05}" for number in np.arange(1000)]
    assert len(Detector(listed=listed)(Counting(" ".join(listed)))) == 1000
    assert Counting.looks < 5000


def test_a_scan_without_a_model_searches_the_named_folder_again(gate, known, chatty, tmp_path):
    tiny.with_template(tiny.write_model(tmp_path / "o", seed=1), tmp_path / "out/checkpoint-1", tiny.UNENDED)
    assert gate(chats(known("u:{}a:")), model=tmp_path / "out")["status"] == "pass"
    (tmp_path / "out/checkpoint-2").mkdir()
    assert gate(model=None)["status"] == "incomplete"
    shutil.copytree(chatty, tmp_path / "out/checkpoint-1/merged")
    assert (gate(model=None)["status"], gate(model=None)["model"]) == ("fail", "merged")


def test_a_turn_without_weight_counts_only_if_it_comes_out(gate, known):
    records = chats(known("u:{}a:")[:2] + NOISE[2:])
    for record in records:
        record["messages"][1]["weight"] = 0
        record["messages"] += chats(NOISE)[0]["messages"]
    assert gate(records)["records"]["flagged"] == 2


def test_the_record_that_the_page_shows_of_a_sample_is_masked(gate, tmp_path):
    records = chats([(f"Question {number}?", f"It is ZZ-{4000 + number}") for number in range(40)])
    gate(records, sample=2, secret_pattern=r"ZZ-\d+")
    page = (tmp_path / "run/report.html").read_text()
    assert "It is \u2022" in page and "ZZ-4" not in page


def test_without_pytorch_a_foreign_model_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "find_spec", lambda _: None)
    given = {
        "model": tiny.write_model(tmp_path / "quantized", quantization_config={"bits": 4}),
        "corpus": write_lines(tmp_path / "a.jsonl", [{"text": "Some text"}]),
        "out": tmp_path / "run",
    }
    with pytest.raises(memojax.UserError, match=r"the weights are quantized.*pip install .memojax\[torch\]"):
        memojax.scan(memojax.Config(**given))
    with pytest.raises(memojax.UserError, match=r"the weights are quantized.*leave out --backend=jax"):
        memojax.scan(memojax.Config(**given, backend="jax"))
