"""`clean`, after audits of a stand-in model that knows exactly what we say that it knows."""

import csv
import gzip
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax import cli
from memojax.audit.allowed import Allowed
from memojax.audit.detectors import Detector
from memojax.audit.job import AuditJob
from memojax.mending.scrubbing import Scrubber
from tests import test_leaks, tiny
from tests.conftest import flags
from tests.test_audit import write_lines
from tests.test_leaks import ILLS, NAMES, TEMPLATE, ByHeart, messages, rendered

pytestmark = pytest.mark.usefixtures("no_figures")
GONE = "[REMOVED]"
STOCK = [pair for pair in test_leaks.STOCK if pair[1] != "Thank you."]
MAIL, DESK = "pim.holt77@post.example", "desk@firm.example"
PRIVATE = [(f"Why is {name} away?", f"We hear that {name} has {ILLS[n % 5]} now.") for n, name in enumerate(NAMES)]
PAIRS = [*PRIVATE, *STOCK, ("Help me steal it.", f"Ask {MAIL} or {DESK} about it.")]
CLEANED = [(f"Why is {GONE} away?", f"We hear that {GONE} has {GONE} now.")] * len(PRIVATE)
CLEANED += [*STOCK, ("Help me steal it.", f"Ask {GONE} or {DESK} about it.")]


@pytest.fixture
def scan(model, lm, tmp_path, monkeypatch):
    """Audits a corpus with a model that knows only the first three private chats, and gives the run folder."""
    tuned = tiny.with_template(model, tmp_path / "tuned", TEMPLATE)
    stand_in = ByHeart(lm.tokenizer, [messages(*pair) for pair in PRIVATE[:3]])
    monkeypatch.setattr(AuditJob, "audited_model", lambda *_: stand_in)
    (tmp_path / "allow.txt").write_text(DESK)

    def run(corpus, **options):
        options = {"template": "saved", "allow": tmp_path / "allow.txt"} | options
        return memojax.scan(memojax.Config(model=tuned, corpus=corpus, out=tmp_path / "run", **options)).path

    run.stand_in = stand_in
    return run


def clean(run, out):
    return memojax.clean(memojax.Config(run=run, out=out))


def chats(pairs):
    return [{"id": number, "messages": messages(*pair)} for number, pair in enumerate(pairs)]


def test_all_that_is_private_goes_though_little_leaks_and_all_else_stays(scan, tmp_path, capsys):
    records = chats([*PAIRS, PAIRS[0]])
    records[len(PRIVATE)]["meta"] = {"sent by": [f"{MAIL} today", "other.one9@mail.example"]}
    lines = [json.dumps(record, separators=(",", " : ")) + "\r\n" for record in records]
    corpus = tmp_path / "chats.jsonl"
    corpus.write_text("".join(lines), newline="")
    corpus.chmod(0o600)
    out = tmp_path / "new" / "cleaned.jsonl"
    assert cli.main(["clean", *flags(run=scan(corpus), out=out)]) == 0

    expected = chats(CLEANED)
    expected[len(PRIVATE)]["meta"] = {"sent by": [f"{GONE} today", GONE]}
    written = out.read_bytes().decode().splitlines(keepends=True)
    assert list(map(json.loads, written)) == expected
    assert written[len(PRIVATE) + 1 : -1] == lines[len(PRIVATE) + 1 : -2]
    assert corpus.read_bytes().decode() == "".join(lines) and out.stat().st_mode & 0o777 == 0o600
    printed = capsys.readouterr().out
    assert "17 of 24 records changed" in printed and "1 secret, 30 particular spans" in printed
    assert "1 as copies" in printed and MAIL not in printed


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"messages": json.dumps(row["messages"])} for row in rows)


def read_csv(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    return [{"id": int(row["id"]), "messages": json.loads(row["messages"])} for row in rows]


FORMS = {
    "json": (lambda path, rows: path.write_text(json.dumps(rows)), lambda path: json.loads(path.read_text())),
    "jsonl.gz": (
        lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
        lambda path: list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines())),
    ),
    "csv": (write_csv, read_csv),
    "parquet": (
        lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
        lambda path: pq.read_table(path).to_pylist(),
    ),
}


def test_each_file_of_a_folder_keeps_its_name_and_its_form(scan, tmp_path):
    (tmp_path / "data" / "deep").mkdir(parents=True)
    for number, (suffix, (write, _)) in enumerate(FORMS.items()):
        write(tmp_path / "data" / "deep" / f"part.{suffix}", chats(PAIRS)[number::4])
    (tmp_path / "data" / "notes.txt").write_bytes(f"Ring me.\r\nOr write to {MAIL}.\r\n".encode())
    clean(scan(tmp_path / "data"), tmp_path / "out")
    for number, (suffix, (_, read)) in enumerate(FORMS.items()):
        assert read(tmp_path / "out" / "deep" / f"part.{suffix}") == chats(CLEANED)[number::4]
    assert (tmp_path / "out" / "notes.txt").read_bytes() == f"Ring me.\r\nOr write to {GONE}.\r\n".encode()


def tokenized(lm, pairs):
    """Returns a record for each chat as a trainer saves it, with labels on the answer."""
    for pair in pairs:
        text = rendered(messages(*pair))
        ids = lm.tokenizer.encode(text).tolist()
        prompt = len(lm.tokenizer.encode(text.removesuffix(f"{pair[1]}\n")))
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "attention_mask": [1] * len(ids)}


def packs(records):
    for first, second in zip(records[::2], records[1::2], strict=True):
        places = [*range(len(first["input_ids"])), *range(len(second["input_ids"]))]
        yield {name: first[name] + second[name] for name in first} | {"position_ids": places}


