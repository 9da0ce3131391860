import collections
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memojax
from memojax import Config, UserError
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.windows import StudyModel
from memojax.data.table import token_rows
from memojax.runs import folder as folder_module
from memojax.runs import journal
from tests import literal, tiny
from tests.conftest import SMALL, snapshot

RECITE, HOPELESS = "Non-Memo, Recite[5], Others", "Non-Memo, Recite[1k], Others"


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_, **__: pytest.fail("the model was run"))


def with_claims(table, path, flipped):
    claims = np.arange(240) % 3 > 0
    claims[flipped] ^= True
    pq.write_table(pq.read_table(table).append_column("memorized", pa.array(claims)), path)
    return path


def test_the_run_folder(study):
    names = {path.relative_to(study.path).as_posix() for path in study.path.rglob("*")}
    slug = "non-memo_guess_others"
    assert names >= {
        *("run.json", "ranking.csv", "tiny/ranking.csv", "tiny/samples.parquet", "tiny/selection.parquet"),
        *("tiny/predictions.parquet", f"tiny/localization/{slug}.npz", "tiny/attention/part-000000/maps/zarr.json"),
        *(f"figures/tiny/{slug}_{kind}.png" for kind in ("layers", "delta", "confusion")),
    }
    assert [path.name for path in (study.path / "tiny" / "checkpoints" / slug).iterdir()] == ["epoch-2"]
    record = json.loads((study.path / "run.json").read_text())
    assert (record["format_version"], record["config"]["code_detector"], record["config"]["epochs"]) == (
        3,
        "builtin",
        2,
    )
    assert set(record["seconds"]) == {"label", "extract", "train", "localize", "report"}
    assert study.delta("tiny", "Non-Memo, Guess, Recall").shape == (3, 2, 64, 64)
    assert study.samples("tiny")["note"].to_pylist()[:2] == ["row 0", "row 1"]


def test_stored_attention_is_the_models_on_its_own_continuation(study, lm):
    selected = {row["sequence_id"]: row["class"] for row in study.selection().to_pylist()}
    assert collections.Counter(selected.values()) == {"Non-Memo": 36, "Guess": 36, "Others": 36}
    assert all(["Non-Memo", "Guess", "Others"][(id_ - 1000) % 3] == name for id_, name in selected.items())
    ids = np.array(list(selected))[::9]
    prefixes = token_rows(study.samples()["tokens"])[ids - 1000, :32]
    assert (study.greedy_suffixes(None, ids) == lm.greedy(prefixes)).all()
    attention = lm.attention(np.hstack([prefixes, lm.greedy(prefixes)]))
    expected = np.stack([attention.max(2), attention.mean(2)], axis=1)
    np.testing.assert_allclose(study.attention("tiny", ids), expected, rtol=1e-3, atol=1e-6)


def min_f1(predictions):
    pairs = collections.Counter((row["label"], row["predicted"]) for row in predictions)
    names = {label for label, _ in pairs}
    return min(2 * pairs[n, n] / sum(pairs[n, m] + pairs[m, n] for m in names) for n in names)


def test_the_ranking_follows_from_the_saved_predictions(study):
    predictions, (row,) = study.predictions().to_pylist(), study.ranking.to_pylist()
    assert len(predictions) == 8 * 2 * 36
    assert {p["sequence_id"] for p in predictions} == {
        r["sequence_id"] for r in study.selection().to_pylist() if r["side"] == "eval"
    }
    assert row["min_f1"] == pytest.approx(min_f1(predictions))
    assert row["min_f1_last_epoch"] == pytest.approx(min_f1([p for p in predictions if p["epoch"] == 2]))
    classes = row["taxonomy"].split(", ")
    assert row["mean_loss"] == pytest.approx(
        -np.mean([np.log(p["probabilities"][classes.index(p["label"])]) for p in predictions])
    )


