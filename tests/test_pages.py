"""The report in headless Chromium, with no network."""

# ruff: noqa: F811  (A test names the fixture that is imported.)
import functools
import re
import shutil
from unittest import mock

import numpy as np
import pytest

import memojax
from memojax import Config
from memojax.backends.jax.runner import Runner
from memojax.heads import cmr
from memojax.heads.survey import curves_of
from memojax.report import listing, page
from memojax.results import sections
from memojax.runs.folder import RunFolder
from tests import quick, tiny
from tests.browser import CUT_OFF, KEYS, browser, chromium  # noqa: F401
from tests.conftest import AWKWARD
from tests.test_audit import continued, write_lines

HITS = 10_000


@pytest.fixture(scope="module")
@mock.patch.object(Runner, "_lower", quick.OPTIMIZED)  # So many hits take longer to run than to compile.
def audited(tmp_path_factory):
    """10,000 hits, then a long document whose second quarter is memorized, a near miss, and a hit after markup."""
    work, hits = tmp_path_factory.mktemp("hits"), tiny.random_windows(HITS + 3, seed=7)
    model = tiny.write_model(work / "tiny", edit=tiny.only_letters, num_hidden_layers=1, num_attention_heads=1)
    lm = memojax.load_model(model)
    hits[-1, :32] = lm.tokenizer.encode(AWKWARD)[:32]
    hits[:, 32:] = lm.greedy(hits[:, :32])
    hits[-2, 61] = hits[-2, 61] % 94 + 1
    noise = tiny.random_windows(75, seed=8).ravel()
    long = np.r_[noise[:1568], continued(lm, hits[-3, :32], 50), noise[1600:]]
    texts = lm.tokenizer.decode([*hits[:HITS], long, *hits[-2:]])
    corpus = write_lines(work / "corpus.jsonl", [{"text": text, "id": number} for number, text in enumerate(texts)])
    return memojax.scan(Config(model=model, corpus=corpus, out=work / "run", show_secrets=True)), texts


@pytest.fixture(scope="module")
def surveyed(tmp_path_factory):
    work = tmp_path_factory.mktemp("heads")
    return memojax.score_heads(Config(model=tiny.write_model(work / "deep", num_hidden_layers=6), out=work / "run"))


@pytest.fixture(scope="module")
def studied(awkward, tmp_path_factory):
    run = shutil.copytree(awkward.path, tmp_path_factory.mktemp("studied") / "run")
    return memojax.ablate(Config(run=run, heads=["layers", "L0H1"], draws=2))


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (400, "dark")])
def test_nothing_is_cut_off_and_the_scheme_is_followed(browser, audited, surveyed, studied, width, scheme):
    for run in (audited[0], surveyed, studied):
        assert (run.path / "report.html").stat().st_size < 15e6
        browser.open(run.path / "report.html", width, scheme)
        assert browser.ask(CUT_OFF) == []
        assert browser.ask("return [...document.images].every((image) => image.naturalWidth > 0)")
        # A label of 8 points is 18 pixels high in a picture.
        scales = "return [...document.images].map((one) => one.getBoundingClientRect().width / one.naturalWidth)"
        assert width > 400 or all(18 * scale >= 8.9 for scale in browser.ask(scales))
        text, back = (
            int(browser.ask(f"return getComputedStyle(document.body).{name}")[4:].partition(",")[0])
            for name in ("color", "backgroundColor")
        )
        assert (text - back) * (1 if scheme == "dark" else -1) > 180


def test_the_audit_opens_with_its_verdict_and_one_passage_is_found_among_all(browser, audited):
    study, texts = audited
    browser.open(study.path / "report.html")
    flagged = study.verdict()["records"]["flagged"]
    assert browser.texts("main > p")[0].startswith(f"No decision: tiny leaks {flagged:,} of {HITS + 3:,} distinct")
    assert f"Rows 1 to 10 of {flagged:,} are shown" in browser.texts("#audit-results [role=status]")[0]
    browser.unfold()
    assert f"Rows 1 to 10 of {HITS + 2:,} are shown" in browser.texts("#audit-passages [role=status]")[0]
    search = browser.find("#audit-passages input")[0]
    for number in (HITS - 1, HITS + 2):
        search.clear()
        search.send_keys(texts[number][12:44])
        assert browser.texts("#audit-passages td:first-child:not(.apart)") == [f"corpus.jsonl:{number + 1}"]
        assert browser.texts("#audit-passages pre") == [texts[number][:32], texts[number][32:]]
    row = next(row for row in study.audit().to_pylist() if row["text"] == texts[-1])
    shades = [
        re.search("[0-9.]+", token.get_dom_attribute("style"))[0] for token in browser.find("#audit-passages .token")
    ]
    assert list(map(float, shades)) == pytest.approx(row["token_probabilities"], abs=0.006)


