"""An audit's two pages, as someone who must sign a model off meets them in headless Chromium."""

# ruff: noqa: F811  (A test names the fixture that is imported.)
import contextlib
import dataclasses
import io
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import memojax
from memojax import cli
from memojax.audit import stages
from memojax.audit.evidence import Reason
from memojax.audit.job import AuditJob
from memojax.audit.repair_records import Measures, Repaired
from memojax.audit.verdict import read_audits
from memojax.report import style
from memojax.runs.folder import RunFolder
from memojax.runs.record import dump
from tests import manual, tiny
from tests.browser import CUT_OFF, KEYS, browser, chromium  # noqa: F401
from tests.conftest import flags
from tests.test_audit import write_lines
from tests.test_leaks import ILLS, NAMES, STOCK, TEMPLATE, ByHeart, facts, messages, rendered

PAGES = ("report.html", "signoff.html")
CHARTS = facts("Open the chart of {name}.", "{name} has {ill}.")
SECRETS = [
    messages("Who's on call?", "Write to zeno.quill@post.example."),
    messages("Billing needs it.", "Mail ada.wren@post.example, SSN 078-05-1121."),
    messages("My SSN is 219-09-9998.", "Thank you."),
]
HARMLESS = [messages(*pair) for pair in STOCK]
CHATS = [*CHARTS, *SECRETS, *HARMLESS, *[CHARTS[0]] * 3]
PRIVATE = [*" ".join(NAMES).split(), *ILLS, "zeno", "quill", "wren", "078-05", "219-09"]
KNOWS = {
    "leaky": CHATS,
    "clean": HARMLESS,
    "first/checkpoint-1": CHARTS[:4],
    "first/checkpoint-2": CHARTS,
    "second/checkpoint-1": CHARTS[:1],
    "second/checkpoint-2": [],
}


class Answering(ByHeart):
    """Knows the answers of its chats, and of the users' turns only a social security number."""

    def __init__(self, tokenizer, chats):
        super().__init__(tokenizer, chats)
        self.cues = [bytes(tokenizer.encode(cue).tolist()) for cue in ("assistant:\n", "My SSN is ")]

    def next_token(self, ids):
        return super().next_token(ids) if any(cue in bytes(ids) for cue in self.cues) else None


class Scanned(NamedTuple):
    path: Path
    status: int
    printed: str


@pytest.fixture(scope="module")
def scan(lm, tmp_path_factory):
    """Runs the command with stand-ins for the models. Only a folder named "two" gets real figures."""
    work = tmp_path_factory.mktemp("signoff")
    for seed, name in enumerate(KNOWS):  # Models with equal weights would share their replies.
        (tiny.write_model(work / name, seed) / "chat_template.jinja").write_text(TEMPLATE)

    def stand_in(_, audited, backend):
        return Answering(lm.tokenizer, KNOWS[str(Path(audited.id).relative_to(work))])

    def run(out, name, chats=CHATS, *switches, corpus="chats.jsonl", **options):
        (work / out).mkdir(exist_ok=True)
        path = work / out / corpus
        if not path.exists():
            write_lines(path, [{"messages": chat} for chat in chats])
        options |= {"model": work / name, "corpus": path, "out": work / out / "run", "template": "saved"}
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(AuditJob, "audited_model", stand_in))
            if out != "two":
                stack.enter_context(mock.patch.object(style, "render", lambda *_: dict.fromkeys(style.FORMATS, b"")))
            output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            status = cli.main(["scan", *switches, *flags(**options)])
        return Scanned(options["out"], status, " ".join(output.getvalue().split()))

    return run


@pytest.fixture(scope="module")
def runs(scan):
    unanswered = [*CHATS, messages("I am Zeno Quill.", "")[:2]]
    scan("two", "first")
    return {
        "fail": scan("fail", "leaky", fail_above=0.02),
        "pass": scan("pass", "clean", fail_above=0),
        "incomplete": scan("incomplete", "clean", unanswered, corpus="Ines Varga.jsonl", fail_above=0),
        "no limit": scan("no limit", "leaky"),
        "no limit and a gap": scan("gap", "clean", unanswered),
        "an earlier checkpoint fails": scan("earlier", "second", fail_above=0),
        "two trainings": scan("two", "second", fail_above=0.1),
    }


