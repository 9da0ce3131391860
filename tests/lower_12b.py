"""Traces and lowers Pythia-12B's programs for this process's devices, with no weights, and prints what it found."""

import json
import math
import re
import sys
from pathlib import Path

import jax
import numpy as np

import memojax
from memojax import devices
from memojax.kernels import tuning
from memojax.memorization.programs import abstract_programs
from memojax.model.source import find_model
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS

PYTHIA_12B = {
    "model_type": "gpt_neox",
    "vocab_size": 50688,
    "hidden_size": 5120,
    "num_hidden_layers": 36,
    "num_attention_heads": 40,
    "intermediate_size": 20480,
    "eos_token_id": 0,
    "dtype": "float16",
}


def shaped(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def main(folder):
    (folder / "config.json").write_text(json.dumps(PYTHIA_12B))
    (plan,) = memojax.plan(
        memojax.Config(model=folder, taxonomies="paper", devices="8x32GB", out=folder / "run")
    ).models
    mesh = devices.mesh(plan.sizing.model_shards)
    tuning.CPU = tuning.GPU  # These devices stand in for GPUs.
    names = ("first try", "extraction", "decoding")
    found = abstract_programs(find_model(str(folder)).architecture, "mixed", mesh, 10**11, names)
    programs = {name: (program.function, *program.arguments) for name, program in found.items()}
    decoder = found["decoding"].arguments[0]
    wave = 8 * plan.taxonomies_at_once
    states = jax.tree.map(
        lambda leaf: shaped(wave, *leaf.shape, dtype=leaf.dtype), steps.initial_state("both", 36, 4, 0)
    )
    data, rows = shaped(8 * 24_000, 2, 36, 2080, dtype=np.float16), shaped(wave, CALL_STEPS, steps.BATCH)
    programs["train"] = (
        steps.training_program(devices.mesh(), tuning.GPU.kernels()),
        states,
        data,
        rows,
        rows,
        *[shaped()] * 3,
    )
    programs["evaluate"] = (
        steps.evaluation_program(devices.mesh(), tuning.GPU.kernels()),
        states.cnns,
        data,
        rows,
        shaped(),
    )
    texts = {
        name: program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        for name, (program, *arguments) in programs.items()
    }
    leaves = jax.tree.leaves(decoder)
    return {
        "partitions": {name: int(re.search(r"num_partitions = (\d+)", text)[1]) for name, text in texts.items()},
        "parameters": sum(math.prod(leaf.shape) for leaf in leaves),
        "model_shards": plan.sizing.model_shards,
        "planned_weight_bytes": plan.sizing.weight_bytes,
        "weight_bytes_on_a_device": sum(math.prod(w.sharding.shard_shape(w.shape)) * w.dtype.itemsize for w in leaves),
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
