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


def test_one_group_in_a_class_gives_no_interval():
    part, groups = simulated(np.random.default_rng(0), (2, 2, 2), 50, 1)
    assert "min_f1_low" not in intervals.scores_with_intervals([part], np.where(part.labels == 1, 999, groups))


@pytest.mark.parametrize(("lead", "spread", "real"), [(0.2, None, None), (0.2, 0.01, True), (0.04, 0.04, False)])
def test_a_lead_is_real_only_with_repeats_that_agree(lead, spread, real):
    def row(score):
        ends = {"min_f1_low": score - 0.01, "min_f1_high": score + 0.01}
        return {"min_f1": score, "repeats": 3, "min_f1_seed_sd": spread} | ends

    assert intervals.lead_is_real(row(0.6 + lead), row(0.6)) is real