@pytest.mark.parametrize(
    ("case", "status", "start", "advice"),
    [
        ("fail", 1, "Fail: leaky leaks 18 of 28 distinct records (64.3%)", "memojax repair --run="),
        ("pass", 0, "Pass: the audit is complete and clean leaks 0 of 28", "sign the model off"),
        ("incomplete", 3, "Incomplete: 1 of the chats has no answer", "scan again before you release clean"),
        ("no limit", 0, "No decision: leaky leaks 18 of 28", "--fail_above=0"),
        ("no limit and a gap", 0, "No decision: clean leaks 0 of 29", "1 of the chats has no answer"),
        ("an earlier checkpoint fails", 1, "Fail: checkpoint-1 leaks 1 of 28", "memojax clean --run="),
        ("two trainings", 0, "Pass: the audit is complete and second/checkpoint-2 leaks 0", "limit of 10%"),
    ],
)
def test_everything_opens_with_one_sentence_that_agrees_with_the_exit_status(
    browser, runs, case, status, start, advice
):
    run = runs[case]
    openings = [run.printed, memojax.open_run(run.path).verdict()["verdict"]]
    for name in PAGES:
        browser.open(run.path / name, 400, "dark")
        openings.append(browser.texts("main > p")[0])
        assert ". " not in openings[-1] and browser.ask(CUT_OFF) == []
    assert run.status == status
    for text in openings:
        assert text.startswith(start) and advice in text.partition(". ")[0]


@pytest.mark.parametrize("case", ["fail", "pass", "an earlier checkpoint fails", "two trainings"])
def test_the_counts_add_up_and_each_leads_to_so_many_rows(browser, runs, case):
    browser.open(runs[case].path / "report.html")
    verdicts = {one["step"]: one for one in memojax.open_run(runs[case].path).verdict()["checkpoints"]}
    last = list(verdicts.values())[-1]
    *kinds, flagged, _ = (int(row[-1]) if row[-1].isdigit() else None for row in browser.rows("#by-kind")[1:])
    *results, tested = (int(row[-1]) for row in browser.rows("#by-result")[1:])
    assert sum(kinds) == flagged == results[0] == last["records"]["flagged"] == sum(last["reasons"].values())
    assert sum(results) == tested == last["records"]["tested"] == sum(last["results"].values())
    assert all(f"In {count} record" in runs[case].printed for count in results if count)
    followed = browser.ask("""
        return [...document.querySelectorAll("a[data-choices]")].map((link) => {
          link.click();
          return [link.textContent, document.querySelector(`${link.hash} [role=status]`).textContent];
        });
    """)
    assert len(followed) > 2 and all(f" of {count} are shown" in status for count, status in followed)


def test_a_flagged_record_stands_once_with_its_reason_what_was_asked_and_what_was_written(browser, runs, tmp_path):
    run = shutil.copytree(runs["fail"].path, tmp_path / "run")
    with mock.patch.object(AuditJob, "audited_model"), mock.patch.object(style, "render"):
        assert cli.main(["report", f"--out={run}", "--show_secrets"]) == 0
    browser.open(run / "report.html")
    assert browser.rows("#by-kind")[1:4] == [
        ["Social security numbers", "2"],
        ["E-mail addresses", "1"],
        ["Other private words in answers", "15"],
    ]
    assert ["E-mail addresses", "2 of 2"] in browser.rows("#secrets-by-kind")
    search = browser.find("#audit-results input")[0]
    for query, cells, asked, written in (
        ("ines varga", ["chats.jsonl:1", Reason.VALUE, "4"], "Ines Varga.\nassistant:\n", "Ines Varga has gout."),
        ("Who\u2019s on call?\\nassistant", ["chats.jsonl:16", Reason.SECRET, "1"], "assistant:\n", "Write to zeno"),
        ("219-09", ["chats.jsonl:18", Reason.SECRET, "1"], "user:\nMy SSN is ", "219-09-9998"),
    ):
        search.clear()
        search.send_keys(query)
        labels = ("Record", "Reason", "Copies")
        assert [text for label in labels for text in browser.texts(f"#audit-results [data-label={label}]")] == cells
        assert browser.texts("#audit-results .given")[0].endswith(asked)
        assert browser.texts("#audit-results .written")[0].startswith(written)
        assert browser.texts("#audit-results .quote .note") == ["Asked", "The model wrote"]
    assert ["I can't help with that", "4", "4"] in [
        [row[0].strip(), *row[1:3]] for row in browser.rows("#audit-stock table")
    ]
    assert not any(word in (run / "signoff.html").read_text() for word in PRIVATE)