def test_a_second_run_does_nothing_even_after_a_move(study, copy, model, table, no_model):
    before = snapshot(copy)
    for config in (Config(model=model, samples=table, out=copy, **SMALL), Config(out=copy)):
        assert memojax.run(config).ranking == study.ranking
    assert snapshot(copy) == before


def test_stage_by_stage_equals_one_run(study, model, table, tmp_path):
    labelled = memojax.run(Config(model=model, samples=table, out=tmp_path), "label")
    assert labelled.samples()["category"].to_pylist() == ["Non-Memo", "Guess", "Recall"] * 80
    assert memojax.run(Config(out=tmp_path, **SMALL), "extract").selection() == study.selection()
    with pytest.raises(UserError, match="`memojax train` makes it"):
        _ = memojax.open_run(tmp_path).ranking
    assert memojax.run(Config(out=tmp_path, epochs=2), "train").ranking == study.ranking


def test_taxonomies_can_be_added_and_one_that_cannot_be_filled_is_skipped(study, copy, no_figures):
    checkpoints = snapshot(copy / "tiny" / "checkpoints")
    rows = {
        row["taxonomy"]: row for row in memojax.run(Config(out=copy, taxonomies=[RECITE, HOPELESS])).ranking.to_pylist()
    }
    assert rows["Non-Memo, Guess, Others"] == study.ranking.to_pylist()[0]
    assert (rows[RECITE]["skipped"], rows[HOPELESS]["min_f1"]) == (None, None)
    assert rows[HOPELESS]["skipped"] == "class Recite[1k] is too small: it has 0 windows, and needs 36"
    assert list(rows)[-1] == HOPELESS
    assert checkpoints.items() < snapshot(copy / "tiny" / "checkpoints").items()


def test_several_models_are_pooled_only_where_all_filled(model, lm, tmp_path):
    other = tiny.write_model(tmp_path / "elsewhere" / "tiny", seed=1)
    theirs = np.array(tiny.study_table(memojax.load_model(other))["tokens"].to_pylist())
    both = pa.concat_tables([tiny.study_table(lm)] * 2).drop_columns(["sequence_id", "tokens", "sequence_duplicates"])
    tokens = [*tiny.study_table(lm)["tokens"].to_pylist(), *theirs.tolist()]
    duplicates = [*(1 + np.arange(240) // 3 % 10), *[1] * 240]
    pq.write_table(
        both.append_column("tokens", [tokens]).append_column("sequence_duplicates", [duplicates]),
        tmp_path / "t.parquet",
    )
    config = Config(
        model=[model, other],
        samples=tmp_path / "t.parquet",
        taxonomies=["Non-Memo, Guess, Others", RECITE],
        out=tmp_path / "run",
        **SMALL,
    )
    study = memojax.run(config, "train")
    assert study.models == ["tiny", "tiny-2"]
    scored, skipped = study.ranking.to_pylist()
    pooled = [
        p for name in study.models for p in study.predictions(name).to_pylist() if p["taxonomy"] == scored["taxonomy"]
    ]
    assert scored["min_f1"] == pytest.approx(min_f1(pooled))
    assert skipped["skipped"].endswith("(tiny-2)")
    assert study.model_ranking(model)["skipped"].null_count == 2


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"epochs": 3},
        {"train_per_class": 20},
        {"split": "rows"},
        {"precision": "mixed"},
        {"pooling": "mean"},
        {"gradients": "plain"},
        {"code_detector": "column"},
        {"max_rows": 9},
    ],
    ids=str,
)
def test_a_change_that_would_mix_results_is_refused_by_name(copy, change):
    before = snapshot(copy)
    with pytest.raises(UserError, match=f"^{next(iter(change))} is "):
        memojax.run(Config(out=copy, **change))
    assert snapshot(copy) == before


