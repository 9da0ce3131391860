import numpy as np
import pytest
from safetensors.numpy import load_file

import memojax
from memojax import UserError
from memojax.backends.jax.greedy_check import FIRST_TRY
from tests import literal, tiny


@pytest.fixture(scope="module")
def tensors(model):
    return load_file(model / "model.safetensors")


def test_logits_and_attention_match_the_literal_decoder(lm, tensors):
    tokens = tiny.random_windows(2)
    for row, logits, attention in zip(tokens, lm.logits(tokens), lm.attention(tokens), strict=True):
        expected = literal.decoder(tensors, tiny.CONFIG, row)
        np.testing.assert_allclose(logits, expected[0], atol=2e-5)
        np.testing.assert_allclose(attention, expected[1], atol=1e-5)


def test_id_0_is_a_token_and_nothing_is_added(lm, tensors):
    tokens = np.array([[0, 0, 5, 0, 7, 0]])
    np.testing.assert_allclose(lm.attention(tokens)[0], literal.decoder(tensors, tiny.CONFIG, tokens[0])[1], atol=1e-5)
    (ids,) = lm.tokenizer.encode([" a\tb "])
    assert len(ids) == 5
    assert lm.tokenizer.decode(ids[None]) == [" a\tb "]


def test_cached_decoding_matches_decoding_from_scratch(lm, tensors):
    prefixes = tiny.random_windows(3)[:, :32]
    assert lm.greedy(prefixes).tolist() == [literal.greedy(tensors, tiny.CONFIG, prefix) for prefix in prefixes]


def test_end_of_text_is_never_chosen(tmp_path):
    def favour_end_of_text(tensors):
        tensors["gpt_neox.final_layer_norm.bias"][0] = tensors["embed_out.weight"][0, 0] = 10

    folder = tiny.write_model(tmp_path, edit=favour_end_of_text)
    lm, prefixes = memojax.load_model(folder), tiny.random_windows(1)[:, :32]
    assert lm.logits(prefixes)[0, -1].argmax() == 0
    suffix = literal.greedy(load_file(folder / "model.safetensors"), tiny.CONFIG, prefixes[0])
    assert lm.greedy(prefixes).tolist() == [suffix]
    assert lm.memorized([[*prefixes[0], *suffix], [*prefixes[0], *[0] * 32]]).tolist() == [True, False]


def test_one_wrong_token_anywhere_in_the_suffix_is_not_memorized(lm):
    windows = tiny.mixed_windows(lm, 2)[0][1:].repeat(33, axis=0)
    windows[np.arange(32), 32 + np.arange(32)] += 1
    assert lm.memorized(windows).tolist() == [False] * 32 + [True]


@pytest.mark.parametrize("place", [32, 32 + FIRST_TRY - 1])
def test_a_token_that_only_a_rare_token_beats_is_not_memorized(lm, place):
    """The window is greedy but for one runner-up, and the token that beat it is not among the text's commonest."""
    window = tiny.mixed_windows(lm, 2)[0][1]
    for position in range(place, 64):
        order = 1 + np.argsort(-lm.logits(window[None])[0, position - 1, 1:])
        window[position] = order[int(position == place)]
    best = lm.greedy(window[None, :32])[0, place - 32]
    common = np.random.default_rng(0).choice(np.setdiff1d(np.arange(1, 100), best), (60, 64))
    assert not lm.memorized([window, *common]).any()


@pytest.mark.parametrize(("behind", "tries"), [(0.01, 2), (1, 1)])
def test_the_first_try_leaves_close_calls_to_the_second(tmp_path, monkeypatch, behind, tries):
    def constant_logits(tensors):
        tensors["gpt_neox.final_layer_norm.weight"][:], tensors["gpt_neox.final_layer_norm.bias"][:] = 0, np.eye(32)[0]
        tensors["embed_out.weight"][5:7, 0] = 9 - behind, 9

    lm, asked = memojax.load_model(tiny.write_model(tmp_path, edit=constant_logits)), []
    run = lm.runner.run
    monkeypatch.setattr(lm.runner, "run", lambda *given: asked.append(given[0]) or run(*given))
    assert not lm.memorized([[6] * 32 + [5] * 32])
    assert len(asked) == tries


