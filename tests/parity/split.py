"""Runs models with a GPU's kernels, split over two devices, and saves what they give: split.py OUT FOLDER..."""

import sys
from pathlib import Path

import numpy as np

import memojax
from memojax.backends.jax import tuning
from memojax.backends.jax.unembedding import Unembedding
from tests import tiny

TOKENS = tiny.random_windows(3)
TOKENS[0, :3] = 0
SHORT = TOKENS[:, :40]  # These stay within every model's original context.
HEADS = np.array([[False, True, False, False], [True, False, False, True]])
# Around an original context of 40, one row ends on it, one passes it, and one starts after it.
CONTEXTS, STEPS = [TOKENS[0, :36], TOKENS[1, :35], TOKENS[2, :44]], [5, 14, 6]

if __name__ == "__main__":
    tuning.CPU = tuning.GPU._replace(unembedding=Unembedding(band=1))
    for folder in map(Path, sys.argv[2:]):
        lm = memojax.load_model(folder, "float32", model_shards=2, batch_size=3)
        assert len(lm.decoder.blocks) == 1
        np.savez(
            Path(sys.argv[1]) / f"{folder.name}.npz",
            logits=lm.logits(TOKENS),
            attention=lm.attention(TOKENS),
            knocked_out=lm.losses(SHORT, knock_out=HEADS)[0],
            written=lm.generate(CONTEXTS, STEPS, suppress_tokens=(0,)).tokens,
        )