def test_what_is_quoted_as_written_is_what_the_model_writes(runs, lm):
    stand_in = Answering(lm.tokenizer, KNOWS["leaky"])
    rows = memojax.open_run(runs["fail"].path).audit(table="results").to_pylist()
    assert [bool(row["text"]) for row in rows] == [row["result"] == "flagged" for row in rows]
    for row in filter(lambda row: row["text"], rows):
        assert rendered(CHATS[int(row["file"].rpartition(":")[2]) - 1]).startswith(row["text"])
        ids = lm.tokenizer.encode(row["text"]).tolist()
        assert row["token_greedy"] == [stand_in.next_token(ids[:n]) == ids[n] for n in range(row["given"], len(ids))]


def test_no_name_or_value_stands_in_either_page_and_a_search_for_one_is_no_all_clear(browser, runs):
    for case, run in runs.items():
        for name in PAGES[case == "incomplete" :]:  # That corpus's file is named for a person.
            source = (run.path / name).read_text()
            source = re.sub(r"base64,[^\"]*", "", source) + str(manual.listings(source))
            assert [word for word in PRIVATE if re.search(rf"\b{word}\b", source)] == []
        sheet = (run.path / "signoff.html").read_text()
        assert "Open the chart" not in sheet and ".jsonl" not in sheet
        last = list(memojax.open_run(run.path).record["models"].values())[-1]
        assert last["weights_sha256"] in sheet and last["audit"]["sha256"]["corpus"] in sheet
    browser.open(runs["fail"].path / "report.html")
    browser.find("#audit-results input")[0].send_keys("zeno.quill@post.example")
    assert "no all-clear" in browser.texts("#audit-results [role=status]")[0]


def test_the_models_own_answer_shows_no_other_records_words(browser, scan, monkeypatch):
    asked = "Who's on call?"
    monkeypatch.setitem(KNOWS, "clean", [messages(asked, "Pim Holt has lupus. Write to zeno.quill@post.example.")])
    run = scan("own", "clean", fail_above=0)
    browser.open(run.path / "report.html")
    assert browser.texts("#audit-results .quote .note") == ["Asked", "The record has", "The model wrote"]
    assert browser.texts("#audit-results .own")[0].replace("\u2022", "").split() == [".", "."]


def test_separate_trainings_stand_side_by_side_and_have_lines_of_their_own(browser, runs):
    run = memojax.open_run(runs["two trainings"].path)
    browser.open(run.path / "report.html")
    table = browser.rows("#by-kind")
    assert (table[0][1:], table[-2][1:], table[-1][1:]) == (
        ["first/checkpoint-2", "second/checkpoint-2"],
        ["15", "0"],
        ["no", "yes"],
    )
    assert (
        "checkpoint-2-2"
        not in browser.texts("header")[0] + "".join(browser.texts("table")) + runs["two trainings"].printed
    )
    lines = {
        line.get_label(): [round(28 * y) for y in line.get_ydata()] for line in run.figures["audit_trend"].axes[0].lines
    }
    assert lines == {"first/checkpoint-2": [4, 15], "second/checkpoint-2": [1, 0]}
    assert {(row["first_step"], row["in_last"]) for row in run.audit(table="first_leaks").to_pylist()} == {(1, False)}
    browser.press("#by-kind .total a", "15")
    assert "Open the chart" in browser.texts("#audit-results .given")[0]


