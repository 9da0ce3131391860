"""A long row builds neither its whole attention matrix nor all its logits."""

import dataclasses

import numpy as np
import pytest

from benchmarks.workloads.programs import abstract_decoder, compile_pass, random_model
from memojax import devices
from memojax.backends.jax import tuning
from memojax.backends.jax.decoding import Decode
from memojax.backends.jax.passes import Encode, Generate, Score
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.unembedding import Unembedding
from memojax.model import attention

LENGTH, VOCAB = 8192, 32768


@pytest.mark.parametrize(
    ("kind", "pass_"),
    [
        ("cpu", Score(LENGTH, LENGTH - 1)),
        ("gpu", Score(LENGTH, LENGTH - 1, losses=True)),
        ("cpu", Decode(2 * LENGTH, LENGTH, 1, 1)),
        ("gpu", Decode(2 * LENGTH, LENGTH, 1, 1)),
        ("cpu", Encode(LENGTH)),
        ("gpu", Encode(LENGTH)),
    ],
)
def test_a_long_row_takes_less_memory_than_one_heads_attention(lm, monkeypatch, kind, pass_):
    if kind == "gpu":
        monkeypatch.setattr(tuning, "CPU", tuning.GPU._replace(unembedding=Unembedding(band=1 << 22)))
    architecture, mesh = dataclasses.replace(lm.architecture, context=LENGTH, vocab=VOCAB), devices.mesh()
    program = compile_pass(Runner(abstract_decoder(architecture, "float32", mesh), mesh, 1 << 40, batch_size=1), pass_)
    assert program.bytes < 4 * LENGTH * min(LENGTH, VOCAB)


def test_blocks_of_queries_give_what_the_whole_matrix_does(lm, monkeypatch):
    """The blocks do not divide the rows' length, and one layer has a window."""
    architecture = dataclasses.replace(lm.architecture, num_kv_heads=2, sliding_window=(300, 2048))
    rows = np.random.default_rng(0).integers(1, 95, (2, 700))

    def results():
        model = random_model(architecture, "float32", batch_size=2)
        losses = model.score(rows[:, :1], rows[:, 1:], losses=True).losses
        return losses, model.runner.run(Generate(700, 4, attention_from=700), (rows,)).tokens

    assert attention.queries_at_once(699) < 699
    losses, written = results()
    monkeypatch.setattr(attention, "queries_at_once", lambda length: length)
    plain_losses, plain_written = results()
    np.testing.assert_allclose(losses, plain_losses, atol=1e-5, rtol=0)
    assert (written == plain_written).all()
