import json

import numpy as np
import pytest
from scipy import stats

import memojax
from memojax import Config, UserError
from memojax.heads import in_context, measures
from memojax.heads.prompt import choose_words, prompt
from memojax.heads.section import section
from memojax.heads.survey import FLAT, shown_curves, survey
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from tests import tiny
from tests.conftest import snapshot


def write_documents(path, lm, lengths):
    rng = np.random.default_rng(0)
    texts = lm.tokenizer.decode([rng.integers(1, 95, length) for length in lengths])
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def test_scores_and_curves_equal_the_literal_formulas(lm):
    found = survey(lm)
    attention, scores = lm.attention([found.prompt])[0, 1, 2], lm.scores([found.prompt])[0, 1, 2]
    row = found.table.to_pylist()[6]
    assert row["label"] == "L1H2"
    assert row["matching"] == pytest.approx(sum(attention[d, d - 99] for d in range(101, 201)) / attention[:, 1:].sum())
    for lag in (-8, 0, 1, 7):
        values = np.array([scores[s + 100, s + lag] for s in range(9, 93)], float)
        assert (row[f"mean_{lag}"], row[f"sem_{lag}"]) == pytest.approx((values.mean(), values.std() / 84**0.5))
        values -= [scores[s + 100, s - 8 : s + 9].mean(dtype=float) for s in range(9, 93)]
        assert row[f"centred_sem_{lag}"] == pytest.approx(values.std() / 84**0.5)


def test_an_offset_of_each_query_does_not_widen_the_error_bars(lm, monkeypatch):
    plain, real = shown_curves(survey(lm).table), lm.scores
    monkeypatch.setattr(lm, "scores", lambda tokens: real(tokens) + 1000.0 * np.arange(201)[:, None])
    np.testing.assert_allclose(shown_curves(survey(lm).table), plain, atol=1e-4)


def test_the_copying_score_equals_that_of_the_whole_circuit(lm):
    weights = {name: tensor.astype(float) for name, tensor in tiny.random_tensors(tiny.CONFIG).items()}
    tiny.only_letters(weights)
    centre, block = np.eye(32) - 1 / 32, "gpt_neox.layers.1"
    value = weights[f"{block}.attention.query_key_value.weight"].reshape(4, 3, 8, 32)[2, 2].T
    reads = weights["gpt_neox.embed_in.weight"] @ centre @ np.diag(weights[f"{block}.input_layernorm.weight"]) @ value
    writes = weights[f"{block}.attention.dense.weight"].T[16:24] @ centre
    logits = writes @ np.diag(weights["gpt_neox.final_layer_norm.weight"]) @ weights["embed_out.weight"].T
    eigenvalues = np.linalg.eigvals(reads @ (logits - logits.mean(1, keepdims=True)))
    assert measures.copying(lm.decoder)[1, 2] == pytest.approx(
        eigenvalues.sum().real / abs(eigenvalues).sum(), abs=1e-4
    )


def test_without_a_bias_the_prompt_takes_the_lowest_ids(tmp_path, lm):
    unbiased = tiny.write_model(tmp_path, edit=lambda tensors: tensors["gpt_neox.final_layer_norm.bias"].fill(0))
    words, rule = choose_words(memojax.load_model(unbiased))
    assert (words.tolist(), "lowest ids" in rule) == (list(range(1, 101)), True)
    assert "largest unembedding bias" in choose_words(lm)[1]
    assert sorted(prompt(words, 0, seed=3)[101:]) == words.tolist()


def test_several_prompts_are_averaged_and_ranks_compared(lm):
    found, words = survey(lm, prompts=3), choose_words(lm)[0]
    each = measures.matching(lm.attention([prompt(words, 0, seed) for seed in range(3)])).reshape(3, -1)
    np.testing.assert_allclose(found.table["matching"], each.mean(0), rtol=1e-5)
    np.testing.assert_allclose(found.table["matching_rank_mean"], (-each).argsort(1).argsort(1).mean(0) + 1)
    best = each.argmax(1)
    assert found.facts.matching_top_overlap == pytest.approx(np.mean(best == np.roll(best, 1)))


def test_knocking_out_nothing_changes_nothing_and_no_mask_compiles_again(lm, compiled):
    tokens = tiny.random_windows(2)[:, :41]
    logits = lm.logits(tokens)[:, :-1].astype(float)
    expected = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(lm.losses(tokens, knock_out=np.zeros((2, 4), bool))[0], expected, atol=1e-5)
    assert "score" in compiled()
    for keep_bias in (False, True):
        assert abs(lm.losses(tokens, knock_out=np.eye(2, 4, dtype=bool), keep_bias=keep_bias)[0] - expected).max() > 0.1
    assert not compiled()


