import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memojax.data import code, templates
from memojax.data.hashing import run_hashes, window_hashes
from memojax.data.rouge import rouge
from memojax.model.source import find_model
from tests import literal

windows = st.integers(1, 12).flatmap(lambda kinds: st.lists(st.integers(0, kinds), min_size=64, max_size=64))
pieces = st.sampled_from(
    ["0", "1", "2", "3", "10", "0x1", "0b10", "0o3", "a", "b", ",", " ", " ", "\n", "\\n", "\\x", "'"]
)


@st.composite
def nearly_templates(draw):
    """A cycle of strings and progressions, with perhaps one piece out of line."""
    cycle = draw(
        st.lists(
            st.sampled_from(["a", "b,"]) | st.tuples(st.integers(20, 22), st.integers(-2, 2)), min_size=1, max_size=4
        )
    )
    words = [p if isinstance(p, str) else str(p[0] + turn * p[1]) for turn in range(6) for p in cycle][
        : draw(st.integers(0, 24))
    ]
    if words and draw(st.booleans()):
        words[draw(st.integers(0, len(words) - 1))] = draw(pieces)
    return " ".join(words)


@given(windows)
def test_rouge_equals_rouge_score(window):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rougeL", "rouge3"])
    expected = scorer.score(*(" ".join(map(str, half)) for half in (window[:32], window[32:])))
    assert np.ravel(rouge(np.array([window]), 32)) == pytest.approx(
        [expected["rougeL"].fmeasure, expected["rouge3"].fmeasure]
    )


@given(windows, st.integers(1, 63))
def test_rouge_is_a_share_of_the_suffix_at_any_lengths(window, prefix):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rougeL", "rouge3"])
    expected = scorer.score(*(" ".join(map(str, part)) for part in (window[prefix:], window[:prefix])))
    assert np.ravel(rouge(np.array([window]), prefix)) == pytest.approx(
        [expected["rougeL"].recall, expected["rouge3"].recall]
    )


def test_a_suffix_copied_from_a_long_prefix_scores_1():
    assert np.ravel(rouge(np.r_[np.arange(128), np.arange(40, 72)][None], 128)).tolist() == [1, 1]


@pytest.mark.parametrize("text", ["नमस्", "你好!!", "?!.;"])
def test_rouge_of_repeated_text_is_1_in_any_script(model, text):
    (ids,) = find_model(str(model)).tokenizer.encode([text * 32])
    assert np.ravel(rouge(np.tile(ids[:32], (1, 2)), 32)).tolist() == [1, 1]


@given(st.lists(nearly_templates() | st.lists(pieces, max_size=14).map("".join), min_size=10, max_size=10))
def test_incrementing_equals_the_literal_rule(texts):
    assert list(map(templates.is_incrementing, texts)) == list(map(literal.is_incrementing, texts))


@given(st.text("ab", max_size=5), st.integers(0, 5), st.text("ab", max_size=3), st.text("ab", max_size=3))
def test_periodic_equals_the_literal_rule(unit, times, before, after):
    text = before + unit * times + after
    assert templates.is_periodic(text) == literal.is_periodic(text)


@pytest.mark.parametrize(
    ("text", "incrementing", "periodic"),
    [
        ("x 1, 2, 3, 4, 5, y", True, False),
        ("x 0x08 0x09 0x0a 0x0b y", True, False),
        ("x row9 row8 row7 row6 y", True, False),
        ("x 1 2 4 8 16 y", False, False),
        ("x7 7 7 7 7 7y", False, True),
        ("The cat sat on the mat.", False, False),
        ("", False, False),
        ("0x" + "f" * 5000 + " " + "9" * 5000, False, False),
    ],
)
def test_template_examples(text, incrementing, periodic):
    assert (templates.is_incrementing(text), templates.is_periodic(text)) == (incrementing, periodic)


def test_builtin_code_detector():
    texts = {
        "for (int i = 0; i < n; i++) { total += values[i]; }": True,
        '<div class="row"><span id="name">Home</span></div>': True,
        "see \\usepackage{amsmath} for this": True,
        "The committee met on Tuesday (as it had in May) and the vote was 5 to 4.": False,
        "Let $x_{i} = f(y_{i})$ and $z^{2} = g(x)$ be the terms of the sum.": False,
    }
    assert code.builtin(list(texts)).tolist() == list(texts.values())


def test_fasttext_detector_follows_the_authors_rule(monkeypatch):
    class Classifier:
        def predict(self, text):
            assert "\n" not in text
            return ("__label__Code" if "def f" in text else "__label__NaturalLanguage",), (0.9,)

    monkeypatch.setattr(code, "load_fasttext", Classifier)
    assert code.fasttext(["def\nf", "prose", "\\usepackage{x}"]).tolist() == [True, False, True]


@given(st.lists(st.integers(0, 1), min_size=1, max_size=40), st.integers(0, 99))
def test_run_hashes_are_equal_exactly_for_equal_runs(unit, changed):
    tokens = np.resize(unit, 100)
    tokens[changed] = 7
    runs = [tuple(tokens[start : start + 32]) for start in range(69)]
    hashes = run_hashes(tokens, 32).tolist()
    assert len(set(runs)) == len(set(hashes)) == len(set(zip(runs, hashes, strict=True)))


def test_window_hashes_see_every_token_and_not_the_integer_type():
    changed = np.vstack([np.zeros((1, 64), int), np.eye(64, dtype=int)])
    assert len(set(window_hashes(changed))) == 65
    assert (window_hashes(changed) == window_hashes(changed.astype(np.uint16))).all()
