"""The knock-out that puts a reference model's weights back."""

import itertools
import shutil

import numpy as np
import pytest

import memojax
from memojax import Config, UserError
from memojax.backends.jax import tuning
from memojax.backends.jax.restoring import restored
from memojax.model.source import find_model
from tests import literal, tiny
from tests.test_adapters import write_adapter
from tests.test_audit import write_lines

TOKENS = tiny.random_windows(1)
MODULES = {False: ("input_layernorm", "attention."), True: ("post_attention_layernorm", "mlp.")}


def with_block_of(other, layer, mlp):
    """The tensors of the tests' model, with those of another in one block."""
    tensors = tiny.random_tensors(tiny.CONFIG)
    tiny.only_letters(tensors)
    starts = tuple(f"gpt_neox.layers.{layer}.{module}" for module in MODULES[mlp])
    return tensors | {name: tensor for name, tensor in other.items() if name.startswith(starts)}


@pytest.mark.parametrize("stacked", [False, True])
def test_a_restored_model_is_the_checkpoint_with_that_block_swapped(model, tmp_path, monkeypatch, compiled, stacked):
    monkeypatch.setattr(tuning, "CPU", tuning.CPU._replace(stacked=stacked))
    reference = find_model(str(tiny.write_model(tmp_path / "reference", seed=1, vocab_size=300)))
    theirs = tiny.random_tensors(tiny.CONFIG | {"vocab_size": 300}, seed=1)
    lm = memojax.load_model(model)
    intact = lm.logits(TOKENS)
    compiled()
    for layer, mlp in itertools.product((0, 1), (False, True)):
        expected = literal.decoder(with_block_of(theirs, layer, mlp), tiny.CONFIG, TOKENS[0])[0]
        np.testing.assert_allclose(restored(lm, reference, layer, mlp).logits(TOKENS)[0], expected, atol=1e-4)
    assert np.array_equal(lm.logits(TOKENS), intact)
    assert "inspect" not in compiled()


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_loses_its_update_in_the_restored_block_alone(model, lm, tmp_path, merge):
    adapted = memojax.load_model(write_adapter(tmp_path / "adapter", model), merge=merge)
    if not merge:  # DoRA has gains too.
        for stack, gain in zip(adapted.decoder.blocks, (1, 1.5), strict=True):
            down, up = np.asarray(stack.qkv.lora.down[...]), np.asarray(stack.qkv.lora.up[...])
            stack.qkv.attach(down, up, adapted.runner.mesh, np.full((1, 96), gain, np.float32))
    own, of_base = adapted.logits(TOKENS), lm.logits(TOKENS)
    assert abs(own - of_base).max() > 0.1
    for block in itertools.product((0, 1), (False, True)):
        logits = restored(adapted, adapted.source.base, *block).logits(TOKENS)
        np.testing.assert_allclose(logits, of_base if block == (1, False) else own, atol=1e-5)


def test_ablate_names_the_block_that_differs_from_the_reference(study, tmp_path, no_figures):
    run = shutil.copytree(study.path, tmp_path / "run")
    other = tiny.random_tensors(tiny.CONFIG, seed=1)
    for layer, mlp, name in ((1, True, "L1 MLP"), (0, False, "L0 attention")):  # The second replaces the first.
        tensors = with_block_of(other, layer, mlp)
        reference = tiny.write_model(tmp_path / name, edit=lambda own: own.update(tensors))  # noqa: B023
        results = memojax.ablate(Config(run=run, heads="restore", reference_model=reference))
        rows = [row for row in results.ablation().to_pylist() if row["category"] == "Recall"]
        harmed = [(row["target"], row["reference_model"]) for row in rows if row["still_memorized"] < 1]
        assert (len(rows), harmed) == (5, [(f"restored {'MLP' if mlp else 'layer'} {layer + 1}", str(reference))])
        summary = " ".join(results.summary().split())
        assert f"Of a sample of 12 Guess and 12 Recall texts, {name} restored removes 12 and 12 at a cost" in summary
    page = (run / "report.html").read_text()
    assert "random" not in page.partition('<h2 id="ablation">')[2].partition("</details>")[0]

    deeper = tiny.write_model(tmp_path / "deeper", num_hidden_layers=3)
    for unfit in (None, "none", deeper, write_adapter(tmp_path / "adapter", reference)):
        with pytest.raises(UserError, match="restoring needs --reference_model"):
            memojax.ablate(Config(run=run, heads="restore", reference_model=unfit))


def test_an_adapters_base_is_restored_by_default(model, tmp_path, no_figures):
    adapter = write_adapter(tmp_path / "adapter", model)
    windows = tiny.mixed_windows(memojax.load_model(adapter), 6)[0]
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"input_ids": ids} for ids in windows.tolist()])
    run = memojax.scan(Config(model=adapter, corpus=corpus, out=tmp_path / "run")).path
    rows = memojax.ablate(Config(run=run, draws=2)).ablation().to_pylist()
    restored_rows = [row for row in rows if row["reference_model"] and row["category"] != "Non-Memo"]
    assert {row["target"] for row in restored_rows if row["still_memorized"] < 1} == {"restored layer 2"}