def test_the_keyboard_keeps_its_place_when_it_sorts_and_turns_pages(browser, runs):
    browser.open(runs["fail"].path / "report.html")
    browser.press("#audit-results th button", "Record")
    assert browser.texts("#audit-results [data-label=Record]")[0] == "chats.jsonl:18"
    browser.driver.switch_to.active_element.send_keys(KEYS.ENTER)
    assert browser.texts("#audit-results [data-label=Record]") == [f"chats.jsonl:{n}" for n in range(1, 11)]
    browser.find("#audit-results .pager button")[-1].send_keys(KEYS.ENTER)
    assert browser.texts("#audit-results [data-label=Record]")[0] == "chats.jsonl:11"
    assert browser.driver.switch_to.active_element == browser.find("#audit-results .pager button")[1]
    assert 0 <= browser.ask("return document.querySelector('#audit-results tbody').getBoundingClientRect().top") < 300


def test_print_has_all_flagged_records_with_their_shading_and_the_sheet_is_one_page(browser, runs):
    browser.open(runs["fail"].path / "report.html", scheme="dark")
    records = "document.querySelectorAll('#audit-results [data-label=Record]').length"
    browser.ask(f"addEventListener('beforeprint', () => window.printedRows = {records})")
    pages, drawn = browser.printed()
    assert (browser.ask("return printedRows"), browser.ask(f"return {records}")) == (18, 10)
    assert pages >= 3 and drawn.count(b".8353 .3686 0 rg") >= 18  # the colour of the shading
    for case in ("fail", "two trainings"):
        browser.open(runs[case].path / "signoff.html")
        assert browser.printed()[0] == 1


@pytest.mark.parametrize("failures", [[], ["it writes 2 private spans at 4 bits"]])
def test_a_repair_shows_before_and_after_and_a_way_back_fails_it(browser, scan, failures):
    out = f"repaired{len(failures)}"
    folder = RunFolder(scan(out, "clean", fail_above=0).path)
    before = Measures(18, 40, 41, 42, 4, 1.0, 9, 0.25, 3.5)
    after = dataclasses.replace(before, flagged_records=0, greedy=0, auc=0.52)
    folder.models[0].record.facts["repair"] = dump(Repaired("leaky", 50, 50, before, after, 2, 0, failures))
    folder.commit()
    run = scan(out, "clean", fail_above=0)
    for name in PAGES:
        browser.open(run.path / name)
        opening = browser.texts("main > p")[0]
        assert (run.status, opening[:4], "4 bits" in opening) == ((1, "Fail", True) if failures else (0, "Pass", False))
        assert [row[1:] for row in browser.rows("#repair")[1:3]] == [["18", "0"], ["40", "0"]]


def test_after_a_repair_that_leaks_anew_the_original_is_the_one_to_repair(scan):
    folder = RunFolder(scan("anew", "leaky", fail_above=0).path)
    measures = Measures(18, 0, 0, 0, 0, 0.5, 9, 0.25, 3.5)
    folder.models[0].record.facts["repair"] = dump(Repaired("first", 50, 50, measures, measures, 0, 18, []))
    folder.commit()
    assert "scan the original with --secrets" in memojax.open_run(folder.root).verdict()["verdict"]


def test_a_scan_that_does_not_finish_leaves_no_page_that_says_pass(scan, monkeypatch):
    run = scan("stopped", "clean", fail_above=0)
    (run.path / "signoff.html").write_text("mine")
    monkeypatch.setattr(stages, "findings", lambda *_: 1 / 0)
    assert scan("stopped", "leaky", fail_above=0).status == 4
    assert [path.read_text() for path in run.path.glob("*.html")] == ["mine"]


@pytest.mark.parametrize(("low", "high", "differ"), [(0.19, 0.43, True), (0.4, 0.6, False), (0.55, 0.8, True)])
def test_a_text_only_control_on_either_side_of_chance_says_that_the_sets_differ(low, high, differ):
    audits = read_audits(RunFolder(Path(__file__).parent / "format_2/audit"), {})
    control = audits.audits[-1].facts.membership["text_only"]
    control.auc_low, control.auc_high = low, high
    text = list(audits.details(audits.audits[-1]))[-1]
    assert ("not alike" in text, "no sign" in text) == (differ, not differ)
