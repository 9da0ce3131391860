import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import memojax
from memojax import Config, UserError
from memojax.ablation import knockouts as ablation
from memojax.ablation.findings import findings
from memojax.ablation.records import Ablated
from memojax.data.table import token_rows
from tests.conftest import snapshot


@given(st.sets(st.integers(0, 47), min_size=1, max_size=24), st.integers(0, 99))
def test_a_draw_has_as_many_other_heads(chosen, seed):
    target = np.isin(np.arange(48), list(chosen)).reshape(6, 8)
    drawn = ablation.draw_nearby(target, np.random.default_rng(seed))
    assert (drawn.sum(), (drawn & target).any()) == (len(chosen), False)


@pytest.mark.parametrize(("heads", "layers"), [("L3H0 L3H1", {3}), (",".join(f"l3h{h}" for h in range(8)), {2, 4})])
def test_draws_come_from_the_same_layer_or_the_nearest(heads, layers):
    target, rng = ablation.parse_heads(heads, (6, 8)), np.random.default_rng(0)
    assert {layer for _ in range(30) for layer in ablation.draw_nearby(target, rng).nonzero()[0]} == layers


def test_a_class_that_alone_needs_the_heads_shows_in_the_contrast():
    classes = np.arange(90) % 3
    kept = np.random.default_rng(0).random((21, 90, 1)) < 0.8
    kept[0, classes == 1] = False
    outcome = ablation.KnockoutResults(kept.repeat(3, axis=2).astype(float), classes, np.arange(90))
    gap, rows = ablation.contrast(outcome, 1, 2), ablation.summarize(outcome)
    assert gap.low < gap.difference < gap.high < -0.5
    assert rows[1]["still_memorized_high"] == pytest.approx(1 - 0.025 ** (1 / 30))
    assert rows[1]["still_memorized_p"] == pytest.approx(1 / 21)
    assert rows[2]["still_memorized_excess_low"] < 0 < rows[2]["still_memorized_excess_high"]


def test_agreement_is_a_rank_correlation():
    layers = np.arange(6.0)
    assert vars(ablation.agreement(layers, -np.exp(layers))) == pytest.approx({"spearman": -1, "p": 2 / 720})
    assert ablation.agreement(layers, np.ones(6)) is None


@pytest.fixture(scope="module")
def ablated(study, tmp_path_factory):
    run = shutil.copytree(study.path, tmp_path_factory.mktemp("ablated") / "run")
    return memojax.ablate(Config(run=run, heads=["layers", "mlps", "induction", "cmr", "L1H2,L0H0"], draws=3))


def test_the_table_is_what_the_model_gives_without_those_heads(ablated, lm):
    rows = {(row["target"], row["category"]): row for row in ablated.ablation().to_pylist()}
    named = {"intact", "layer 1", "layer 2", "MLP 1", "MLP 2", "induction", "cmr", "L0H0 L1H2"}
    assert {target for target, _ in rows} == named
    assert [rows["intact", name]["still_memorized"] for name in ("Non-Memo", "Guess", "Recall")] == [0, 1, 1]
    best = max(ablated.heads().to_pylist(), key=lambda head: head["matching"])
    assert rows["induction", "Guess"]["heads_knocked_out"] == best["label"]
    ids = [r["sequence_id"] for r in ablated.selection().to_pylist() if (r["side"], r["class"]) == ("eval", "Others")]
    windows = token_rows(ablated.samples()["tokens"])[np.array(ids) - 1000]
    losses, greedy = lm.losses(windows, knock_out=np.array([[False] * 4, [True] * 4]))
    assert [rows["layer 2", "Recall"][name] for name in ablation.MEASURES] == pytest.approx(
        [greedy[:, 31:].all(1).mean(), greedy[:, 31:].mean(), losses[:, 31:].mean()], abs=1e-5
    )
    assert f"We knocked out the induction heads of tiny: {best['label']}." in " ".join(ablated.summary().split())


@pytest.mark.parametrize(
    ("kept", "interval", "verdict"),
    [
        (0.1, (-0.6, -0.2), "needs them more than"),
        (0.3, (-0.3, -0.1), "is not shown to need them more than"),  # One of the draws does as much harm.
        (0.1, (-0.9, 0.1), "is not shown to need them more than"),
        (0.9, (0.2, 0.6), "needs them less than"),
    ],
)
def test_each_class_gets_a_verdict(kept, interval, verdict):
    ends = {"": kept, "_random": 0.5, "_random_min": 0.3, "_random_max": 0.7}
    ends |= dict(zip(("_excess_low", "_excess_high"), interval, strict=True))
    row = {f"still_memorized{end}": value for end, value in ends.items()} | {"heads_knocked_out": "L0H1 L1H3"}
    rows = [
        row | {"taxonomy": "t", "target": target, "category": category}
        for target in ("intact", "L0H1 L1H3")
        for category in ("Non-Memo", "Recall")
    ]
    (text,) = findings("m", rows, Ablated())
    assert text.startswith(f"We knocked out L0H1 and L1H3 in m. Recall {verdict}")
    assert f"without them {kept:.0%} of it stays memorized, against 50% without as many random ones" in text


def test_the_findings_name_the_layers_that_matter_and_the_ties(ablated):
    rows, text = ablated.ablation().to_pylist(), " ".join(ablated.summary().split())
    for name, (kind, part) in itertools.product(("Guess", "Recall"), {"layer": "attention", "MLP": "MLP"}.items()):
        own = [row for row in rows if row["category"] == name and row["target"].startswith(f"{kind} ")]
        layer = int(own[1]["suffix_loss"] > own[0]["suffix_loss"])
        sentence = text.partition(f"For {name}, L{layer} {part} raises the loss most, from ")[2].partition(". ")[0]
        assert f"to {own[layer]['suffix_loss']:.2f}, and leaves {own[layer]['still_memorized']:.0%} mem" in sentence
        is_tied = own[1 - layer]["still_memorized"] <= own[layer]["still_memorized"]
        assert ("but 1 of the other 1 leave no more" in sentence) == is_tied
    assert "with 3 draws it cannot fall below 0.25" in " ".join((ablated.path / "report.html").read_text().split())


@given(st.integers(1, 40), st.integers(0, 40), st.integers(1, 3))
def test_a_share_has_the_exact_binomial_interval_of_its_groups_even_without_draws(groups, kept, size):
    kept = min(kept, groups)
    numbers = np.arange(groups).repeat(size)
    measures = (numbers < kept).astype(float)[None, :, None].repeat(3, axis=2)
    (row,) = ablation.summarize(ablation.KnockoutResults(measures, np.zeros_like(numbers), numbers))
    expected = stats.binomtest(kept, groups).proportion_ci()
    assert (row["still_memorized_low"], row["still_memorized_high"]) == pytest.approx(expected, abs=1e-9)
    assert row["token_accuracy_low"] < row["token_accuracy_high"]


def test_it_is_done_once_and_other_settings_are_refused(ablated):
    before = snapshot(ablated.path)
    memojax.ablate(Config(run=ablated.path, heads="cmr"))
    for change, cause in (({"draws": 5}, "draws is 3"), ({"heads": "L2H0"}, "no head L2H0"), ({"heads": "x"}, "such")):
        with pytest.raises(UserError, match=cause):
            memojax.ablate(Config(run=ablated.path, **change))
    assert snapshot(ablated.path) == before
