import dataclasses
import functools
import html
import re
import runpy

import matplotlib.figure
import numpy as np
import pytest

import memojax
from memojax import UserError
from memojax.report import page, style
from memojax.report.attention import token_maps
from memojax.report.listing import Column, Listing, as_scripts
from memojax.report.section import Drawing
from memojax.results import sections
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from memojax.study import findings, published
from memojax.study.contents import read_contents
from memojax.study.section import section
from memojax.study.taxonomy.families import paper, rouge_sweep
from tests import manual
from tests.conftest import AWKWARD, TEXTS, study_options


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
        drawn.append(token_maps({"$x_1^$": np.eye(64)}, [*tokens, "\n", *"a" * 60], 32))
        return drawn[0]

    assert style.render(drawing)["pdf"].startswith(b"%PDF")
    texts = drawn[0].findobj(lambda artist: hasattr(artist, "get_parse_math") and artist.get_text())
    assert {*tokens, "\\n"} <= {text.get_text() for text in texts}
    assert not any(text.get_parse_math() for text in texts)


def test_a_name_in_a_csv_is_no_formula(tmp_path):
    csv_io.write_csv([{"model": "=1+1", "mean": -1.5}], tmp_path / "a.csv")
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


def test_pictures_past_the_pages_room_are_left_to_their_files(study):
    source = page.render(RunFolder(study.path), sections(RunFolder(study.path)), lambda name: bytes(3_000_000))
    assert source.count("<img") == 2
    assert len(source) < 15e6 and "The page has no room for this figure" in source


def test_listings_share_the_room_and_stay_text():
    def counting(name, total):
        rows = lambda: ({"text": f"{AWKWARD}{number:04}", "value": -np.inf} for number in range(total))  # noqa: E731
        return Listing(name, "rows", [Column("Text", "text"), Column("Value", "value")], rows, total, "file")

    source = as_scripts([counting("a", 5000), counting("b", 3), counting("c", 5000)], 50_000)
    first, second, third = manual.listings(source).values()
    assert 49_000 < len(source) < 50_300 and source.count("<") == 6
    assert (second, len(first) - len(third) <= 1) == ([[f"{AWKWARD}{number:04}", None] for number in range(3)], True)


def test_the_page_explains_its_words_and_leaves_out_what_is_empty(study):
    source = (study.path / "report.html").read_text()
    for word in ("Window", "Guess and Recall", "Delta", "Minimum F1"):
        assert f"<dt>{word}</dt>" in source
    assert '<th scope="col">Taken for Recall</th>' in source
    assert not any(empty in source for empty in ("ROUGE sweep", "Deviation over seeds", "Knock-outs"))
    assert not re.search(r"[Ll]ayer \d", source)


def test_a_run_in_a_notebook(study):
    assert repr(study) == study.summary()
    assert {f"{name}.png" for name in study.figures} == {
        path.relative_to(study.path / "figures").as_posix() for path in study.path.rglob("*.png")
    }
    figure = study.figures["tiny/non-memo_guess_others_layers"]
    assert isinstance(figure, matplotlib.figure.Figure) and figure._repr_png_().startswith(b"\x89PNG")
    np.testing.assert_allclose([line.get_ydata() for line in figure.axes[0].lines], study.delta().mean((2, 3)))
    with pytest.raises(KeyError, match="it has ranking"):
        study.figures["rank"]
    ids = study.selection()["sequence_id"][:3]
    assert (study.attention(ids) == study.attention("tiny", ids)).all()
    assert (study.greedy_suffixes(ids) == study.greedy_suffixes(sequence_ids=ids.to_pylist())).all()
    with pytest.raises(UserError, match="give a list of windows' ids"):
        study.attention("tiny")


def test_one_call_draws_a_models_attention_on_a_sentence(lm, model):
    attention = lm.attention(lm.tokenizer.encode(["a $b^$"]))[0]
    for given, heads, expected in (
        (model, None, attention.mean(1)),
        (lm, "L1", attention[1]),
        (lm, "l1h2, L0H3", attention[[1, 0], [2, 3]]),
    ):
        maps = [axes for axes in memojax.draw_attention(given, "a $b^$", heads).axes if axes.images]
        np.testing.assert_allclose([axes.images[0].get_array() for axes in maps], expected, atol=1e-6)
        assert [text.get_text() for text in maps[0].texts[::2]] == list("a\u00b7$b^$")
    for text, heads, cause in ((["a", "bc"], None, "one text"), ("", None, "0 tokens"), ("a", "L2", "L0H0 to L1H3")):
        with pytest.raises(UserError, match=cause):
            memojax.draw_attention(lm, text, heads)


@pytest.mark.parametrize("call", ["attention", "scores", "logits", "losses", "greedy", "memorized"])
def test_texts_of_unequal_length_get_a_clear_error(lm, call):
    with pytest.raises(UserError, match="the rows have from 2 to 5 tokens"):
        getattr(lm, call)(lm.tokenizer.encode(["ab", "abcde"]))
    with pytest.raises(UserError, match="gives the ids of a text"):
        getattr(lm, call)(["ab", "abcde"])


def test_a_near_tie_for_the_peak_of_delta_is_named(study):
    (model,) = read_contents(RunFolder(study.path)).models
    delta = np.array([[1, 0.95], [0.5, 1], [0, 0]])[..., None, None]
    (text,) = findings._delta(dataclasses.replace(model, deltas={"guided": delta}))
    assert text.endswith("nowhere. For Non-Memo, L0 and L1 lie within 10% of the peak, so any of them may be it.")
