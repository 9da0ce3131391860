"""GPT-2 small against the CMR paper's saved values. Skipped without MEMOJAX_REFERENCE_DATA."""

import numpy as np
import pyarrow.csv
import pytest

import memojax
from memojax.heads import cmr
from memojax.heads.survey import PARAMETERS, curves_of, survey


@pytest.fixture(scope="module")
def saved(reference):
    return {kind: pyarrow.csv.read_csv(reference / "cmr" / f"gpt2-small_{kind}.csv") for kind in ("heads", "fits")}


@pytest.fixture(scope="module")
def ours(reference):
    return survey(memojax.load_model("openai-community/gpt2", "float32"))


def test_the_prompt_is_the_authors(ours, reference):
    words = pyarrow.csv.read_csv(reference / "cmr" / "gpt2-small_prompt.csv")["token_id"].to_pylist()
    assert ours.prompt.tolist() == [50256, *words, *words]


def test_scores_and_lag_curves(ours, saved):
    assert ours.table["label"] == saved["heads"]["label"]
    for name in saved["heads"].column_names[3:]:
        np.testing.assert_allclose(ours.table[name], saved["heads"][name], atol=1e-3, rtol=0)


def test_with_the_authors_table_the_fits_are_theirs(saved, reference):
    fit = cmr.fit(curves_of(saved["heads"]), table=np.load(reference / "cmr" / "crp_mean.npy"))
    for name, values in zip(("cmr_distance", *PARAMETERS), fit, strict=False):
        np.testing.assert_allclose(values, saved["fits"][name], rtol=1e-5)


def test_with_our_table_the_same_heads_are_cmr_like(ours, saved):
    distances = np.array(ours.table["cmr_distance"])
    assert ((distances < 0.5) == (np.array(saved["fits"]["cmr_distance"]) < 0.5)).sum() >= 141
    assert distances[5 * 12 + 1] < 0.02


def test_our_table_is_near_the_authors(reference):
    gaps = cmr.shipped_table().mean - np.load(reference / "cmr" / "crp_mean.npy")
    assert np.sqrt(np.square(gaps).mean()) <= 0.002
    assert np.abs(gaps).max() <= 0.02
