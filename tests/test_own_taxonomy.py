import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memojax
from memojax import Config, UserError
from memojax.data.table import token_rows
from memojax.study.taxonomy.taxonomy import parse_taxonomy
from tests.conftest import SMALL


def chosen(study, taxonomy):
    classes, rows = parse_taxonomy(taxonomy).classes, study.selection().to_pylist()
    return [(classes.index(r["class"]), r["side"], r["sequence_id"]) for r in rows if r["taxonomy"] == taxonomy]


def test_built_in_column_and_python_nodes_choose_the_same_windows_and_score_the_same(copy):
    nodes = {"Common": lambda table: pc.greater(table["sequence_duplicates"], 5)}
    names = [f"Non-Memo, {node}, Others" for node in ("Recite[5]", "Many[sequence_duplicates>5]", "Common")]
    own = memojax.run(Config(out=copy, taxonomies=names), "train", nodes)
    names[2] = "Non-Memo, Column[Common], Others"
    assert chosen(own, names[0]) == chosen(own, names[1]) == chosen(own, names[2]) != []
    rows = {row.pop("taxonomy"): row for row in own.ranking.to_pylist()}
    assert rows[names[0]] == rows[names[1]] == rows[names[2]]
    with pytest.raises(UserError, match="already has a column Common with other values"):
        memojax.run(Config(out=copy), "train", {"Common": lambda table: np.ones(len(table), bool)})


def test_label_writes_the_losses_and_a_node_can_read_them(model, lm, table, tmp_path):
    samples = memojax.run(Config(model=model, samples=table, out=tmp_path / "a"), "label").samples()
    losses = lm.losses(token_rows(samples["tokens"]))[0]
    np.testing.assert_allclose(samples["prefix_loss"], losses[:, :31].mean(1), rtol=1e-5)
    np.testing.assert_allclose(samples["suffix_loss"], losses[:, 31:].mean(1), rtol=1e-5)
    suffix = np.array(samples["suffix_loss"])
    limit = round(float(np.median(suffix[np.array(samples["memorized"])])), 3)
    name = f"Non-Memo, Easy[suffix_loss<{limit}], Others"
    config = Config(model=model, samples=table, out=tmp_path / "b", taxonomies=name, **SMALL)
    assert "at most 108" in str(memojax.plan(config))
    study = memojax.run(config, "extract")
    assert {(index, suffix[id_ - 1000] < limit) for index, _, id_ in chosen(study, name) if index} == {(1, 1), (2, 0)}


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Column[is_licence]", "is_licence"),
        ("Column[note]", "needs true or false, and `note` has none in row"),
        ("Row[note==row 999]", "no row has the value 'row 999' in `note`"),
        ("Big[gaps>1]", "`gaps`"),
        ("Big[gaps>1+1]", "'1.1' is not a number"),
        ("Run[__import__('os').getcwd()]", "__import__"),
    ],
)
def test_a_missing_column_or_value_is_named(model, table, tmp_path, node, cause):
    pq.write_table(pq.read_table(table).append_column("gaps", pa.array([2, None] * 120)), tmp_path / "t.parquet")
    with pytest.raises(UserError, match=cause):
        memojax.run(
            Config(
                model=model, samples=tmp_path / "t.parquet", out=tmp_path / "r", taxonomies=f"Non-Memo,{node},Others"
            )
        )
    assert not (tmp_path / "r").exists()


@given(st.text(max_size=6), st.sampled_from(["", "<", ">=", "=", "!=", "<>"]), st.text(max_size=6) | st.just("0.5"))
def test_any_condition_is_refused_or_has_one_spelling_and_a_safe_file_name(column, sign, value):
    with contextlib.suppress(UserError):
        taxonomy = parse_taxonomy(f"Non-Memo, Own[{column}{sign}{value}], Others")
        assert parse_taxonomy(taxonomy.name).name == taxonomy.name
        assert taxonomy.slug.isascii()
        assert not set(taxonomy.slug) & set('/\\:*?"<>| ')
