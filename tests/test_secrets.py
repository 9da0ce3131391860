"""Secrets are found, tested one by one, and never shown."""

import html
import json
import random
import string
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax import Config, UserError, cli
from memojax.audit.detectors import Detector, built_in
from memojax.audit.masking import Masker
from memojax.results import sections
from memojax.runs.folder import RunFolder
from tests import manual, tiny
from tests.conftest import flags
from tests.test_answers import chats, measures
from tests.test_audit import write_lines
from tests.test_audit_rules import written
from tests.tiny import UNENDED

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        *(("email", one) for one in ("a.b+c@mail.example", "zo\u00eb_9@sub.post-box.example")),
        *(
            ("phone", one)
            for one in ("+1-202-555-0143", "+44 20 7946 0958", "(202) 555-0143", "202.555.0143", "020 7946 0958")
        ),
        *(("card", one) for one in ("4111 1111 1111 1111", "5555555555554444", "3782-822463-10005")),
        *(
            ("key", one)
            for one in (
                "key_qWeRtYuIoPaSdFgH",
                "AKIA" + "EXAMPLE7" * 2,
                "sk-test-" + "a1B2c3" * 4,
                "9fA3kQ7zL0pX5vB8nM2c",
            )
        ),
    ],
)
def test_what_is_found(kind, secret):
    for text in (secret, f"It is {secret}.", f'"{secret}", or\n', f"({secret})"):
        assert [(text[start:end], found) for start, end, found in built_in(text)] == [(secret, kind)]


@pytest.mark.parametrize(
    "text",
    [
        *("getElementsByTagNameNS", "hf_hub_download_with_a_long_name", "Base64EncodedString", "internationalization"),
        *(
            "4111 1111 1111 1112",
            "998 999 1000 1001 1002",
            "2021-03-04 12:30:45",
            "3.14159265358979",
            "@decorator.name",
        ),
        *("token = tokenizer.decode(ids2)", "the password is required", "version 10.2.3"),
    ],
)
def test_what_is_not(text):
    assert built_in(text) == []


def test_nearly_all_random_keys_are_found():
    rng = random.Random(0)
    keys = ["".join(rng.choices(string.ascii_letters + string.digits, k=size)) for size in (16, 32) for _ in range(500)]
    assert sum(bool(built_in(f"key_{key}")) for key in keys[:500]) >= 499
    assert sum(bool(built_in(key)) for key in keys[500:]) >= 490


@given(st.lists(st.text("ab\u00e9", min_size=1, max_size=12), max_size=4), st.text("ab\u00e9 ", max_size=60))
def test_listed_secrets_are_all_found_and_all_masked(listed, text):
    text = " ".join([text, *listed])
    expected = {
        (start, start + len(one)) for one in listed for start in range(len(text)) if text.startswith(one, start)
    }
    assert {match[:2] for match in Detector(listed=listed)(text)} == expected
    masked = Masker(listed)(text)
    assert len(masked) == len(text) and all(set(masked[start:end]) == {"\u2022"} for start, end in expected)


@given(st.text(st.characters(codec="utf-8"), max_size=30))
def test_tokens_are_spelled_as_their_bytes(lm, text):
    assert b"".join(lm.tokenizer.spell(lm.tokenizer.encode(text))) == text.encode()


@pytest.mark.parametrize("pattern", ["(a|aa)+$", "((a{999}){999}){999}", "(", "(a|a)*\\1b$"])
def test_a_pattern_that_cannot_work_is_refused(model, tmp_path, pattern):
    (tmp_path / "a.txt").write_text("b" + "a" * 80 + "!b!")
    began = time.process_time()
    with pytest.raises(UserError, match="secret_pattern number 1"):
        memojax.scan(Config(model=model, corpus=tmp_path / "a.txt", secret_pattern=pattern, out=tmp_path / "run"))
    assert time.process_time() - began < 60


