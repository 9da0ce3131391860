import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from memojax import Config, UserError
from memojax.heads import cmr
from memojax.heads.cmr import recall, table
from memojax.verbs import write_crp_table

LAGS = np.arange(-5, 6)


def literal_recalls(beta_enc, beta_rec, gamma, start, draws):
    """One run, with the context as a vector."""
    matrix = np.array([[(1 - beta_enc) ** (j - i - 1) if j > i else 0 for j in range(101)] for i in range(101)])
    context, recalls = np.eye(101)[start], []
    for draw in draws:
        activation = (context @ matrix).cumsum()
        if (item := int(np.searchsorted(activation, draw * activation[-1], side="right"))) == 100:
            break
        recalls.append(item)
        retrieved = (1 - gamma) * np.eye(101)[item] + gamma * matrix[:, item]
        context = (1 - beta_rec) * context + beta_rec * retrieved / np.linalg.norm(retrieved)
        context /= np.linalg.norm(context)
    return recalls


@settings(max_examples=8)
@given(st.floats(0.05, 1), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_recall_equals_the_literal_model_on_the_same_random_numbers(beta_enc, beta_rec, gamma, start):
    random = recall.jax.random
    draws = np.array(random.uniform(random.fold_in(random.key(0), start), (50, 10))).T
    runs = [[item for item in run if item >= 0] for run in cmr.simulate(beta_enc, beta_rec, gamma, start, 10).tolist()]
    expected = [literal_recalls(beta_enc, beta_rec, gamma, start, row) for row in draws]
    assert sum(ours == theirs for ours, theirs in zip(runs, expected, strict=True)) >= 9  # float32 may flip a draw


def test_each_run_counts_once_and_lags_out_of_range_count_in_its_total():
    shares = recall._lag_shares(np.array([[4, 5, 30, 30], [2, -1, -1, -1], [-1, -1, -1, -1]]), start=3)
    assert {int(lag): share for lag, share in zip(cmr.LAGS, shares, strict=True) if share} == {1: 0.5, 0: 0.25, -1: 1}


def test_the_closed_forms():
    assert cmr.crp(1, 1, 0)[cmr.LAGS == 1] == 1
    assert not cmr.crp(0.5, 1, 0)[cmr.LAGS <= 0].any()
    fixed = 0.5 ** abs(cmr.LAGS)  # the difference of two geometric draws
    np.testing.assert_allclose(cmr.crp(0.5, 0, 0), fixed / fixed.sum(), atol=1e-9)


@pytest.mark.parametrize("point", [(11, 15, 3), (0, 20, 10), (19, 0, 0)])
def test_the_shipped_table_is_what_the_code_computes(point):
    computed = cmr.crp(*(axis[index] for axis, index in zip(table.GRID, point, strict=True)))
    np.testing.assert_allclose(cmr.shipped_table().mean[point], computed, atol=1e-3)


def test_the_command_writes_a_table_and_overwrites_none(tmp_path, monkeypatch):
    by_start = np.random.default_rng(0).random((20, 17))
    monkeypatch.setattr(table, "crp_by_start", lambda *point, **_: by_start + np.dot(point, [100, 10, 1]))
    write_crp_table(Config(out=tmp_path / "t.npz"))
    with np.load(tmp_path / "t.npz") as stored:
        np.testing.assert_allclose(stored["mean"][11, 15, 3], by_start.mean(0) + 60 + 7.5 + 0.3, rtol=1e-6)
        np.testing.assert_allclose(stored["sem"][0, 0, 0], by_start.std(0, ddof=1) / 20**0.5, rtol=1e-5)
    with pytest.raises(UserError, match="exists"):
        write_crp_table(Config(out=tmp_path / "t.npz"))


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_the_fit_equals_a_loop_over_the_grid(seed):
    curve = np.random.default_rng(seed).normal(size=11) + 4 * 0.5 ** abs(LAGS - 1)
    shifted, tried = curve - curve.min(), []
    crps = cmr.shipped_table().mean[..., 3:14].reshape(-1, 11).astype(float)
    for point, crp in zip(itertools.product(*table.GRID), crps, strict=True):
        shape = crp / crp.sum() - (crp / crp.sum()).min()
        scale = shifted.max() / shape.max()
        tried.append((np.mean((scale * shape - shifted) ** 2) / shifted.var(), *point, scale))
    np.testing.assert_allclose(cmr.fit(curve)[:5], min(tried), rtol=1e-9)


def test_a_human_crp_has_no_lag_0_and_its_parameters_come_back():
    curve = np.where(LAGS == 0, np.nan, 3 * cmr.shipped_table().mean[11, 15, 3, 3:14])
    for fit in (cmr.fit(curve), cmr.fit(curve[LAGS != 0], lags=LAGS[LAGS != 0])):
        assert fit[:4] == pytest.approx((0, 0.6, 0.75, 0.3), abs=1e-9)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cmr.fit(np.ones(11)), "flat"),
        (lambda: cmr.gaussian_distance(np.zeros(11)), "flat"),
        (lambda: cmr.fit(np.arange(10)), "give its lags"),
        (lambda: cmr.fit([1, 2, 3], lags=[1, 2, 9]), "from -8 to 8"),
        (lambda: cmr.fit([1, np.inf, 3]), "finite"),
        (lambda: cmr.crp(0.5, 1.5, 0), "beta_rec must be from 0 to 1"),
        (lambda: cmr.simulate(0.5, 0.5, 0, start=100), "start must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(UserError, match=cause):
        call()


def bell(lags, base, height, centre, width):
    return base + height * np.exp(-((lags - centre) ** 2) / (2 * width**2))


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
@settings(max_examples=10)
@given(st.floats(-4, 4), st.floats(0.5, 3), st.sampled_from([-8, 8]), st.integers(0, 1000))
def test_the_gaussian_is_as_good_as_a_general_optimiser_from_many_starts(centre, width, height, seed):
    curve = bell(LAGS, 1, height, centre, width) + np.random.default_rng(seed).normal(size=11) / 2
    errors = []
    for start in LAGS:
        with contextlib.suppress(RuntimeError):
            found = optimize.curve_fit(bell, LAGS, curve, (0, height, start, 1))[0]
            errors.append(np.mean((bell(LAGS, *found) - curve) ** 2) / curve.var())
    assert cmr.gaussian_distance(curve) == pytest.approx(min(errors), abs=1e-3)


def free_recall(*recalls):
    """A subject for each string, who studies the list abcd and recalls the string's letters."""
    return [
        {"subject": subject, "list": 1, "trial_type": kind, "position": position, "item": item}
        for subject, recalled in enumerate(recalls)
        for kind, items in (("study", "abcd"), ("recall", recalled))
        for position, item in enumerate(items, 1)
    ]


def test_peoples_crp_counts_only_the_transitions_that_were_possible(tmp_path):
    # The second subject's intrusion and repeat leave only the transition from d to a.
    rows = free_recall("bca", "bxcbda")
    found = dict(zip(cmr.LAGS.tolist(), cmr.lag_crp(pa.Table.from_pylist(rows[::-1])), strict=True))
    assert {lag: share for lag, share in found.items() if not np.isnan(share)} == {-3: 1, -2: 1, -1: 0, 1: 0.5, 2: 0}
    lines = ["Subject;List;Trial type;Position;Item", *(";".join(map(str, row.values())) for row in rows)]
    (tmp_path / "recall.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    np.testing.assert_equal(cmr.lag_crp(tmp_path / "recall.csv"), list(found.values()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"trial_type": "test"}, "study or recall"), ({"position": 2}, "two study rows"), ({"item": "b"}, "repeats an")],
)
def test_a_table_of_recall_that_is_ambiguous_is_refused(change, cause):
    first, *rest = free_recall("bca")
    with pytest.raises(UserError, match=cause):
        cmr.lag_crp(pa.Table.from_pylist([first | change, *rest]))