def test_a_near_miss_shows_what_the_model_wrote_and_a_long_document_has_a_map(browser, audited):
    study, texts = audited
    browser.open(study.path / "report.html")
    browser.unfold()
    tokens = browser.find("#audit-near_misses .token")
    assert next(n for n, token in enumerate(tokens) if "wrong" in token.get_attribute("class")) == 61 - 32
    (true,), (own,) = (browser.texts(f"#audit-near_misses .{part}") for part in ("written", "own"))
    assert true == texts[-2][32:] and [n for n in range(32) if own[n] != true[n]] == [61 - 32] and len(own) == 32
    browser.find("#audit-results input")[0].send_keys(f"corpus.jsonl:{HITS + 1}")
    parts = [
        (part.get_attribute("class"), int(part.value_of_css_property("flex-grow")))
        for part in browser.find("#audit-results .strip span")
    ]
    assert [kind in ("guess", "recall") for kind, size in parts for _ in range(size)] == [
        25 <= n < 50 for n in range(100)
    ]
    assert len(browser.texts("#audit-passages .written")[0]) < 1600
    browser.press("#audit-passages td button", "Show all")
    assert browser.texts("#audit-passages .written")[0] == texts[HITS][1600:3200]


def test_sorting_and_paging_cover_all_rows(browser, audited):
    browser.open(audited[0].path / "report.html")
    rows = audited[0].audit(table="results").to_pylist()
    flagged = [str(row["id"]) for row in sorted(rows, key=lambda row: row["id"]) if row["result"] == "flagged"]
    ids = functools.partial(browser.texts, "#audit-results td[data-label=Id]")
    browser.press("#audit-results th button", "Id")
    assert ids() == flagged[::-1][:10]
    browser.press("#audit-results th button", "Id")
    browser.press("#audit-results .pager button", "Next")
    assert ids() == flagged[10:20]


def test_past_its_size_a_listing_says_how_many_it_holds(browser, audited, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_ROWS", 25)
    folder = RunFolder(audited[0].path)
    (tmp_path / "page.html").write_text(page.render(folder, sections(folder), lambda _: None), encoding="utf-8")
    browser.open(tmp_path / "page.html")
    expected = f"only the first 25 of the {HITS + 2:,} passages. All are in tiny/audit/passages.parquet."
    assert expected in browser.texts("#audit-passages [role=status]")[0]


def test_knock_outs_without_draws_promise_none(browser, awkward, tmp_path):
    run = memojax.ablate(Config(run=shutil.copytree(awkward.path, tmp_path / "run"), heads="mlps"))
    browser.open(run.path / "report.html")
    browser.unfold()
    assert "random" not in browser.find("main")[0].text.rpartition("\nKnock-outs\n")[2]
    headings, *rows = browser.rows("#ablation ~ details table")
    assert len(rows) == 9 and all(map(all, rows))
    ends = [re.findall(r"\d+%", row[headings.index("Still memorized")])[1:] for row in rows]
    assert all(low != high for low, high in ends)
    assert {"Token", "Epoch", "MLP", "Recite[5]"} <= set(browser.texts("#words + dl dt"))
    assert "Held-out" not in browser.texts("dt")


def test_all_heads_are_sorted_and_the_chosen_one_is_drawn(browser, surveyed):
    heads = surveyed.heads().sort_by("cmr_distance")
    browser.open(surveyed.path / "report.html")
    for _ in range(2):
        browser.press("#heads-0 th button", "CMR distance")
    assert browser.texts("#heads-0 td button") == heads["label"].to_pylist()[:10]
    label, curve = heads["label"][-1].as_py(), curves_of(heads)[-1]
    browser.find("#heads-0 input")[0].send_keys(label)
    browser.press("#heads-0 td button", label)
    assert browser.texts(".curve b") == [label]
    assert list(map(float, browser.texts(".curve circle"))) == pytest.approx(curve - curve.mean(), rel=1e-3)
    line = [
        float(point.partition(",")[2]) for point in browser.find(".curve polyline")[0].get_attribute("points").split()
    ]
    assert np.corrcoef(line, cmr.fit(curve).fitted)[0, 1] == pytest.approx(-1, abs=1e-4)


def test_the_study_sorts_and_its_slider_agrees_with_its_label_after_back(browser, studied, surveyed):
    browser.open(studied.path / "report.html")
    assert AWKWARD in browser.find("body")[0].text
    names = ["Non-Memo, Guess, Recall", "Non-Memo, Recite[5], Others"]
    for expected in (names[::-1], names):
        browser.press("#ranking-table th button", "Taxonomy")
        assert browser.texts("#ranking-table td:first-child") == expected

    def state():
        slider, picture = (
            browser.find(".delta input")[0],
            browser.ask("return document.querySelector('canvas').toDataURL()"),
        )
        return slider.get_property("value"), browser.texts(".delta output"), picture

    first = state()
    browser.find(".delta input")[0].send_keys(KEYS.ARROW_RIGHT)
    second = state()
    assert (first[:2], second[:2], first[2] != second[2]) == (("0", ["L0"]), ("1", ["L1"]), True)
    browser.driver.get((surveyed.path / "report.html").as_uri())
    browser.driver.back()
    assert state() in (first, second)
