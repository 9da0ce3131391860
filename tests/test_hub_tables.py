"""`hf:` inputs, on local copies of the layouts of the paper's data sets."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memojax
from memojax import Config, UserError
from memojax.data.hub import fill_size
from memojax.data.table import token_lists
from memojax.model.source import find_model
from memojax.study.inputs import read_table
from tests import tiny
from tests.conftest import study_options

datasets = pytest.importorskip("datasets")
TOKENS = tiny.random_windows(6)


def write_dataset(folder, splits):
    (folder / "data").mkdir(parents=True)
    for split, table in splits.items():
        pq.write_table(table, folder / "data" / f"{split}-00000-of-00001.parquet")
    return folder


def filters_split(rows, scores):
    return pa.table(
        {
            "sequence_id": rows,
            "tokens": token_lists(TOKENS[rows]),
            "text": ["unused"] * len(rows),
            "memorization_score": pa.array(scores, pa.float32()),
            "sequence_duplicates": [row or -1 for row in rows],
            "huffman_coding_length": [1.0] * len(rows),
        }
    )


@pytest.fixture
def filters(tmp_path):
    splits = {
        "memories_deduped_70m": filters_split([0, 1], [1, 1]),
        "pile_deduped_70m": filters_split([1, 2, 3], [1, 0.5, 31 / 32]),
        "memories_deduped_2.8b": filters_split([4, 5], [1, 1]),
        "pile_deduped_2.8b": filters_split([0], [0]),
    }
    return write_dataset(tmp_path / "semantic-filters", splits)


def read(spec, model):
    return read_table(study_options(samples=spec), find_model(str(model))).samples


def test_each_model_gets_its_splits_and_only_the_columns_needed(filters, tmp_path):
    spec = f"hf:{filters}:memories_deduped_{{size}}+pile_deduped_{{size}}"
    small = read(spec, tiny.write_model(tmp_path / "pythia-70m-deduped"))
    assert (small.tokens == TOKENS[:4]).all()
    assert small.columns["memorized"].tolist() == [1, 1, 0, 0]
    np.testing.assert_array_equal(small.columns["sequence_duplicates"], [np.nan, 1, 2, 3])
    assert set(small.carried) == {"memorization_score"}
    assert read(spec, tiny.write_model(tmp_path / "pythia-2.8b-deduped-v0")).ids.to_pylist() == [4, 5, 0]


def test_memorized_evals_rows_are_memorized_and_keep_their_index(tmp_path, model):
    table = pa.table({"index": [441, 447], "tokens": token_lists(TOKENS[:2]), "__index_level_0__": [0, 1]})
    samples = read(
        f"hf:{write_dataset(tmp_path / 'pythia-memorized-evals', {'deduped.70m': table})}:deduped.70m", model
    )
    assert (samples.ids.to_pylist(), samples.columns["memorized"].tolist()) == ([441, 447], [1, 1])


def test_text_field_names_a_column_that_is_otherwise_not_read(tmp_path, model, lm):
    table = pa.table({"text": ["unused"] * 6, "body": lm.tokenizer.decode(TOKENS)})
    config = study_options(samples=f"hf:{write_dataset(tmp_path, {'train': table})}:train", text_field="body")
    assert (read_table(config, find_model(str(model))).samples.tokens == TOKENS).all()


def test_bad_specs(filters, model):
    with pytest.raises(UserError, match="cannot read the split nowhere"):
        read(f"hf:{filters}:nowhere", model)
    with pytest.raises(UserError, match="not of the form"):
        read("hf:lab/set", model)
    with pytest.raises(UserError, match="has no size"):
        fill_size("hf:a:b_{size}", "lab/model@step10b")


def test_after_fetch_the_hub_is_not_needed(filters, model, monkeypatch):
    for name in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, real=real, **options: real(str(filters), **options))
    spec = "hf:lab/semantic-filters:memories_deduped_70m+pile_deduped_70m"
    online = read(spec, model)
    assert spec in memojax.fetch(Config(model=model, samples=spec))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    assert read(spec, model).digest() == online.digest()
