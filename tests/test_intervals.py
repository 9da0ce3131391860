import numpy as np
import pytest

from memojax.study.probe import intervals, metrics

CLASSES, VOTES = 3, 8


def simulated(rng, skill, groups_per_class, largest_group):
    """Windows of a group share most of their luck, and a window's predictions share all of its own."""
    sizes = np.tile(1 + np.arange(groups_per_class) % largest_group, CLASSES)
    groups = np.arange(len(sizes)).repeat(sizes)
    labels = groups // groups_per_class
    luck = rng.normal(size=(len(sizes), CLASSES))[groups] + 0.3 * rng.normal(size=(len(groups), CLASSES))
    logits = luck + np.diag(skill)[labels] + 0.5 * rng.normal(size=(1, VOTES, len(groups), CLASSES))
    return intervals.Evaluated(logits - np.log(np.exp(logits).sum(-1, keepdims=True)), labels), groups


@pytest.mark.parametrize(
    ("skill", "groups", "largest"),
    [((1.5, 1.5, 1.5), 100, 1), ((2.5, 1, 2), 40, 8), ((1.5, 1.5, 1.5), 20, 4)],
    ids=["tied classes", "overlapping windows", "few groups"],
)
def test_the_95_percent_interval_covers_a_known_score_90_to_99_times_in_100(skill, groups, largest):
    rng = np.random.default_rng(1)
    truth = metrics.scores(metrics.tally(*simulated(rng, skill, 100_000, 1)[0]))
    draws = (simulated(rng, skill, groups, largest) for _ in range(1000))
    rows = [intervals.scores_with_intervals([part], grouping) for part, grouping in draws]
    for name in ("min_f1", "mean_f1"):
        covered = np.mean([row[f"{name}_low"] <= truth[name] <= row[f"{name}_high"] for row in rows])
        print(name, covered)
        assert 0.90 <= covered <= 0.99


def test_copies_of_a_window_do_not_narrow_the_interval():
    part, groups = simulated(np.random.default_rng(0), (2, 2, 2), 50, 1)
    once, thrice = (intervals.scores_with_intervals([part] * n, np.tile(groups, n)) for n in (1, 3))
    assert thrice == pytest.approx(once, abs=1e-4)


def test_a_class_that_is_one_group_gets_an_interval_that_is_wide_enough():
    rng, skill = np.random.default_rng(2), (2.5, 1.5, 2.5)
    truth = metrics.scores(metrics.tally(*simulated(rng, skill, 100_000, 1)[0]))["min_f1"]
    covered = []
    for _ in range(200):
        (log_probabilities, labels), groups = simulated(rng, skill, 40, 1)
        rows = np.where(labels == 1, 40, groups)  # The middle class is 40 copies of one window.
        row = intervals.scores_with_intervals([intervals.Evaluated(log_probabilities[:, :, rows], labels)], rows)
        covered.append(row["min_f1_low"] <= truth <= row["min_f1_high"])
    assert (row["groups"], np.mean(covered) >= 0.93) == (1, True)


def test_a_perfect_score_is_less_sure_the_fewer_its_windows():
    def lowest(count):
        part, groups = simulated(np.random.default_rng(0), (99, 99, 99), count, 1)
        row = intervals.scores_with_intervals([part], groups)
        assert row["min_f1"] == row["min_f1_high"] == 1
        return row["min_f1_low"]

    assert lowest(5) < 0.8 < lowest(50) < 0.98 < lowest(500) < 1


@pytest.mark.parametrize("lead", [0, 0.6])
def test_the_interval_of_a_gain_covers_it_and_is_narrow_for_being_paired(lead):
    def pair(rng, groups_per_class, largest):
        (before, labels), groups = simulated(rng, (1.5, 1.5, 1.5), groups_per_class, largest)
        after = before + lead * np.eye(CLASSES)[labels]
        noisy = [one[:, :1] + 0.3 * rng.normal(size=one[:, :1].shape) for one in (after, before)]
        return [[intervals.Evaluated(one, labels)] for one in noisy], groups

    rng = np.random.default_rng(3)
    after, before = (metrics.scores(metrics.tally(*one))["min_f1"] for (one,) in pair(rng, 100_000, 1)[0])
    rows = [intervals.gain(*both, groups) for both, groups in (pair(rng, 60, 4) for _ in range(200))]
    covered = np.mean([row["gain_low"] <= after - before <= row["gain_high"] for row in rows])
    found = np.mean([row["gain_low"] > 0 for row in rows])
    assert covered >= 0.92
    assert found > 0.8 if lead else found < 0.04


@pytest.mark.parametrize(("lead", "spread", "real"), [(0.2, None, None), (0.2, 0.01, True), (0.04, 0.04, False)])
def test_a_lead_is_real_only_with_repeats_that_agree(lead, spread, real):
    def row(score):
        ends = {"min_f1_low": score - 0.01, "min_f1_high": score + 0.01}
        return {"min_f1": score, "repeats": 3, "min_f1_seed_sd": spread} | ends

    assert intervals.lead_is_real(row(0.6 + lead), row(0.6)) is real


def test_equal_predictions_have_one_interval_though_a_class_is_one_group():
    labels = np.arange(60) % 3
    logits = 2 * np.eye(3)[labels] + np.random.default_rng(0).normal(size=(1, 1, 60, 3))
    parts = [intervals.Evaluated(logits, labels)]
    row = intervals.scores_with_intervals(parts, np.where(labels == 2, 60, np.arange(60)), probed=parts)
    for end in ("low", "high"):
        assert row[f"min_f1_{end}"] == pytest.approx(row[f"min_f1_last_epoch_{end}"])
        assert row[f"min_f1_{end}"] == pytest.approx(row[f"probe_min_f1_{end}"])
