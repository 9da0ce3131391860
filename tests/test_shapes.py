"""Studies of windows that are not 32 + 32 tokens, against the literal twins."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import memojax
from memojax import Config, UserError
from memojax.data.table import token_lists
from memojax.shapes import POOLINGS
from memojax.study.probe import steps
from memojax.study.probe.checkpoints import load_checkpoint
from tests import literal, tiny


@pytest.mark.parametrize(("prefix", "suffix"), [(24, 24), (50, 50), (20, 7)])
def test_a_study_runs_to_delta_and_the_report(model, tmp_path, prefix, suffix, unoptimized):
    length, rows = prefix + suffix, np.arange(36)
    windows = np.random.default_rng(0).integers(1, 95, (36, length))
    windows[rows % 3 > 0, prefix:] = memojax.load_model(model, shape=(prefix, suffix)).greedy(
        windows[rows % 3 > 0, :prefix]
    )
    pq.write_table(pa.table({"tokens": token_lists(windows), "is_repeating": rows % 3 == 1}), tmp_path / "t.parquet")
    lengths = {"prefix_length": prefix, "suffix_length": suffix, "train_per_class": 4, "epochs": 1}
    study = memojax.run(Config(model=model, samples=tmp_path / "t.parquet", out=tmp_path / "run", **lengths))
    assert f'<canvas width="{length}"' in (study.path / "report.html").read_text()

    chosen = [row for row in study.selection().to_pylist() if row["side"] == "eval"]
    ids, labels = (
        [row["sequence_id"] for row in chosen],
        np.array([["Non-Memo", "Guess", "Others"].index(row["class"]) for row in chosen]),
    )
    assert (labels == np.array(ids) % 3).all()
    seen = np.hstack([windows[ids, :prefix], study.greedy_suffixes(None, ids)])
    tensors = load_file(model / "model.safetensors")
    logits, attention = map(np.array, zip(*(literal.decoder(tensors, tiny.CONFIG, row) for row in seen), strict=True))
    assert (logits[:, prefix - 1 : -1, 1:].argmax(-1) + 1 == seen[:, prefix:]).all()
    pooled = study.attention(None, ids)
    np.testing.assert_allclose(pooled, np.stack([attention.max(2), attention.mean(2)], 1), rtol=2e-3, atol=1e-5)

    like = steps.initial_state("both", 2, 3, 0, length)
    trained = load_checkpoint(study.path / "tiny/checkpoints/non-memo_guess_others/epoch-1", like)
    for cnn, stored in zip(trained.state.cnns, trained.log_probabilities[0], strict=True):
        maps = pooled[:, POOLINGS.index(cnn.variant.pooling)].astype(float)
        outputs = np.array([literal.Network(cnn).forward(one, (None,) * 3) for one in maps])
        np.testing.assert_allclose(stored, outputs - np.log(np.exp(outputs).sum(1, keepdims=True)), atol=1e-5)
    # Two heads that pool to exactly what the store holds. Its rounding would otherwise flip a few ties and ReLUs.
    most, mean = pooled.astype(float).swapaxes(0, 1)
    literal.assert_delta(study.delta(), 1e-3, trained.state.cnns, np.stack([most, 2 * mean - most], axis=2), labels, 3)
    assert len(memojax.classify(Config(run=study.path, text="a" * length, pictures=0))) == 1


def test_lengths_that_do_not_fit_are_refused(model, study, table, copy, tmp_path):
    for changes, cause in (
        ({"samples": table, "prefix_length": 24}, "it must have 56"),
        (
            {"samples": study.path / "tiny/samples.parquet", "prefix_length": 24, "suffix_length": 40},
            "was labelled with",
        ),
        ({"samples": table, "prefix_length": 12, "suffix_length": 12}, "at least 25 tokens"),
        ({"out": copy, "prefix_length": 24}, "prefix_length is 32"),
    ):
        with pytest.raises(UserError, match=cause):
            memojax.run(Config(**{"model": model, "out": tmp_path / "new"} | changes))
