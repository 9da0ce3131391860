import dataclasses
import functools
import html
import os
import runpy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from selenium import webdriver

import memojax
from memojax import Config
from memojax.data.table import token_lists, token_rows
from memojax.report import page, style
from memojax.report.section import Drawing
from memojax.results import sections
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.study import figures as study_figures
from memojax.study import findings, published
from memojax.study.contents import read_contents
from memojax.study.section import section
from memojax.study.taxonomy.families import paper, rouge_sweep
from tests import manual
from tests.conftest import SMALL, study_options

TEXTS = ("</script><img src=x onerror=alert(1)>", "$x_1^$", "=1+1")
AWKWARD = "".join(TEXTS)


@pytest.fixture(scope="module")
def awkward(model, lm, table, tmp_path_factory):
    """A study and an audit in which text, ids and names look like markup, mathematics and formulas."""
    work, rows = tmp_path_factory.mktemp("awkward"), pq.read_table(table)
    windows = token_rows(rows["tokens"]).copy()
    windows[::3, 64 - len(AWKWARD) :] = lm.tokenizer.encode([AWKWARD])[0]
    rows = rows.set_column(1, "tokens", token_lists(windows)).set_column(
        0, "sequence_id", pa.array([f"{AWKWARD}{row}" for row in range(240)])
    )
    pq.write_table(rows, work / "t.parquet")
    folder = shutil.copytree(model, work / "$x_1^$ <img src=x>")
    names = ["Non-Memo, Guess, Others", "Non-Memo, Recite[5], Others"]
    config = Config(model=folder, samples=work / "t.parquet", out=work / "run", taxonomies=names, split="rows", **SMALL)
    return memojax.run(config)


def test_text_stays_text_in_the_page_and_is_in_no_csv(awkward):
    source = (awkward.path / "report.html").read_text()
    assert AWKWARD in html.unescape(source)
    assert (source.count("</script>"), source.count("<img src=x")) == (1, 0)
    example = read_contents(RunFolder(awkward.path)).models[0].examples[0]
    assert (example["prefix"] + example["suffix"]).endswith(AWKWARD)
    assert example["suffix"] in html.unescape(source)
    assert not any("=1+1" in path.read_text() for path in awkward.path.rglob("*.csv"))


def test_text_stays_text_in_a_figure():
    drawn, tokens = [], ["</script><img", *TEXTS[1:]]

    def drawing():
        drawn.append(study_figures.token_maps({"$x_1^$": np.eye(64)}, [*tokens, "\n", *"a" * 60], 32))
        return drawn[0]

    assert style.render(drawing)["pdf"].startswith(b"%PDF")
    texts = drawn[0].findobj(lambda artist: hasattr(artist, "get_parse_math") and artist.get_text())
    assert {*tokens, "\\n"} <= {text.get_text() for text in texts}
    assert not any(text.get_parse_math() for text in texts)


def test_a_name_in_a_csv_is_no_formula(tmp_path):
    sheets.write_csv([{"model": "=1+1", "mean": -1.5}], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "model,mean\n'=1+1,-1.5\n"


def test_every_figure_is_saved_as_png_and_pdf(study):
    saved = {kind: {path.with_suffix("") for path in study.path.rglob(f"*.{kind}")} for kind in style.FORMATS}
    assert (
        saved["png"]
        == saved["pdf"]
        == {study.path / "figures" / name for name in sections(RunFolder(study.path))[0].drawings()}
    )


def test_a_figure_is_drawn_again_when_its_code_changes_and_a_caption_puts_it_on_the_page(copy, tmp_path):
    def drawn(title):
        source = f"from matplotlib.figure import Figure\ndef draw():\n    f = Figure(); f.suptitle({title!r}); return f"
        if not (module := tmp_path / "new_figure.py").exists() or module.read_text() != source:
            module.write_text(source)
        drawing = Drawing(runpy.run_path(str(module))["draw"], caption="A new figure.")
        folder = RunFolder(copy)
        page.write(folder, [dataclasses.replace(sections(folder)[0], drawings=lambda: {"new": drawing})])
        return (copy / "figures" / "new.png").stat().st_mtime_ns

    assert drawn("one") == drawn("one") != drawn("two")
    assert "A new figure." in (copy / "report.html").read_text()


def test_the_findings_follow_the_results(awkward):
    best, second = awkward.ranking.to_pylist()
    text = next(text for text in findings.findings(read_contents(RunFolder(awkward.path))) if "highest" in text)
    assert f'"{findings.shown(best["taxonomy"])}" scores highest, with a minimum F1 of {best["min_f1"]:.3f}' in text
    assert f"by {best['min_f1'] - second['min_f1']:.3f}. That may be noise" in text


def test_three_models_of_36_layers_and_all_taxonomies_stay_under_15_mb(study):
    contents, rng = read_contents(RunFolder(study.path)), np.random.default_rng(0)
    taxonomies = list(dict.fromkeys(paper((5, 50, 1000)) + rouge_sweep()))
    contents.ranking = [contents.ranking[0] | {"taxonomy": t.name, "classes": len(t.classes)} for t in taxonomies]
    contents.confusions["pooled"] = {t.name: rng.integers(1, 99, (len(t.classes),) * 2).tolist() for t in taxonomies}
    deltas = {kind: rng.random((3, 36, 64, 64)) for kind in ("guided", "plain", "random")}
    contents.models = [dataclasses.replace(contents.models[0], deltas=deltas)] * 3
    contents.options = dataclasses.replace(contents.options, model=(*published.MODELS,), samples=(published.SAMPLES,))
    drawings = section(contents).drawings()

    @functools.cache
    def picture(name):
        saved = study.path / "figures" / f"{name}.png"
        return (
            saved.read_bytes()
            if "example" in name
            else style.render(drawings[name].function, *drawings[name].arguments)["png"]
        )

    source = page.render(RunFolder(study.path), [section(contents)], picture)
    assert 4e6 < len(source.encode()) < 15e6
    assert f"{published.MIN_F1['Non-Memo, Guess, Others']:.3f}" in source


def test_published_scores_stand_only_beside_the_papers_models_and_data(study):
    assert "Published" not in (study.path / "report.html").read_text()
    for name in ("paper", "as_released", "rouge_sweep"):
        given = memojax.Config.from_toml(manual.ROOT / "configs" / f"{name}.toml").given()
        assert published.applies_to(study_options(**given))
        for change in ({"model": given["model"][:2]}, {"samples": "windows.parquet"}, {"prefix_length": 50}):
            assert not published.applies_to(study_options(**given | change))


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-gpu", "disable-background-networking", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.mark.parametrize("width", [1280, 400])
def test_the_page_in_a_browser_with_no_network(browser, awkward, width):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get((awkward.path / "report.html").as_uri())
    find, ask = functools.partial(browser.find_elements, "css selector"), browser.execute_script
    assert AWKWARD in find("body")[0].text
    assert ask("return document.documentElement.scrollWidth") <= width
    assert ask("return [...document.images].every((image) => image.naturalWidth > 0)")

    drawn = "return document.querySelector('canvas').toDataURL()"
    first = ask(drawn)
    find(".delta input")[0].send_keys(webdriver.Keys.ARROW_RIGHT)
    assert (find(".delta output")[0].text, ask(drawn) != first) == ("2", True)

    names = ["Non-Memo, Guess, Recall", "Non-Memo, Recite[5], Others"]
    for expected in (names[::-1], names):
        find("#ranking-table th button")[0].click()
        assert [cell.text for cell in find("#ranking-table td:first-child")] == expected
    assert browser.get_log("browser") == []