def test_the_input_is_known_by_its_content(copy, table, tmp_path, no_model):
    memojax.run(Config(out=copy, samples=shutil.copy(table, tmp_path / "same.parquet")))
    pq.write_table(pq.read_table(table)[:-1], tmp_path / "same.parquet")
    with pytest.raises(UserError, match="samples: the input is not the one"):
        memojax.run(Config(out=copy, samples=tmp_path / "same.parquet"))


def test_a_model_folder_that_changed_is_refused(table, tmp_path):
    config = Config(model=tiny.write_model(tmp_path / "m"), samples=table, out=tmp_path / "run")
    memojax.run(config, "label")
    tiny.write_model(tmp_path / "m")
    memojax.run(config, "label")
    tiny.write_model(tmp_path / "m", seed=1)
    with pytest.raises(UserError, match="has changed"):
        memojax.run(config, "label")


def test_reuse_copies_attention(study, model, table, tmp_path, no_model):
    claimed = with_claims(table, tmp_path / "t.parquet", [])
    new = memojax.run(Config(model=model, samples=claimed, out=tmp_path / "run", reuse=study.path, **SMALL), "extract")
    ids = new.selection()["sequence_id"]
    assert (new.attention(None, ids) == study.attention(None, ids)).all()


@pytest.mark.parametrize("sizes", [SMALL, {}], ids=["given", "automatic"])
def test_a_few_wrong_labels_are_replaced_and_counted(model, table, tmp_path, sizes):
    claimed = with_claims(table, tmp_path / "t.parquet", np.arange(0, 240, 11))
    config = Config(model=model, samples=claimed, out=tmp_path / "run", **sizes)
    study = memojax.run(config, "extract")
    assert all(
        (row["class"] == "Non-Memo") == ((row["sequence_id"] - 1000) % 3 == 0) for row in study.selection().to_pylist()
    )
    corrected = [row for row in study.samples().to_pylist() if row["memorized"] != row["claimed_memorized"]]
    assert len(corrected) == study.record["models"]["tiny"]["replaced"] > 0
    assert all(row["verified"] and row["category"] for row in corrected)
    assert study.record["config"]["eval_per_class"] == sizes.get("eval_per_class", 24)


def test_replacements_do_not_depend_on_other_taxonomies(model, table, tmp_path):
    claimed = with_claims(table, tmp_path / "t.parquet", np.arange(0, 240, 11))

    def chosen(out, *taxonomies):
        study = memojax.run(
            Config(model=model, samples=claimed, out=tmp_path / out, taxonomies=taxonomies, **SMALL), "extract"
        )
        return [row for row in study.selection().to_pylist() if row["taxonomy"] == RECITE]

    chosen("later", "Non-Memo, Guess, Others")
    assert chosen("alone", RECITE) == chosen("later", RECITE)


def test_another_models_labels_are_an_error_that_label_mends(model, table, tmp_path):
    config = Config(
        model=model,
        samples=with_claims(table, tmp_path / "t.parquet", np.arange(0, 240, 2)),
        out=tmp_path / "run",
        **SMALL,
    )
    with pytest.raises(UserError, match="labels are another model's"):
        memojax.run(config, "extract")
    memojax.run(config, "label")
    assert len(memojax.run(config, "extract").selection()) == 108


def test_unset_sizes_are_the_most_that_the_data_gives(model, table, tmp_path):
    study = memojax.run(Config(model=model, samples=table, out=tmp_path), "extract")
    assert "52 training and 26 evaluation windows a class" in study.summary()
    windows = token_rows(study.samples()["tokens"])
    sides = [
        [r["sequence_id"] - 1000 for r in study.selection().to_pylist() if r["side"] == side]
        for side in ("train", "eval")
    ]
    assert not literal.runs(windows[sides[0]]) & literal.runs(windows[sides[1]])


