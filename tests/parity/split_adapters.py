"""Runs adapters as two GPUs that share a model do, and saves their logits: split_adapters.py FOLDER..."""

import sys
from pathlib import Path

import numpy as np

import memojax
from memojax.backends.jax import tuning
from memojax.backends.jax.passes import Inspect
from tests import tiny

TOKENS = tiny.random_windows(1)[:, :24]

if __name__ == "__main__":
    tuning.CPU = tuning.GPU
    for folder in map(Path, sys.argv[1:]):
        lm = memojax.load_model(folder, "mixed", model_shards=2)
        assert lm.decoder.blocks[0].qkv.kernel.dtype == "bfloat16"
        np.save(folder / "logits.npy", lm.runner.run(Inspect(TOKENS.shape[1], "logits", exact=True), (TOKENS,)))
