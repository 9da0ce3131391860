"""Each way in which the model saves work gives what the plain way gives."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads.programs import random_model
from memojax.backends.jax import tuning
from memojax.backends.jax.packing import packs
from memojax.backends.jax.passes import Generate
from memojax.lm import Sampling
from memojax.model.decoder import Knockout
from tests import tiny

SETTINGS = {
    "plain": {},
    "a window and learned positions": {"sliding_window": (7, 2048, 20, 2048), "learned_positions": True},
    "LongRoPE": {"original_context": 40, "long_divisors": (3.0,)},
    "dynamic scaling": {"original_context": 40, "dynamic_factor": 4},
}


def four_layers(lm, **settings):
    return random_model(dataclasses.replace(lm.architecture, layers=4, **settings), "float32")


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40), st.booleans())
def test_each_text_is_in_one_row_that_it_fits(lengths, share):
    found = packs(np.array(lengths), 700, share)
    assert sorted(text for rows in found.values() for row in rows for text in row) == list(range(len(lengths)))
    for size, rows in found.items():
        assert all(sum(lengths[text] for text in row) <= size <= 700 and (share or len(row) == 1) for row in rows)


def test_packing_leaves_little_padding():
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(20), np.log(1000), 500)).astype(int)
    assert sum(size * len(rows) for size, rows in packs(lengths, 2048, True).items()) < 1.03 * lengths.sum()


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_texts_that_share_a_row_do_not_see_each_other(lm, settings):
    model, rng = four_layers(lm, **settings), np.random.default_rng(0)
    texts = [rng.integers(1, 95, length) for length in (30, 600, 9, 62, 55, 2, 300, 17)]
    splits = [len(text) // 2 for text in texts]
    found = model.score_tokens(
        texts, [np.arange(at, len(text)) for text, at in zip(texts, splits, strict=True)], Sampling()
    )
    contexts, rests = zip(*(np.split(text, [at]) for text, at in zip(texts, splits, strict=True)), strict=True)
    alone, filled = model.score(contexts, rests, losses=True), model.sequences(rests).filled
    np.testing.assert_allclose(found.losses, alone.losses[filled], atol=1e-4)
    np.testing.assert_allclose(found.margins, alone.margins[filled], atol=1e-4)


@pytest.mark.parametrize(("stacked", "settings"), [(False, "plain"), (True, "plain"), (False, "LongRoPE")])
def test_conditions_that_share_the_lower_layers_equal_each_alone(lm, monkeypatch, stacked, settings):
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(stacked=stacked))
    model, rng = four_layers(lm, **SETTINGS[settings]), np.random.default_rng(0)
    pairs = np.hsplit(tiny.random_windows(3), 2)
    for lowest in range(5):
        heads = (rng.random((3, 4, 4)) < 0.4) & (np.arange(4)[:, None] >= lowest + np.reshape([1, 2, 0], (3, 1, 1)))
        together = model.score(*pairs, losses=True, knockout=Knockout(heads, np.array(False))).losses
        alone = [model.score(*pairs, losses=True, knockout=Knockout(one, np.array(False))).losses for one in heads]
        np.testing.assert_allclose(together, np.stack(alone, axis=1), atol=1e-5)
        assert (np.ptp(together, axis=1).max() > 1e-2) == (lowest < 4)


@pytest.mark.parametrize(("count", "share", "tried"), [(128, 0.1, 128), (128, 0.9, 4), (256, 0.9, 32)])
def test_the_first_try_is_left_out_where_most_windows_pass_it(lm, monkeypatch, count, share, tried):
    windows, memorized = tiny.random_windows(count), np.random.default_rng(0).random(count) < share
    windows[memorized, 32:] = lm.greedy(windows[memorized, :32])
    counts, run = [], lm.runner.run
    monkeypatch.setattr(
        lm.runner,
        "run",
        lambda one, rows, shared: (
            counts.append(len(rows[0]) * (shared.candidate_ids is not None)) or run(one, rows, shared)
        ),
    )
    assert (lm.memorized(windows) == memorized).all()
    assert sum(counts) == tried


def test_a_few_rows_get_a_small_batch_if_that_saves_enough(lm, monkeypatch):
    prefixes = tiny.random_windows(20)[:, :32]
    expected = (whole := four_layers(lm)).greedy(prefixes)
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(compile_flops=1))
    small = four_layers(lm)
    assert (small.greedy(prefixes) == expected).all()
    batches = [[one.batch for one in model.runner._programs.values()] for model in (whole, small)]
    full = Generate(32, 32).full_batch(tuning.CPU)
    assert batches == [[full], [full // 8]]
