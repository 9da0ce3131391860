"""Restoring in other families, with a GPU's stacked weights split over two devices."""

import numpy as np
import torch

from tests.conftest import finish, launch
from tests.parity import families
from tests.parity.test_decoder import TOKENS, theirs

NAMES = ("gpt2", "gemma2", "phi3 with longrope")  # transposed matrices; norms after each block; fused matrices
PROGRAM = """
import sys, numpy, memojax
from memojax.backends.jax import restoring, tuning
from memojax.model.source import find_model
tuning.CPU = tuning.CPU._replace(stacked=True)
for folder in sys.argv[2:]:
    lm = memojax.load_model(f"{folder}/model", model_shards=2, batch_size=3)
    for mlp in (False, True):
        lm = restoring.restored(lm, find_model(f"{folder}/reference"), 1, mlp)
    numpy.save(f"{folder}/logits.npy", lm.logits(numpy.load(sys.argv[1])))
"""


def test_restoring_both_blocks_of_a_layer_swaps_that_layer(tmp_path):
    expected = {}
    for name in NAMES:
        model = families.load(families.write(name, tmp_path / name / "model"))
        reference = families.load(tmp_path / name / "model")
        torch.manual_seed(1)
        for (path, own), other in zip(model.named_parameters(), reference.parameters(), strict=True):
            other.data += 0.1 * torch.randn_like(other)
            if ".1." in path:
                own.data = other.data
        reference.save_pretrained(tmp_path / name / "reference")
        expected[name] = theirs(model, TOKENS)[0]
    np.save(tmp_path / "tokens.npy", TOKENS)
    finish(launch(["-c", PROGRAM, tmp_path / "tokens.npy", *(tmp_path / name for name in NAMES)], 2))
    for name, logits in expected.items():
        np.testing.assert_allclose(np.load(tmp_path / name / "logits.npy"), logits, atol=5e-5, rtol=0, err_msg=name)