@pytest.fixture(scope="module")
def surveyed(lm, tmp_path_factory):
    """Three checkpoints, given out of order. The last has a dead head."""
    work = tmp_path_factory.mktemp("heads")

    def kill(tensors):
        for leaf in ("weight", "bias"):
            tensors[f"gpt_neox.layers.0.attention.query_key_value.{leaf}"][:24] = 0

    models = [tiny.write_model(work / f"checkpoint-{s}", s, kill if s == 100 else None) for s in (20, 100, 3)]
    texts = write_documents(work / "documents.jsonl", lm, [511, 510, 600, 700, 5, 520])
    config = Config(model=models, out=work / "run", documents=work / "documents.jsonl", icl_draws=2)
    return memojax.score_heads(config), config, texts


def test_a_flat_curve_has_a_note_and_no_nan(surveyed):
    study = surveyed[0]
    dead, alive = study.heads("checkpoint-100").to_pylist()[:2]
    assert (dead["cmr_distance"], dead["note"], dead["copying"], alive["note"]) == (None, FLAT, 0, None)
    assert "flat lag curve, and so no fit: 1" in " ".join(study.summary().split())
    assert not any("nan" in path.read_text().lower() for path in study.path.rglob("*.csv"))


def test_heads_keep_their_identity_across_training(surveyed):
    listed = section(RunFolder(surveyed[0].path)).csv_files
    assert [(row["step"], row["run"]) for row in listed["heads_by_depth"][::2]] == [
        (s, "checkpoint-100") for s in (3, 20, 100)
    ]
    early = surveyed[0].heads("checkpoint-3").to_pylist()
    rows = [row for row in listed["heads_followed"] if row["step"] == 3 and "distance" in row["group"]]
    assert rows[0]["heads"] == 7  # all but the one that is dead at the end
    assert rows[0]["matching"] == pytest.approx(np.mean([head["matching"] for head in early[1:]]))
    for name in ("heads_followed.pdf", "heads_depth.png", "checkpoint-100/heads_training.png"):
        assert (surveyed[0].path / "figures" / name).stat().st_size > 5000


def test_the_in_context_score(surveyed):
    study, config, texts = surveyed
    lm, rows = memojax.load_model(config.model[0]), study.icl("checkpoint-20").to_pylist()
    tokens = np.array([[0, *ids[:511]] for ids in lm.tokenizer.encode(texts) if len(ids) >= 511])
    best = min(study.heads("checkpoint-20").to_pylist(), key=lambda head: head["cmr_distance"])
    mask = np.arange(8).reshape(2, 4) == 4 * best["layer"] + best["head"]
    intact, ablated = (lm.losses(tokens, knock_out=heads, keep_bias=True)[0] for heads in (mask & False, mask))
    intact, ablated = intact[:, 500] - intact[:, 50], ablated[:, 500] - ablated[:, 50]
    assert [row["condition"] for row in rows] == ["intact", "cmr_ablated", "random", "random_1", "random_2"]
    assert (rows[0]["documents"], rows[1]["heads_knocked_out"]) == (4, best["label"])
    assert [rows[0]["mean"], rows[0]["sem"], rows[1]["mean"], rows[1]["p_vs_intact"]] == pytest.approx(
        [intact.mean(), stats.sem(intact), ablated.mean(), stats.ttest_rel(intact, ablated).pvalue], abs=1e-3
    )
    assert rows[2]["mean"] == pytest.approx((rows[3]["mean"] + rows[4]["mean"]) / 2)
    assert "2 documents of fewer than 511 tokens" in " ".join(study.summary().split())


def test_equal_conditions_have_no_test(tmp_path):
    same = np.array([1.0, 2, 4])
    csv_io.write_csv(in_context.compare(same, same, same[None]), tmp_path / "icl.csv")
    assert csv_io.read_csv(tmp_path / "icl.csv")["p_vs_cmr"].null_count == 4


def test_a_second_run_does_nothing(surveyed):
    study, config, _ = surveyed
    before = snapshot(study.path)
    memojax.score_heads(config)
    assert snapshot(study.path) == before


def test_documents_that_are_too_short_are_refused_before_any_work(model, lm, tmp_path):
    write_documents(tmp_path / "d.jsonl", lm, [100, 600, 30])
    with pytest.raises(UserError, match="1 are that long, and 2 are too short"):
        memojax.score_heads(Config(model=model, out=tmp_path / "run", documents=tmp_path / "d.jsonl"))
    assert not (tmp_path / "run").exists()
