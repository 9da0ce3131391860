"""Each way in which the model saves work gives what the plain way gives."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads.programs import random_model
from memojax.backends.jax import scoring, tuning
from memojax.backends.jax.packing import fill_rows, in_order, packed, row_length
from memojax.backends.jax.passes import Generate
from memojax.errors import UserError
from memojax.lm import NO_TOKEN, Sampling
from memojax.model.block import Knockout
from memojax.model.tree_attention import attend_fused, attend_in_blocks, plan_trees
from tests import tiny

WINDOWED = "a window and learned positions"
SETTINGS = {
    "plain": {},
    WINDOWED: {"sliding_window": (7, 2048, 20, 2048), "learned_positions": True},
    "growing queries": {"query_growth": (0.5, 16), "num_kv_heads": 2},
    "LongRoPE": {"original_context": 40, "long_divisors": (3.0,)},
    "dynamic scaling": {"original_context": 40, "dynamic_factor": 4},
}


def four_layers(lm, **settings):
    return random_model(dataclasses.replace(lm.architecture, layers=4, **settings), "float32")


def related_texts(rng, count, longest, vocab=95):
    """Each text goes on from some part of an earlier one, or from the whole of it, perhaps with nothing."""
    texts = [rng.integers(1, vocab, longest // 2)]
    for _ in range(count - 1):
        parent = texts[rng.integers(len(texts))]
        kept = parent[: rng.choice([1, rng.integers(1, len(parent) + 1), len(parent)])]
        texts.append(np.r_[kept, rng.integers(1, vocab, rng.choice([0, 1, 5, longest // 4]))][:longest])
    return texts


def slots_of(texts):
    size = row_length(texts, in_order(texts), 1024)
    return size * len(fill_rows(texts, in_order(texts), size, len(texts)))


@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([8, 100, 700]), st.sampled_from([1, 3, 30]))
def test_each_text_is_in_one_row_where_its_tokens_see_just_those_before_them(seed, count, size, most):
    texts = related_texts(np.random.default_rng(seed), count, size, vocab=4)
    rows = fill_rows(texts, in_order(texts), size, most)
    found, paths = packed(rows, size, texts)
    owners, slots = [(row, number) for row, own in enumerate(rows) for number, _ in own], np.arange(size)
    assert sorted(number for _, number in owners) == list(range(count)) and max(map(len, rows)) <= most
    for (row, number), path in zip(owners, paths, strict=True):
        assert found.tokens[row, path].tolist() == texts[number].tolist()
        assert found.positions[row, path].tolist() == list(range(len(path)))
        sees = (slots <= path[:, None]) & (path[:, None] < found.subtree_ends[row])
        assert (sees == (np.isin(slots, path) & (slots <= path[:, None]))).all()


def test_packing_leaves_little_padding():
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.uniform(np.log(20), np.log(1000), 500)).astype(int)
    assert slots_of([rng.integers(1, 95, length) for length in lengths]) < 1.03 * lengths.sum()


@pytest.mark.parametrize(("prefix", "own"), [(300, 75), (60, 5), (1000, 10), (300, 400)])
def test_a_shared_prefix_is_paid_for_by_many_texts(prefix, own):
    rng = np.random.default_rng(0)
    prefixes = rng.integers(1, 5000, (2, prefix))
    texts = [np.r_[prefixes[number % 2], rng.integers(1, 5000, own)] for number in range(1000)]
    assert slots_of(texts) < 1.7 * own * len(texts)


def test_a_token_that_texts_share_is_unembedded_once(lm, monkeypatch):
    counts, unembed = [], scoring.unembed
    monkeypatch.setattr(scoring, "unembed", lambda *given: counts.append(len(given[3])) or unembed(*given))
    texts = [np.r_[1:31, last] for last in (40, 41, 40, 42)]
    assert len(lm.score_tokens(texts, [np.arange(1, 31)] * 4, Sampling()).losses) == 4 * 30
    assert counts == [29 + 3]


def test_a_text_with_nothing_to_read_gets_no_row(lm):
    assert in_order([np.arange(0), np.arange(5), np.arange(0)]) == [(1, 0)]
    assert lm.score_tokens([np.arange(3)], [np.arange(0)], Sampling()).losses.shape == (0,)


def test_a_scored_id_out_of_range_is_refused(lm):
    with pytest.raises(UserError, match="out of the model's range"):
        lm.score_tokens([np.array([1, 2, lm.architecture.vocab])], [np.array([2])], Sampling())


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_texts_that_share_a_row_or_a_prefix_score_as_each_does_alone(lm, settings):
    model, rng = four_layers(lm, **settings), np.random.default_rng(0)
    texts = [rng.integers(1, 95, length) for length in (30, 600, 9, 62, 55, 2, 300, 17)]
    texts += [np.r_[texts[1][:kept], text] for kept in (35, 400) for text in related_texts(rng, 8, 60)]
    splits = [rng.integers(1, len(text)) for text in texts]
    found = model.score_tokens(
        texts, [np.arange(at, len(text)) for text, at in zip(texts, splits, strict=True)], Sampling()
    )
    tokens, positions = model.sequences(texts), np.c_[splits] + np.arange(599)
    alone = model.score_at(model.scoring(600, 599, losses=True), tokens.ids, positions.clip(max=599)).scores
    filled = positions < tokens.lengths[:, None]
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
    rows = (tiny.random_windows(20)[:, :32],)
    whole = four_layers(lm)
    expected = whole.runner.run(Generate(32, 32), rows).tokens
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(compile_flops=1))
    small = four_layers(lm)
    assert (small.runner.run(Generate(32, 32), rows).tokens == expected).all()
    batches = [[one.batch for one in model.runner._programs.values()] for model in (whole, small)]
    full = Generate(32, 32).full_batch(tuning.CPU)
    assert batches == [[full], [full // 8]]


def greedy_by_scoring(model, contexts, steps):
    """Reads each whole text again for every token."""
    texts = [list(context) for context in contexts]
    for _ in range(steps):
        logits = model.logits(model.sequences([np.pad(text, (0, 64 - len(text))) for text in texts]).ids)
        texts = [[*text, own[len(text) - 1].argmax()] for text, own in zip(texts, logits, strict=True)]
    return np.array([text[-steps:] for text in texts])


@pytest.mark.parametrize(
    ("stacked", "settings"), [(False, "a window and learned positions"), (True, "growing queries")]
)
def test_a_pool_that_drops_and_admits_contexts_writes_what_each_does_alone(lm, monkeypatch, stacked, settings):
    """There are more contexts than the pool has places, and they share prefixes and end at different steps."""
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(stacked=stacked, decoding_rows=24, attention_block=32))
    model, rng = four_layers(lm, **SETTINGS[settings]), np.random.default_rng(0)
    contexts = related_texts(rng, 90, 44)
    expected, steps = greedy_by_scoring(model, contexts, 14), rng.integers(1, 15, 90)
    expected[np.arange(14) >= steps[:, None]] = NO_TOKEN
    stop = np.bincount(expected[expected >= 0]).argmax()
    until_stop = np.where((expected == stop).cumsum(1) > 0, NO_TOKEN, expected)
    assert (model.generate_greedily(contexts, steps, [int(stop)]) == until_stop).all()

    is_spoiled = (rng.random(expected.shape) < 0.3) & (expected >= 0)
    true = [(row + spoiled)[:count] % 95 for row, spoiled, count in zip(expected % 95, is_spoiled, steps, strict=True)]
    wrong = np.array([(row[: len(own)] != own).sum() for row, own in zip(expected, true, strict=True)])
    most = rng.integers(0, 4, 90)
    found = model.compare_greedily(contexts, true, most, Sampling())
    assert (found.errors == np.minimum(wrong, most + 1)).all() and (wrong > most + 1).any()
    texts = list(map(np.concatenate, zip(contexts, true, strict=True)))
    scored = [np.arange(len(context), len(text))[:7] for context, text in zip(contexts, texts, strict=True)]
    exact = np.split(model.score_tokens(texts, scored, Sampling()).log_probabilities, np.cumsum(steps.clip(max=7))[:-1])
    assert (found.log_probability_bounds >= np.array(list(map(sum, exact))) - 1e-4).all()
    assert (found.log_probability_bounds < 0).all()


def test_fused_attention_gives_the_blocks_result_up_to_rounding(lm):
    """XLA's form of the kernel stands in for cuDNN's, which takes the same arguments."""
    rng = np.random.default_rng(0)
    texts = related_texts(rng, 40, 100)
    trees, _ = packed(fill_rows(texts, in_order(texts), 128, 40), 128, texts)
    rows = len(trees.tokens)
    operands = [jnp.asarray(rng.normal(size=(rows, 2, *heads, 128, 16))) for heads in ((3,), (), ())]
    architecture = dataclasses.replace(lm.architecture, sliding_window=(20, 20))
    given = *operands, jnp.asarray(trees.positions), plan_trees(jnp.asarray(trees.subtree_ends), 32), 20, architecture
    np.testing.assert_allclose(attend_fused(*given, implementation="xla"), attend_in_blocks(*given), atol=0.04)
