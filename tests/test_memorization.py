"""Rows of any lengths, the two policies, and mixed precision, with a CPU's kernels and with a GPU's."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.special import log_softmax

import memojax
from benchmarks.workloads import programs
from benchmarks.workloads.programs import random_model
from memojax import UserError, devices
from memojax.backends.jax import tuning
from memojax.backends.jax.passes import Generate
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import buckets, round_up
from memojax.backends.jax.unembedding import CpuUnembedding, Question, Unembedding
from memojax.kernels import matmul
from memojax.lm import Sampling
from memojax.memorization import greedy
from memojax.model.block import Knockout
from tests import literal, tiny

# A GPU's kernels at a size that suits a test, with several bands of the vocabulary.
AS_GPU = tuning.GPU._replace(scoring_tokens=1024, decoding_rows=16, unembedding=Unembedding(band=1))
NO_HEADS = Knockout(np.zeros((1, 2, 4), bool), np.array(False))


def load(folder, kind, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        if kind == "gpu":
            patch.setattr(tuning, "CPU", AS_GPU)
        return memojax.load_model(folder, *arguments, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def fond_of_ending(tensors):
        tensors["embed_out.weight"][0] *= 3
        tiny.to_float16(tensors)

    return tiny.write_model(tmp_path_factory.mktemp("models"), edit=fond_of_ending)


@pytest.fixture(scope="module")
def slow(folder):
    """Gives the literal decoder's logits and attention for one row."""
    tensors = load_file(folder / "model.safetensors")
    return lambda tokens: literal.decoder(tensors, tiny.CONFIG, np.asarray(tokens))


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def either(request, folder):
    return load(folder, request.param)


def decoded(slow, context, steps, suppress_tokens=()):
    tokens = list(context)
    for _ in range(steps):
        logits = slow(tokens)[0][-1]
        logits[list(suppress_tokens)] = -np.inf
        tokens.append(logits.argmax())
    return np.array(tokens[len(context) :])


def matches(lm, contexts, continuations, least):
    lengths = np.array(list(map(len, continuations)), int)
    right = lengths - lm.compare_greedily(contexts, continuations, lengths - least, Sampling()).errors
    return np.where(right >= least, right, -1)


def ragged(seed, count=8):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, tiny.VOCAB, rng.integers(1, 24)) for _ in range(count)]


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_pairs_of_any_lengths_are_scored_as_each_is_alone(either, slow, seed):
    contexts, continuations = ragged(seed), ragged(seed + 1)
    scores = either.score(contexts, continuations, losses=True, exact=True)
    for row, (context, rest) in enumerate(zip(contexts, continuations, strict=True)):
        logits, own = slow(np.r_[context, rest])[0][len(context) - 1 : -1], np.eye(tiny.VOCAB, dtype=bool)[rest]
        margins = logits[own] - np.where(own, -np.inf, logits).max(1)
        np.testing.assert_allclose(scores.margins[row, : len(rest)], margins, atol=1e-4)
        np.testing.assert_allclose(scores.losses[row, : len(rest)], -log_softmax(logits, 1)[own], atol=1e-4)
        assert (scores.margins[row, len(rest) :] == np.inf).all() and not scores.losses[row, len(rest) :].any()


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_matches_counts_what_free_decoding_gets_right_at_any_lengths(either, slow, seed):
    rng, contexts = np.random.default_rng(seed), ragged(seed)
    written = [decoded(slow, context, rng.integers(1, 24)) for context in contexts]
    texts = [np.where(rng.random(len(row)) < rng.choice([0, 0.2]), 1, row) for row in written]
    right = np.array([(text == row).sum() for text, row in zip(texts, written, strict=True)])
    least = np.array([len(row) - rng.integers(-1, 4) for row in written])
    assert matches(either, contexts, texts, least).tolist() == np.where(right >= least, right, -1).tolist()
    assert (
        greedy.is_verbatim(either.score(contexts, texts).margins).tolist() == (right == list(map(len, texts))).tolist()
    )


def test_the_audit_lets_the_model_end_a_text_and_the_study_does_not(either, slow):
    prefixes = tiny.random_windows(4)[:, :32]
    suffixes = np.array([decoded(slow, prefix, 32) for prefix in prefixes])
    ends = (suffixes == 0).any(1)
    assert ends.any()
    assert matches(either, prefixes, suffixes, np.full(4, 32)).tolist() == [32] * 4
    assert either.memorized(np.hstack([prefixes, suffixes])).tolist() == (~ends).tolist()


def test_no_rows_give_no_answers_and_bad_rows_are_named(lm):
    assert matches(lm, [], [], np.zeros(0, int)).shape == lm.score([], []).margins.shape[:1] == (0,)
    for contexts, continuations, message in [
        ([[1], []], [[1], [1]], "row 1 must be a list of at least one token id"),
        ([[1], [1]], [[1], [2, tiny.VOCAB]], f"row 1 has the token id {tiny.VOCAB}"),
        ([[1], [1]], [[1]], "2 contexts, but 1 continuations"),
        ([[1] * 2048], [[1]], "at most 2048 tokens, not 2049"),
    ]:
        with pytest.raises(UserError, match=message):
            matches(lm, contexts, continuations, 1)