def test_labelling_goes_on_from_its_journal(model, table, tmp_path, monkeypatch):
    asked, real = [], StudyModel.memorized

    def stops_once(lm, windows, policy):
        asked.append(len(windows))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return real(lm, windows, policy)

    monkeypatch.setattr(StudyModel, "memorized", stops_once)
    monkeypatch.setattr(journal, "BLOCK", 50)
    monkeypatch.setattr(journal, "_BLOCKS_A_PAGE", 1)
    config = Config(model=model, samples=table, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        memojax.run(config, "label")
    assert memojax.run(config, "label").samples()["memorized"].to_pylist() == [False, True, True] * 80
    assert sum(asked[3:]) == 140


def test_deleted_pieces_are_made_again(study, copy, no_figures):
    for piece in ("attention/part-000000", "checkpoints", "localization"):
        shutil.rmtree(copy / "tiny" / piece)
    again = memojax.run(Config(out=copy))
    assert again.predictions() == study.predictions()
    assert (again.delta() == study.delta()).all()


def test_a_second_job_is_turned_away(copy):
    with folder_module.RunFolder(copy).locked(), pytest.raises(UserError, match="another memojax job"):
        memojax.run(Config(out=copy))


@pytest.mark.parametrize("name", ["ranking.csv", "run.json", "tiny", "figures"])
def test_files_that_are_not_ours_are_never_overwritten(model, table, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="not written by memojax"):
        memojax.run(Config(model=model, samples=table, out=tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_newer_format_is_refused(copy):
    (copy / "run.json").write_text('{"format_version": 4}')
    with pytest.raises(UserError, match="format version 4"):
        memojax.open_run(copy)


def test_too_little_disk_is_found_before_extraction(model, table, tmp_path, monkeypatch, no_model):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1_000_000))
    with pytest.raises(UserError, match="too little disk"):
        memojax.run(Config(model=model, samples=with_claims(table, tmp_path / "t.parquet", []), out=tmp_path / "run"))


def test_too_little_memory_is_found_before_any_work(model, table, tmp_path, monkeypatch, no_model):
    monkeypatch.setattr(memojax.devices, "memory", lambda: 100_000_000)
    with pytest.raises(UserError, match="too little memory"):
        memojax.run(Config(model=model, samples=table, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_plan_needs_no_weights_and_predicts_the_run(study, model, table, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    options = {"model": bare, "taxonomies": ["Non-Memo, Guess, Others", HOPELESS], "out": tmp_path / "run", **SMALL}
    plan = memojax.plan(Config(samples=with_claims(table, tmp_path / "t.parquet", []), **options))
    assert (plan.models[0].windows, list(plan.models[0].skipped)) == (108, [HOPELESS])
    written = sum(path.stat().st_size for path in (study.path / "tiny").rglob("*") if path.is_file())
    assert written < plan.disk < 3 * written
    assert "at most 108" in str(memojax.plan(Config(samples=table, devices="8x80GB", **options)))
    assert not (tmp_path / "run").exists()


def test_reuse_refuses_attention_of_another_precision(study, model, table, tmp_path):
    with pytest.raises(UserError, match=r"reuse: the precision of .* is float32, and this study's is mixed"):
        memojax.run(Config(model=model, samples=table, out=tmp_path, reuse=study.path, precision="mixed"))


def test_a_study_of_an_audit_with_one_kind_of_hit_has_one_class_of_them(model, lm, tmp_path, no_figures):
    rows = [row for row in tiny.study_table(lm).to_pylist() if row["sequence_id"] % 3 != 1001 % 3]
    texts = lm.tokenizer.decode([row["tokens"] for row in rows])
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    memojax.scan(Config(model=model, corpus=tmp_path / "a.jsonl", out=tmp_path / "run"))
    for options in ({"train_per_class": 50, "eval_per_class": 25}, {}):
        selection = memojax.run(Config(out=tmp_path / "run", **options), "extract").selection()
        assert collections.Counter(selection["taxonomy"].to_pylist()) == {"Non-Memo, Others": 150}
