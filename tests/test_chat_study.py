"""A study and knock-outs of a chat audit, whose classes are held-out, private and stock answers."""

import collections
import json
import shutil

import pytest

import memojax
from memojax import Config, UserError
from tests import tiny
from tests.test_audit import write_lines

pytestmark = pytest.mark.usefixtures("no_figures")

EACH = 18
TEAMS = ("sales", "<b>legal")


@pytest.fixture(scope="module")
def world(model, lm, tmp_path_factory):
    """Chats by their kind. The model writes all answers that are not held out, and the stock ones are allowed.

    A chat with its answer fills a window, except for a long one, whose window lacks the start of the question.
    """
    work = tmp_path_factory.mktemp("chats")
    questions = lm.tokenizer.decode(tiny.random_windows(3 * EACH + 2)[:, :52])
    written = lm.generate(lm.tokenizer.encode([f"u:{question}a:" for question in questions]), 40).tokens
    answers = lm.tokenizer.decode([*written[: 2 * EACH, :8], *written[2 * EACH : -EACH], *written[:EACH, 7::-1]])
    chats = [
        {
            "team": TEAMS[n % 3 == 0],
            "n": n,
            "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
        }
        for n, (q, a) in enumerate(zip(questions, answers, strict=True))
    ]
    (work / "allow.txt").write_text("".join(f"{answer}\n" for answer in answers[:EACH]))
    return {
        "model": tiny.with_template(model, work / "chatty", tiny.UNENDED),
        "reference_model": tiny.write_model(work / "before", seed=1),
        "corpus": write_lines(work / "corpus.jsonl", chats[:-EACH]),
        "heldout": write_lines(work / "heldout.jsonl", chats[-EACH:]),
        "allow": work / "allow.txt",
    }


def chats_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def classes_of(audit):
    """The class of each chat of the corpus, by its line. The audit need not flag every string of random characters."""
    rows = sorted(audit.audit(table="documents").to_pylist(), key=lambda row: int(row["file"].rpartition(":")[2]))
    classes = ["Private" if row["flagged"] else "Stock" for row in rows]
    assert classes[:EACH] == ["Stock"] * EACH and classes.count("Private") >= EACH
    return classes


def test_a_study_needs_no_flag_and_shows_no_text(world, lm, tmp_path):
    classes = classes_of(memojax.scan(Config(**world, out=tmp_path / "run")))
    study = memojax.run(Config(out=tmp_path / "run", epochs=1))
    chats = chats_of(world["corpus"]) + chats_of(world["heldout"])
    texts = ["u:{}a:{}".format(*(message["content"] for message in chat["messages"])) for chat in chats]
    truth = dict(zip(texts, classes + ["Non-Memo"] * EACH, strict=True))
    rows = {row["sequence_id"]: row for row in study.samples().to_pylist()}
    shown = {"Non-Memo": "Non-Memo", "Private[audit_class==Private]": "Private", "Others": "Stock"}
    chosen = study.selection().to_pylist()
    assert len(chosen) >= 3 * 15
    for one in chosen:
        (text,) = lm.tokenizer.decode([rows[one["sequence_id"]]["tokens"]])
        assert truth[text] == shown[one["class"]]
    summary = " ".join(study.summary().split())
    assert "Non-Memo, Private, Stock" in summary and "2 answers left out" in summary
    assert json.loads((study.path / "chatty/examples.json").read_text())["examples"] == []
    assert not [name for name in study.figures if "example" in name]
    assert memojax.run(Config(out=study.path)).ranking == study.ranking


def test_a_missing_class_gets_advice_that_works(world, tmp_path):
    out = tmp_path / "run"
    memojax.scan(Config(**world | {"heldout": None, "allow": None}, out=out))
    with pytest.raises(UserError, match=r"class Non-Memo is too small: it has 0 windows.*scan again with --heldout"):
        memojax.run(Config(out=out), "extract")
    memojax.scan(Config(heldout=world["heldout"], out=out))
    with pytest.raises(UserError, match=r'class Stock is too small.*--taxonomies="Non-Memo, Others"'):
        memojax.run(Config(out=out), "extract")
    study = memojax.run(Config(out=out, taxonomies="Non-Memo, Others"), "extract")
    assert set(study.selection()["taxonomy"].to_pylist()) == {"Non-Memo, Others"}


def test_knock_outs_report_each_class_or_a_field_of_the_records(world, tmp_path):
    corpus = shutil.copy(world["corpus"], tmp_path)
    audit = memojax.scan(Config(**world | {"corpus": corpus}, out=tmp_path / "run"))
    run = audit.path

    def counts(**options):
        rows = memojax.ablate(Config(run=run, draws=2, **options)).ablation().to_pylist()
        right = collections.Counter()
        for row in rows:
            right[row["target"]] += row["token_accuracy"] * row["windows"]
        return {row["category"]: row["windows"] for row in rows if row["category"] != "Non-Memo"}, right

    by_class, right = counts()
    assert by_class == collections.Counter(classes_of(audit))
    assert sum(target.startswith("restored") for target in right) == 4
    by_team, right_by_team = counts(group_by="team")
    assert by_team == collections.Counter(f"team={chat['team']}" for chat in chats_of(world["corpus"]))
    assert right_by_team == pytest.approx(right)
    assert "<b>legal" not in (run / "report.html").read_text()
    for field, cause in (("n", "over 12 different values"), ("desk", "has a field `desk`")):
        with pytest.raises(UserError, match=cause):
            counts(group_by=field)
    write_lines(tmp_path / "corpus.jsonl", chats_of(world["corpus"])[::-1])
    with pytest.raises(UserError, match="has changed since the audit"):
        counts(group_by="team")
