"""Narrow arithmetic rules windows out only by a margin that it has measured on the model at hand."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memojax
from memojax.kernels import tuning
from memojax.model import doubt
from memojax.model.doubt import Doubt
from tests import tiny


@pytest.fixture(scope="module", autouse=True)
def _as_if_with_bfloat16():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "CPU", tuning.CPU._replace(rough_tries=True, compile_flops=1))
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
def test_a_rough_copy_changes_no_label_wherever_a_window_goes_wrong(steady, seed, share):
    rng = np.random.default_rng(seed)
    windows = rng.integers(1, tiny.VOCAB, (96, 64))
    windows[:, 32:] = steady.greedy(windows[:, :32])
    spoiled = np.flatnonzero(rng.random(96) > share)
    windows[spoiled, rng.choice([32, 36, 37, 63], len(spoiled))] = 1
    assert steady.rough(1000) is not steady
    assert (steady.memorized(windows) == literally_memorized(steady, windows)).all()


def test_once_it_is_measured_a_rough_copy_spares_float32_most_rows(steady, monkeypatch):
    windows, asked, score = tiny.random_windows(200), [], steady.score
    steady.memorized(windows)
    monkeypatch.setattr(steady, "score", lambda *pair, **how: asked.extend(pair[0].lengths) or score(*pair, **how))
    assert not steady.memorized(windows).any()
    assert len(asked) < 10


def test_where_no_margin_is_safe_float32_decides(tmp_path, monkeypatch):
    lm = memojax.load_model(tiny.write_model(tmp_path, edit=touchy))
    windows, memorized = tiny.mixed_windows(lm, 240)
    rough = lm.rough(1000)
    wrongly_out = (rough.score(*np.hsplit(windows, 2), barred=(0,)).margins.min(1) < -rough.doubt.limit - 1) & memorized
    assert wrongly_out.sum() > 5  # A fixed margin would lose these.
    assert (lm.memorized(windows) == memorized).all()
    assert lm.rough(1000) is lm


def test_mixed_precision_measures_its_margin_too(tmp_path):
    def edit(tensors):
        touchy(tensors)
        tensors.update({name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()})

    wide, mixed = memojax.load_model(tiny.write_model(tmp_path, edit=edit)), memojax.load_model(tmp_path, "mixed")
    windows, memorized = tiny.mixed_windows(wide, 240)
    least = mixed.score(*np.hsplit(windows, 2), barred=(0,)).margins.min(1)
    assert ((least < -mixed.doubt.limit - 1) & memorized).sum() > 5
    assert (mixed.memorized(windows) == memorized).all()


def test_the_sample_is_spread_over_the_rows_and_shrinks_as_rows_are_compared():
    measured = Doubt(floor=1)
    assert np.flatnonzero(measured.sample(10 * doubt.SAMPLE)).tolist() == list(range(0, 10 * doubt.SAMPLE, 10))
    measured.observe(np.array([[0.5, 30], [np.nan, np.inf]]), np.array([[-0.25, 20], [0, 0]]))
    assert measured.limit == doubt.SAFETY * 0.75
    assert measured.sample(100).sum() == doubt.SAMPLE - 1
    assert not Doubt(floor=0).sample(100).any()
