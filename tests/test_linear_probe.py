import types

import numpy as np
import pytest
from scipy import special, stats

from memojax.runs.folder import RunFolder
from memojax.shapes import Shape
from memojax.study import findings
from memojax.study.contents import read_contents
from memojax.study.probe import baselines, linear
from memojax.study.probe.triangle import unpack
from tests.test_study import min_f1


class InMemory(types.SimpleNamespace):
    def __len__(self):
        return len(self.cells)

    def read(self, rows):
        return self.cells[rows]


def literal_features(one_map, prefix):
    """The features of one map, cell by cell."""
    found = np.zeros((2, 12))
    for query, row in enumerate(one_map.astype(float)):
        part = found[int(query >= prefix)]
        for key, weight in enumerate(row[: query + 1]):
            distance = query - key
            band = 0 if key == 0 else 1 if distance == 0 else 2 if distance == 1 else 3 if distance <= 8 else 4
            part[band] += weight
            part[5 + band] += weight**2
            part[10] += weight**0.5
        part[11] += row.max()
    return found.ravel()


@pytest.mark.parametrize("shape", [Shape(13, 7), Shape(1, 5)])
def test_the_features_are_the_literal_sums_of_each_layer(shape):
    cells = np.random.default_rng(0).random((70, 2, 3, shape.cells)).astype(np.float16)
    features = linear.attention_features(InMemory(cells=cells, shape=shape))
    assert features.shape == (70, 3, 48)
    for window, layer in ((0, 0), (63, 2), (69, 1)):
        expected = [literal_features(one, shape.prefix) for one in unpack(cells[window, :, layer])]
        np.testing.assert_allclose(features[window, layer], np.hstack(expected), rtol=1e-5)


def test_the_probe_gives_the_posterior_of_gaussians_with_one_shrunk_covariance():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    features = (rng.normal(size=(90, 2, 4)) + labels[:, None, None] % 2) * rng.uniform(0.1, 9, (2, 4))
    rows = features.reshape(90, -1)
    rows = rows / rows[:60].std(0)
    classes = [rows[:60][labels[:60] == index] for index in range(3)]
    covariance = (sum(20 * np.cov(one.T, bias=True) for one in classes) + 30 * np.eye(8)) / 60
    densities = [stats.multivariate_normal(one.mean(0), covariance).logpdf(rows[60:]) for one in classes]
    found = linear.predict(features.astype(np.float32), labels[:60])
    np.testing.assert_allclose(found[0, 0], special.log_softmax(densities, axis=0).T, atol=1e-3)


@pytest.mark.parametrize("train", [2, 3, 40])
def test_constant_features_and_tiny_classes_give_finite_scores(train):
    labels = np.arange(train) % 3
    features = np.random.default_rng(0).random((train + 5, 2, 4), np.float32)
    features[:, 0] = 31.7
    assert np.isfinite(linear.predict(features, labels)).all()
    assert np.isfinite(linear.held_out_logits(features, labels)).all()


@pytest.mark.parametrize("in_attention", [0, 0.4])
def test_attention_adds_to_the_tokens_what_it_holds_and_its_noise_takes_nothing_away(in_attention):
    rng, labels = np.random.default_rng(0), np.arange(1400) % 2
    windows = rng.integers(100, 300, (1400, 64))
    windows[:, 0] = labels ^ (rng.random(1400) < 0.2)
    features = rng.normal(in_attention * labels[:, None, None], size=(1400, 6, 48)).astype(np.float32)
    tokens = baselines.token_features(windows, 32)
    together = baselines.with_logits(tokens, linear.held_out_logits(features, labels[:400]))
    before, after = (
        np.mean(baselines.from_features(one, labels[:400])[0, 0].argmax(1) == labels[400:])
        for one in (tokens, together)
    )
    assert after > 0.93 > before if in_attention else after == pytest.approx(before, abs=0.02)


def test_a_study_ranks_the_probe_beside_the_cnns(study):
    (row,) = study.ranking.to_pylist()
    assert row["probe_min_f1"] == pytest.approx(min_f1(study.predictions(control="probe").to_pylist()))
    assert row["probe_min_f1_low"] < row["probe_min_f1"] <= row["probe_min_f1_high"]
    assert f"The linear probe reaches {row['probe_min_f1']:.3f}" in " ".join(study.summary().split())
    assert "Gain over the tokens" in (study.path / "report.html").read_text()


@pytest.mark.parametrize(("probe", "said"), [(0.9, "The CNNs miss"), (0.65, None), (0.45, "The probe misses")])
def test_the_findings_say_when_the_probe_and_the_better_score_of_the_cnns_lie_apart(study, probe, said):
    contents = read_contents(RunFolder(study.path))
    for name, score in {"min_f1": 0.45, "min_f1_last_epoch": 0.7, "probe_min_f1": probe}.items():
        contents.ranking[0] |= {name: score, f"{name}_low": score - 0.05, f"{name}_high": score + 0.05}
    found = [text for text in findings.findings(contents) if "disagree" in text]
    assert [said in text for text in found] == ([True] if said else [])


def test_the_findings_say_when_the_probe_would_rank_otherwise(study):
    contents = read_contents(RunFolder(study.path))
    second = contents.ranking[0] | {"taxonomy": "Non-Memo, Code, Others"}
    contents.ranking.append(second)
    for change in (-0.01, 0.01):
        second["probe_min_f1"] = contents.ranking[0]["probe_min_f1"] + change
        assert ('probe would put "Non-Memo, Code' in " ".join(findings.findings(contents))) == (change > 0)
