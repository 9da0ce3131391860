"""Narrow arithmetic rules windows out only by a margin that it has measured on the model at hand."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memojax
from memojax.backends.jax import tolerance, tuning
from memojax.backends.jax.tolerance import MarginTolerance
from tests import tiny


@pytest.fixture(scope="module", autouse=True)
def _as_if_with_bfloat16():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "CPU", tuning.CPU._replace(fast_bfloat16=True, compile_flops=1))
        yield


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return memojax.load_model(tiny.write_model(tmp_path_factory.mktemp("steady")))


def touchy(tensors):
    """Logits that are so large turn any rounding in the blocks into a large movement."""
    tensors["embed_out.weight"] *= 4096


def literally_memorized(lm, windows):
    logits = lm.logits(windows)[:, 31:-1]
    logits[..., 0] = -np.inf
    return (logits.argmax(-1) == windows[:, 32:]).all(1)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0.1, 0.9]))
def test_a_rounded_copy_changes_no_label_wherever_a_window_goes_wrong(steady, seed, share):
    rng = np.random.default_rng(seed)
    windows = rng.integers(1, tiny.VOCAB, (96, 64))
    windows[:, 32:] = steady.greedy(windows[:, :32])
    spoiled = np.flatnonzero(rng.random(96) > share)
    windows[spoiled, rng.choice([32, 36, 37, 63], len(spoiled))] = 1
    assert (steady.memorized(windows) == literally_memorized(steady, windows)).all()
    assert steady.check.model_tolerance.is_useful and not steady.check.model_tolerance.sample(96).any()


def test_once_it_is_measured_a_rounded_copy_spares_float32_most_rows(steady, monkeypatch):
    windows, asked, score = tiny.random_windows(200), [], steady.score_at
    steady.memorized(windows)
    monkeypatch.setattr(steady, "score_at", lambda pass_, rows, *more: asked.extend(rows) or score(pass_, rows, *more))
    assert not steady.memorized(windows).any()
    assert len(asked) < 10


def test_where_no_margin_is_safe_float32_decides(tmp_path, monkeypatch):
    lm = memojax.load_model(tiny.write_model(tmp_path, edit=touchy))
    windows, memorized = tiny.mixed_windows(lm, 240)
    rough, limit = lm.check.rounded_model, lm.check.model_tolerance.limit
    wrongly_out = (rough.score(*np.hsplit(windows, 2), suppress_tokens=(0,)).margins.min(1) < -limit - 1) & memorized
    assert wrongly_out.sum() > 5  # A fixed margin would lose these.
    assert (lm.memorized(windows) == memorized).all()
    assert not lm.check.model_tolerance.is_useful


def test_the_tolerance_is_measured_even_where_the_second_rounded_try_is_given_up(tmp_path):
    lm = memojax.load_model(tiny.write_model(tmp_path))
    windows = tiny.random_windows(96)
    windows[::2, 32:] = lm.greedy(windows[::2, :32])
    windows[::3, 32:] = lm.greedy(windows[::3, :32])
    lm.memorized(windows[np.random.default_rng(0).permutation(96)])
    assert not lm.check.model_tolerance.sample(96).any()


def nearly_tied(tensors):
    """Each odd token's logit is its neighbour's, but for less than bfloat16 can tell."""
    table = tensors["embed_out.weight"] = tensors["embed_out.weight"].astype(np.float32)
    table[1::2] = table[::2] * (1 + 1e-3 * np.random.default_rng(0).normal(size=table[::2].shape))
    table += 3  # Like Pythia's, all rows have a large part in common.


@pytest.mark.parametrize(("edit", "useful"), [(lambda _: None, True), (nearly_tied, True), (touchy, False)])
def test_an_unembedding_in_bfloat16_changes_no_sign_and_no_attention(tmp_path, edit, useful):
    lm = memojax.load_model(tiny.write_model(tmp_path, edit=edit))
    windows = tiny.mixed_windows(lm, 64)[0]
    exact, attention, _ = lm.score_at(lm.scoring(64, 32, (0,), attention_from=0), windows, np.arange(32, 64))
    screened, screened_attention, _ = lm.check.score(windows, 32, (0,), attention_from=0)
    measured = lm.check.table_tolerance
    assert measured.is_useful == useful
    assert (screened_attention == attention).all()
    clear = np.abs(exact.margins) > 1e-4
    assert ((screened.margins > 0) == (exact.margins > 0))[clear].all()
    near = np.abs(exact.margins) < measured.limit / 2
    np.testing.assert_allclose(screened.margins[near], exact.margins[near], atol=1e-4 if useful else 0.1)
    if useful:
        np.testing.assert_allclose(screened.margins, exact.margins, atol=measured.limit / 2)
        assert np.nanmax(np.abs(screened.margins - exact.margins)) > 1e-3  # So bfloat16 did decide some.


def test_mixed_precision_measures_its_margin_too(tmp_path):
    def edit(tensors):
        touchy(tensors)
        tensors.update({name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()})

    wide, mixed = memojax.load_model(tiny.write_model(tmp_path, edit=edit)), memojax.load_model(tmp_path, "mixed")
    windows, memorized = tiny.mixed_windows(wide, 240)
    least = mixed.score(*np.hsplit(windows, 2), suppress_tokens=(0,)).margins.min(1)
    assert ((least < -mixed.tolerance.limit - 1) & memorized).sum() > 5
    assert (mixed.memorized(windows) == memorized).all()


def test_the_sample_is_spread_over_the_rows_and_shrinks_as_rows_are_compared():
    measured = MarginTolerance(floor=1)
    assert np.flatnonzero(measured.sample(10 * tolerance.SAMPLE_ROWS)).tolist() == list(
        range(0, 10 * tolerance.SAMPLE_ROWS, 10)
    )
    measured.observe(np.array([[0.5, 30], [np.nan, np.inf]]), np.array([[-0.25, 20], [0, 0]]))
    assert measured.limit == tolerance.SAFETY * 0.75
    assert measured.sample(100).sum() == tolerance.SAMPLE_ROWS - 1
    assert not MarginTolerance(floor=0).sample(100).any()


def test_a_sample_of_large_margins_still_shows_a_large_movement():
    measured, margins = MarginTolerance(floor=1), np.arange(100.0, 1100, 10).reshape(50, 2)
    measured.observe(margins, margins - 40)
    assert measured.limit == tolerance.SAFETY * 40