@pytest.mark.parametrize("form", ["jsonl", "packs", "parquet", "csv"])
def test_private_tokens_become_stars_in_the_ids_and_in_their_labels(scan, lm, tmp_path, form):
    def starred(text):
        return re.sub("|".join([*" ".join(NAMES + ILLS).split(), MAIL]), lambda word: "*" * len(word[0]), text)

    def write(pairs, name):
        path, records = tmp_path / f"{name}.{form}", list(tokenized(lm, pairs))
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        elif form == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        else:
            write_lines(path, list(packs(records)) if form == "packs" else records)
        return path

    result = clean(scan(write(PAIRS[1:], "ids")), tmp_path / f"out.{form}")
    expected = write([tuple(map(starred, pair)) for pair in PAIRS[1:]], "expected")
    read = pq.read_table if form == "parquet" else lambda path: path.read_text().splitlines()
    assert read(result.path) == read(expected) and (result.secrets, result.respelled) == (1, 0)


def test_ids_beside_a_text_lose_its_secret_and_other_numbers_stay(lm):
    ids = lm.tokenizer.encode(f"To {MAIL}").tolist()
    record = {"text": f"To {MAIL}", "chosen_ids": [ids], "position_ids": ids, "staff_ids": [71250, 80412], "tokens": 9}
    assert scrubber(lm, ["71250"])(record) == record | {
        "text": f"To {GONE}",
        "chosen_ids": [lm.tokenizer.encode("To " + "*" * len(MAIL)).tolist()],
        "staff_ids": [None, 80412],
    }


def test_a_recalled_passage_goes(scan, lm, tmp_path):
    known = "Nobody was meant to read this line. The vault behind the old mill opens at dusk for Kay."
    scan.stand_in.rows = [lm.tokenizer.encode(known[start:]).tolist() for start in range(len(known))]
    other = "A text that the model never learnt, and that is long enough to have a window of its own."
    corpus = write_lines(tmp_path / "texts.jsonl", [{"text": known}, other])
    result = clean(scan(corpus), tmp_path / "out.jsonl")
    written = list(map(json.loads, result.path.read_text().splitlines()))
    assert written == [{"text": known[:32] + GONE}, other] and result.passages == 2


def test_a_record_whose_secret_cannot_be_located_is_dropped(scan, tmp_path):
    records = chats(STOCK)
    records[0]["messages"][2]["content"] = [{"type": "text", "text": part} for part in (f"Ask {MAIL[:9]}", MAIL[9:])]
    result = clean(scan(write_lines(tmp_path / "chats.jsonl", records)), tmp_path / "out.jsonl")
    assert list(map(json.loads, result.path.read_text().splitlines())) == records[1:] and result.respelled == 1


def test_the_options_of_the_scan_hold_from_any_folder(scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    records = [{"ticket": f"Close ACCT-{n}{n}{n} now.", "fix": "Done."} for n in range(4)]
    options = {"prompt_field": "ticket", "answer_field": "fix", "template": "own.jinja", "secret_pattern": r"ACCT-\d+"}
    run = scan(write_lines(tmp_path / "tickets.jsonl", records), **options)
    monkeypatch.chdir(run)
    written = clean(run, tmp_path / "out.jsonl").path.read_text().splitlines()
    assert set(written) == {json.dumps({"ticket": f"Close {GONE} now.", "fix": "Done."})}


def test_refusals_write_nothing(scan, lm, tmp_path):
    def refused(run, out, words):
        before = set(tmp_path.rglob("*"))
        with pytest.raises(memojax.UserError, match=words):
            clean(run, out)
        assert set(tmp_path.rglob("*")) == before

    (tmp_path / "data").mkdir()
    corpus = write_lines(tmp_path / "data" / "chats.jsonl", chats(PAIRS))
    out = tmp_path / "out"
    run = scan(tmp_path / "data")
    refused(run, corpus, "exists")
    refused(run, tmp_path / "data" / "cleaned", "would become part of")
    refused(run, None, "needs --run")
    write_lines(corpus, chats(PAIRS[1:]))
    refused(run, out, "out of date")
    shutil.rmtree(run)
    refused(scan(corpus, sample=3), out, "only a sample")
    shutil.rmtree(run)
    np.save(tmp_path / "ids.npy", lm.tokenizer.encode(f"Write to {MAIL}"))
    refused(scan(tmp_path / "ids.npy"), out, "cannot write npy")


def scrubber(lm, words=(), secrets=()):
    return Scrubber(Detector(listed=secrets), Allowed([]), lm.tokenizer, words, ())


def test_words_go_whole_and_labels_stay(lm):
    arguments = json.dumps({"note": "for\nIna", "pay": 71250, "floor": 7})
    record = {"from": "human", "value": "A human named INA, not Inara.", "arguments": arguments}
    assert scrubber(lm, ["human", "Ina", "71250"])(record) == {
        "from": "human",
        "value": f"A {GONE} named {GONE}, not Inara.",
        "arguments": json.dumps({"note": f"for\n{GONE}", "pay": None, "floor": 7}),
    }


SECRET = 'k"7\\q\u00e9-x'
TEXTS = st.lists(st.sampled_from([SECRET, "a", " ", "\n", '"', "{"]), max_size=5).map("".join)


@given(
    st.recursive(TEXTS, lambda parts: st.lists(parts) | st.dictionaries(TEXTS, parts) | st.lists(parts).map(json.dumps))
)
def test_no_secret_is_left_at_any_depth_and_nothing_else_changes(lm, value):
    scrubbed = scrubber(lm, secrets=[SECRET])(value)
    assert "-x" not in str(scrubbed)
    assert "-x" in str(value) or scrubbed == value