def test_the_first_try_takes_its_rivals_from_the_text(tmp_path, monkeypatch):
    """As in a script that the tokenizer seldom saw: the lowest ids beat nothing."""

    def only_high_ids(tensors):
        tensors["gpt_neox.final_layer_norm.weight"][0], tensors["gpt_neox.final_layer_norm.bias"][0] = 0, 1
        tensors["embed_out.weight"][:200, 0] = -100

    lm, asked = memojax.load_model(tiny.write_model(tmp_path, edit=only_high_ids)), []
    windows = np.random.default_rng(0).integers(200, tiny.VOCAB, (200, 64))
    windows[:3, 32:] = lm.greedy(windows[:3, :32])
    run = lm.runner.run
    monkeypatch.setattr(lm.runner, "run", lambda *given: asked.append(len(given[1][0])) or run(*given))
    assert np.flatnonzero(lm.memorized(windows)).tolist() == [0, 1, 2]
    assert (sum(asked[:-1]), asked[-1]) == (200, 3)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_labels_do_not_depend_on_the_batch_size(model, lm, batch_size):
    windows, memorized = tiny.mixed_windows(lm, 75)
    other = memojax.load_model(model, batch_size=batch_size)
    assert (other.memorized(windows) == memorized).all()
    assert (other.greedy(windows[:, :32]) == lm.greedy(windows[:, :32])).all()
    programs = other.runner._programs.items()
    assert max(getattr(key[0], "pool", program.batch) for key, program in programs) == batch_size


def test_each_pass_compiles_once_however_many_windows_come(model, lm, compiled):
    windows, memorized = tiny.mixed_windows(lm, 150)
    fresh = memojax.load_model(model)
    compiled()
    for count in (5, 150, 37):
        fresh.memorized(windows[:count])
        fresh.continued(windows[:count], memorized[:count])
    assert sorted(compiled()) == ["generate", "score", "score", "score"]


@pytest.mark.parametrize("hint", ["right", "wrong", "all memorized"])
def test_attention_is_that_of_the_greedy_continuation_whatever_the_hint(lm, hint):
    windows, memorized = tiny.mixed_windows(lm, 6)
    likely = {"right": memorized, "wrong": ~memorized}.get(hint, np.ones(6, bool))
    suffixes, cells = lm.continued(windows, likely)
    assert (suffixes == lm.greedy(windows[:, :32])).all()
    attention = lm.attention(np.hstack([windows[:, :32], suffixes]))
    pooled = np.stack([attention.max(2), attention.mean(2)], 1)
    np.testing.assert_allclose(cells, pooled[..., *np.tril_indices(64)], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_near_a_million_give_finite_causal_maps(tmp_path, precision, sign):
    def huge_scores(tensors):
        bias = tensors["gpt_neox.layers.0.attention.query_key_value.bias"].reshape(4, 3, 8)
        bias[:, 0, -1], bias[:, 1, -1] = 1700, sign * 1700  # q.k / sqrt(8) is +-1.02e6
        tiny.to_float16(tensors)

    lm = memojax.load_model(tiny.write_model(tmp_path, edit=huge_scores), precision=precision)
    tokens = tiny.random_windows(1).repeat(2, axis=0)
    tokens[1, 40] += 1
    attention = lm.attention(tokens)
    np.testing.assert_allclose(attention.sum(-1), 1, atol=1e-5)
    assert not np.triu(attention, 1).any()
    assert (attention[0, :, :, :40] == attention[1, :, :, :40]).all()
    assert (attention[0, :, :, 40:] != attention[1, :, :, 40:]).any()


@pytest.mark.parametrize("bad", [-1, tiny.VOCAB])
def test_an_id_out_of_range_is_refused_with_its_row(lm, bad):
    tokens = tiny.random_windows(3)
    tokens[2, 9] = bad
    with pytest.raises(UserError, match=f"row 2 has the token id {bad}"):
        lm.attention(tokens)


def test_ids_beyond_the_tokenizer_are_compared_as_ids(tmp_path):
    lm = memojax.load_model(tiny.write_model(tmp_path))
    windows = np.array([window for window in tiny.mixed_windows(lm, 60)[0] if window[32:].max() > 256][:1] * 2)
    place = windows[1].argmax()
    windows[1, place] = 257 if windows[1, place] > 257 else 258
    assert len(set(lm.tokenizer.decode(windows))) == 1
    assert lm.memorized(windows).tolist() == [True, False]