def test_a_shape_that_most_rows_share_is_not_padded_and_the_others_take_few_shapes():
    shapes = np.array([[33, 7]] * 20 + [[5, 5], [40, 7]])
    found = [(len(rows), shape) for rows, shape, _ in buckets(shapes, round_up(shapes, 2))]
    assert found == [(21, [33, 7]), (1, [64, 16])]
    lengths = np.arange(1, 8193)
    rounded = round_up(lengths, 2**0.5)
    assert (rounded >= lengths).all() and (rounded <= np.maximum(16, 1.5 * lengths)).all()
    assert len(set(rounded)) < 20


@pytest.mark.parametrize(("kind", "prefix"), [("cpu", 24), ("gpu", 32)])
def test_every_part_of_the_study_shows_the_model_one_lead(folder, slow, kind, prefix):
    lm, prefixes = (
        load(folder, kind, "float32", bos_ids=[200], shape=(prefix, prefix)),
        tiny.random_windows(3)[:, :prefix],
    )
    prefixes[0, 0] = 200
    contexts = [prefixes[0], *(np.r_[200, row] for row in prefixes[1:])]
    suffixes = np.array([decoded(slow, context, prefix, suppress_tokens=[0]) for context in contexts])
    windows, length = np.hstack([prefixes, suffixes]), 2 * prefix
    assert (lm.greedy(prefixes) == suffixes).all()
    assert lm.memorized(windows).all()
    assert load(folder, kind, bos_ids=(), shape=lm.shape).memorized(windows).tolist() == [True, False, False]

    logits, attention = zip(*(slow(np.r_[pair]) for pair in zip(contexts, suffixes, strict=True)), strict=True)
    cells = np.array([maps[(..., *np.add(np.tril_indices(length), maps.shape[-1] - length))] for maps in attention])
    for hint in (True, False):
        found = lm.continued(windows, np.full(3, hint))
        assert (found.suffixes == suffixes).all()
        np.testing.assert_allclose(found.attention, np.stack([cells.max(2), cells.mean(2)], 1), rtol=1e-3, atol=1e-6)
    surprises = -log_softmax([row[-length:-1] for row in logits], axis=-1)
    losses = np.take_along_axis(surprises, windows[:, 1:, None], axis=2)[..., 0]
    np.testing.assert_allclose(lm.token_losses(windows, lm.policy), losses, atol=1e-4)
    scores = lm.score_knockouts(contexts, suffixes, NO_HEADS, (0,))
    assert (scores.margins > 0).all()
    np.testing.assert_allclose(scores.losses[:, 0], losses[:, -prefix:], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_product_in_pieces_is_as_exact_as_float32_at_any_scale(dtype):
    rng = np.random.default_rng(0)
    inputs = (rng.normal(size=(5, 64)) * np.c_[[0, 1e-20, 1, 1e6, 1e20]]).astype(np.float32)
    matrix = rng.normal(size=(7, 64)).astype(dtype)
    truth = inputs.astype(float) @ matrix.astype(float).T
    assert (abs(jax.jit(matmul.in_pieces)(inputs, matrix) - truth) <= 1e-6 * abs(truth).max(1, keepdims=True)).all()


@pytest.mark.parametrize("kernels", [Unembedding(band=1), CpuUnembedding(band=1)])
def test_bands_that_overlap_give_what_the_whole_vocabulary_does(kernels):
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(601, 8)).astype(np.float16), rng.normal(size=(601, 8)).astype(np.float32)
    logits, targets, suppress_tokens = hidden.astype(float) @ table.T, np.arange(601), tuple(range(0, 601, 7))
    allowed = np.where(np.isin(targets, suppress_tokens), -np.inf, logits)
    expected = allowed.diagonal() - np.where(np.eye(601), -np.inf, allowed).max(1)
    table, hidden, targets = map(jax.numpy.asarray, (table, hidden, targets))
    question = Question(table, hidden, targets, suppress_tokens)
    margins, _, losses, _ = kernels.scores(question, Sampling())
    assert (kernels.choose(table, hidden, suppress_tokens) == allowed.argmax(1)).all()
    np.testing.assert_allclose(losses, -log_softmax(logits, 1).diagonal(), atol=1e-4)
    for found in (margins, dataclasses.replace(kernels, unbanded_rows=601).margins(question).margins):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_mixed_precision_gives_the_answers_of_float32_where_narrow_arithmetic_does_not(tmp_path, kind):
    folder = tiny.write_model(
        tmp_path, edit=lambda t: t.update({k: v.astype(ml_dtypes.bfloat16) for k, v in t.items()})
    )
    wide, mixed = memojax.load_model(folder), load(folder, kind, "mixed")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(mixed.decoder)} == {"bfloat16", "float32"}
    windows, memorized = tiny.mixed_windows(wide, 45)
    narrow = mixed.score(windows[:, :32], windows[:, 32:], suppress_tokens=(0,)).margins
    assert ((narrow > 0).all(1) != memorized).any()
    assert (mixed.memorized(windows) == memorized).all()
    assert (matches(mixed, *np.hsplit(windows, 2), 29) == matches(wide, *np.hsplit(windows, 2), 29)).all()
    margins = mixed.score_knockouts(*np.hsplit(windows, 2), NO_HEADS, (0,)).margins
    assert ((margins[:, 0] > 0).all(1) == memorized).all()
    assert (mixed.continued(windows, np.arange(45) > 9).suffixes == wide.greedy(windows[:, :32])).all()


