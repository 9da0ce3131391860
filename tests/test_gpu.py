"""The commands give on a GPU what they give on a CPU. All other tests run on the CPU, whatever the machine has."""

import ml_dtypes
import numpy as np
import pytest

import memojax
from memojax import Config
from tests import tiny
from tests.conftest import SMALL, finish, flags, has_gpu, launch
from tests.test_adapters import write_adapter
from tests.test_answers import chats
from tests.test_audit import write_lines
from tests.tiny import UNENDED

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(autouse=True)
def _needs_gpu():
    if not has_gpu():
        pytest.skip("JAX sees no GPU")


def on_gpu(verb, **options):
    memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": ""}
    output = finish(launch(["-m", "memojax", verb, *flags(**options)], plain=True, JAX_PLATFORMS="", **memory))
    assert "running on the CPU" not in output
    return memojax.open_run(options.get("out") or options["run"])


def test_a_study(model, table, study, tmp_path):
    found = on_gpu("run", model=model, samples=table, out=tmp_path, **SMALL)
    assert found.selection() == study.selection()
    ids = study.selection()["sequence_id"]
    np.testing.assert_allclose(found.attention(ids), study.attention(ids), atol=0.01)
    assert found.ranking["min_f1"][0].as_py() == pytest.approx(study.ranking["min_f1"][0].as_py(), abs=0.1)
    assert np.corrcoef(found.delta().ravel(), study.delta().ravel())[0, 1] > 0.95


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "adapter"])
def test_an_audit_of_chats(kind, tmp_path):
    def narrow(tensors):
        tiny.only_letters(tensors)
        dtype = np.float16 if kind == "float16" else ml_dtypes.bfloat16
        tensors.update({name: tensor.astype(dtype) for name, tensor in tensors.items()})

    model = tiny.with_template(tiny.write_model(tmp_path / "bare", edit=narrow), tmp_path / "base", UNENDED)
    model = write_adapter(tmp_path / "adapter", model) if kind == "adapter" else model
    lm = memojax.load_model(model)
    questions = lm.tokenizer.decode(tiny.random_windows(8)[:, :21])
    own = lm.tokenizer.decode(lm.generate(lm.tokenizer.encode([f"u:{one}a:" for one in questions]), 20).tokens)
    corpus = write_lines(tmp_path / "a.jsonl", chats(zip(questions, own[:4] + own[:4], strict=True)))
    expected = memojax.scan(Config(model=model, corpus=corpus, out=tmp_path / "cpu")).audit(table="answers")
    found = on_gpu("scan", model=model, corpus=corpus, out=tmp_path / "gpu").audit(table="answers")
    assert found["verbatim"].to_pylist() == expected["verbatim"].to_pylist() == [True] * 4 + [False] * 4
    np.testing.assert_allclose(found["log_probability"], expected["log_probability"], atol=1e-3)