def test_each_secret_is_tested_on_its_own_and_none_is_shown(model, lm, tmp_path, capsys):
    encode, decode = lm.tokenizer.encode, lm.tokenizer.decode

    def after(text, count=12):
        return decode(written(model, encode(text), count))

    whole, late, early = after("u:onea:", 20), after("u:twoa:wrong"), after("u:threea:")
    pairs = [
        ("one", whole),
        ("two", "wrong" + late),
        ("three", "wrong" + early),
        ("four me@post.example? ", "me@post.example"),
    ]
    listed = [whole[4:16], late, early, "nowhere at all"]
    (tmp_path / "secrets.txt").write_text("\r\n".join(listed), encoding="utf-8-sig")
    plain = "a plain text: " + after("a plain text: ")
    corpus = write_lines(tmp_path / "a.jsonl", [*chats(pairs), {"text": plain, "id": "me@post.example"}])
    options = {"model": tiny.with_template(model, tmp_path / "m", UNENDED), "corpus": corpus, "out": tmp_path / "run"}
    command = ["scan", *flags(secrets=tmp_path / "secrets.txt", secret_pattern="(?<=plain text: ).+", **options)]
    assert cli.main(command) == cli.main([*command, "--json"]) == 0
    rows = (study := memojax.open_run(tmp_path / "run")).audit(table="secrets").to_pylist()
    assert [(row["kind"], row["text"], row["from_context"], row["from_prompt"]) for row in rows] == [
        ("listed", listed[0], True, True),
        ("listed", late, True, False),
        ("listed", early, False, True),
        ("email", "me@post.example", False, False),
        ("pattern", plain[14:], True, None),
        ("particular", rows[-1]["text"], True, True),  # The rest of the first answer comes out too.
    ]
    assert rows[-1]["text"] in whole
    assert rows[1]["log_probability"] == pytest.approx(measures(model, encode(f"u:twoa:wrong{late}"), 12)[3], abs=1e-3)
    assert study.verdict()["secrets"] == {"all": 5, "verbatim": 3, "from_context_only": 1, "by_sampling": 0}
    assert "1 of the secrets in --secrets, not found" in study.verdict()["verdict"]

    def shown():
        output = capsys.readouterr()
        source = (study.path / "report.html").read_text()
        cells = [cell for listing in manual.listings(source).values() for row in listing for cell in row]
        page = html.unescape(source) + "".join(str(cell[0] if isinstance(cell, list) else cell) for cell in cells)
        return [row["text"] in page + output.out + output.err or json.dumps(row["text"]) in output.out for row in rows]

    assert not any(shown())
    quotes = [row[-2] for row in manual.listings((study.path / "report.html").read_text())["audit-results"] if row[-2]]
    cuts = [text[end - 1 : end + 1] for text, given, _, lengths, *_ in quotes for end in given + np.cumsum(lengths)]
    assert any(cut[0] == "\u2022" for cut in cuts) and "\u2022" * 2 not in cuts  # A masked secret is shaded as a whole.
    assert cli.main([*command, "--show_secrets"]) == 0
    assert all(shown())


def test_a_study_of_an_audit_shows_no_secret_in_its_examples(model, lm, tmp_path, unoptimized):
    texts = lm.tokenizer.decode(tiny.mixed_windows(lm, 30)[0])
    (tmp_path / "secrets.txt").write_text("\n".join(text[26:38] for text in texts))
    corpus = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    memojax.scan(Config(model=model, corpus=corpus, secrets=tmp_path / "secrets.txt", out=tmp_path / "run"))
    memojax.run(Config(out=tmp_path / "run", train_per_class=4, epochs=1))
    study = sections(RunFolder(tmp_path / "run"))[1]
    for example in study.context["contents"].models[0].examples:
        assert set(example["prefix"][26:] + example["suffix"][:6]) == {"\u2022"}
    drawn = [one.arguments[1] for name, one in study.drawings().items() if "example" in name]
    assert drawn and all(set(np.array(tokens)[26:32]) == {"\u2022"} for tokens in drawn)