def test_an_overflow_of_float16_is_a_close_call_and_never_a_label(tmp_path):
    def overflow(tensors):
        tensors["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"][:, 0] = 1e-5
        tiny.to_float16(tensors)
        tensors["gpt_neox.layers.0.mlp.dense_h_to_4h.bias"] = 1e5 * np.eye(64, dtype=np.float32)[0]

    wide, mixed = memojax.load_model(tiny.write_model(tmp_path, edit=overflow)), load(tmp_path, "gpu", "mixed")
    windows, memorized = tiny.mixed_windows(wide, 3)
    assert (mixed.memorized(windows) == memorized).all()
    attention = wide.attention(windows[memorized])
    cells = mixed.continued(windows, memorized).attention[memorized]
    np.testing.assert_allclose(cells[:, 0], attention.max(2)[..., *np.tril_indices(64)], atol=2e-3)
    with pytest.raises(UserError, match=r"not finite.*float32"):
        mixed.losses(windows)


def test_weights_that_are_not_finite_are_an_error_and_not_a_label(tmp_path):
    lm = memojax.load_model(tiny.write_model(tmp_path, edit=lambda t: t["gpt_neox.final_layer_norm.bias"].fill(np.nan)))
    for call in (lm.memorized, lm.greedy):
        with pytest.raises(UserError, match=r"not finite.*damaged"):
            call(tiny.random_windows(1))


def test_the_listed_programs_are_those_that_a_study_and_an_audit_run(folder):
    lm = memojax.load_model(folder, "mixed")
    windows, memorized = tiny.mixed_windows(memojax.load_model(folder), 6)
    lm.memorized(windows)
    for hint in (memorized, np.ones(6, bool)):
        lm.continued(windows, hint)
    prefixes = tiny.random_windows(20)[:, :32]
    matches(lm, prefixes, memojax.load_model(folder).generate(prefixes, 32).tokens, 29)
    lm.score_tokens(windows[:1], [np.arange(32, 64)], Sampling(), zscores=True)
    listed = programs.study_passes(lm.architecture, "mixed") | programs.audit_passes(lm.runner, 256)
    assert {key[0] for key in lm.runner._programs} == set(listed.values())


def test_a_batch_shrinks_until_the_compiler_says_that_it_fits(lm):
    pass_, contexts = Generate(32, 32), tiny.random_windows(5)[:, :32]
    full = programs.compile_pass(lm.runner, pass_)
    tight = Runner(lm.decoder, lm.runner.mesh, full.bytes // 2)
    smaller = programs.compile_pass(tight, pass_)
    assert smaller.bytes < full.bytes // 2 and 16 <= smaller.batch < full.batch
    tokens = tight.run(pass_, (contexts,)).tokens
    assert (tokens == lm.generate(contexts, 32).tokens).all()
    with pytest.raises(UserError, match="too little memory"):
        programs.compile_pass(Runner(lm.decoder, lm.runner.mesh, 1000), pass_)


def test_lanes_change_no_bit_of_a_pass(lm, monkeypatch):
    windows = tiny.random_windows(70)
    side_by_side = lm.score(*np.hsplit(windows, 2), losses=True).losses
    monkeypatch.setattr(lm.runner, "tuning", lm.runner.tuning._replace(lanes=1))
    assert (lm.score(*np.hsplit(windows, 2), losses=True).losses == side_by_side).all()


def test_a_program_for_a_gpu_does_not_grow_with_depth(lm, monkeypatch):
    monkeypatch.setattr(tuning, "CPU", AS_GPU)

    def products_in(layers):
        architecture = dataclasses.replace(lm.architecture, layers=layers)
        (one,) = programs.abstract_programs(architecture, "mixed", devices.mesh(), 10**9, ("decoding",)).values()
        return one.program.compiled.as_text().count(" dot(")

    assert products_in(2) == products_in(12) > 0


def test_a_random_model_runs(lm):
    model = random_model(dataclasses.replace(lm.architecture, weight_type="float16"), "mixed")
    windows, memorized = tiny.mixed_windows(model, 3)
    assert (model.memorized(windows) == memorized).all()
