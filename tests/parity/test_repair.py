"""What `repair` trains and saves, against PyTorch, transformers and peft."""

import json

import jax
import numpy as np
import peft
import pytest
import torch

from memojax import devices
from memojax.mending.objective import continuation
from memojax.mending.step import Stepper, all_rows
from memojax.mending.trainable import trainable
from memojax.model.source import find_model
from tests import tiny
from tests.parity import families

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:peft"), pytest.mark.usefixtures("unoptimized")]

FIRST, SECOND = tiny.random_windows(2)
# Two of the texts share a prefix. All end within the original context of the families that scale their rotary rates.
QUESTIONS = [
    continuation(FIRST[:20], FIRST[20:30]),
    continuation(FIRST[:20], SECOND[:4]),
    continuation(*SECOND[:8].reshape(2, 4)),
]
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
ADAPTERS = {
    "llama": {"target_modules": "all-linear", "modules_to_save": ["model.norm"], **PATTERNS},
    "phi3 with longrope": {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]},
}


def torch_total(model):
    texts = [(torch.tensor(text, device=model.device), places) for text, places in QUESTIONS]
    return sum(model(text[None]).logits[0].log_softmax(-1)[at - 1, text[at]].sum() for text, at in texts)


def assert_a_step_is_pytorchs(folder, theirs, load, out):
    """Each side adds its gradient to the weights. Ours are then saved, and PyTorch loads them under its own names."""
    tiny.write_tokenizer(folder)
    model = trainable(find_model(str(folder)))
    mesh = devices.mesh()
    frozen = model.load_frozen("float32", mesh)
    stepper = Stepper(model, model.specs(frozen), mesh, "float32")
    batch = all_rows(QUESTIONS, model.architecture)
    parameters = {name: model.read(name) for name in model.names.values()}

    def total(parameters):
        return stepper.log_probabilities(parameters, frozen, batch).sum(where=batch.entries >= 0)

    value, gradients = jax.jit(jax.value_and_grad(total))(parameters)
    model.save(jax.tree.map(np.add, parameters, jax.device_get(gradients)), out)
    expected = torch_total(theirs)
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-5)
    saved = dict(load(out).named_parameters())
    for name, weight in theirs.named_parameters():
        is_trained = weight.grad is not None and "modules_to_save" not in name
        gradient = weight.grad if is_trained else torch.zeros_like(weight)
        tolerance = 1e-4 * gradient.abs().max().item() + 1e-5
        torch.testing.assert_close(saved[name].data - weight.data, gradient, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_gradients_of_a_full_model(family, tmp_path):
    folder = families.write(family, tmp_path / "model")
    assert_a_step_is_pytorchs(folder, families.load(folder), families.load, tmp_path / "out")


@pytest.mark.parametrize("family", ADAPTERS)
def test_the_gradients_of_an_adapter(family, tmp_path):
    base = families.write(family, tmp_path / "base", torch.bfloat16)
    theirs = peft.get_peft_model(families.load(base), peft.LoraConfig(r=4, init_lora_weights=False, **ADAPTERS[family]))
    theirs.save_pretrained(tmp_path / "adapter")

    def load(folder):
        return peft.PeftModel.from_pretrained(families.load(base), folder)

    assert_a_step_is_pytorchs(tmp_path / "adapter", theirs, load, tmp_path / "out")


def test_shards_of_bin_files_are_saved_as_safetensors_of_their_type(tmp_path):
    folder = families.write("llama", tmp_path / "model", torch.bfloat16)
    tiny.write_tokenizer(folder)
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in families.load(folder).state_dict().items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    model = trainable(find_model(str(folder)))
    parameters = {name: model.read(name) * np.float32(1.003) for name in model.names.values()}
    model.save(parameters, tmp_path / "out")

    saved = trainable(find_model(str(tmp_path / "out")))
    assert {name: one.dtype for name, one in saved.checkpoint.tensors.items()} == dict.fromkeys(tensors, "bfloat16")
    in_training = jax.jit(model.as_saved)(parameters)
    loaded = families.load(tmp_path / "out").state_dict()
    for name in tensors:  # Both halves of the tied tables are stored.
        np.testing.assert_array_equal(loaded[name].cpu(), in_training[model.names[name]])
