"""One training step of the eight variants at batch 16: python -m benchmarks.train_step --layers=36"""

import functools

import jax
import numpy as np
import torch
from absl import flags
from jax.sharding import PartitionSpec as P

from benchmarks import baselines, harness, workloads
from memojax import devices
from memojax.kernels.tuning import tuning_for
from memojax.shapes import POOLINGS
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.triangle import pack

LAYERS = flags.DEFINE_integer("layers", 36, "The language model's layers: the CNNs' input channels.", lower_bound=1)
_BASELINE_STEPS = 8


def measure(layers: int) -> harness.Result:
    maps = workloads.random_attention(_BASELINE_STEPS * steps.BATCH, 2, layers)
    labels = np.arange(len(maps), dtype=np.int32) % 3
    state = steps.initial_state("both", layers, 3, seed=0)

    mesh, convolution = (
        jax.sharding.Mesh(np.array(jax.devices()[:1])[:, None], devices.mesh().axis_names),
        tuning_for().kernels(),
    )
    rows = np.resize(np.arange(len(maps), dtype=np.int32), (1, CALL_STEPS, steps.BATCH))
    arrays = jax.tree.map(lambda leaf: leaf[None], state), pack(maps).astype(np.float16), rows, labels[rows]
    states, data, *batches = devices.put(arrays, mesh, P(devices.DATA))
    ours_first = steps.evaluation_program(mesh, convolution)(states.cnns, data, batches[0], np.int32(1))[0, 0]

    def ours() -> steps.State:
        nonlocal states
        program = steps.training_program(mesh, convolution)
        states = program(states, data, *batches, np.uint32(0), np.int32(0), np.int32(CALL_STEPS))
        return states

    @functools.cache
    def prepare(layout: torch.memory_format) -> list[tuple]:
        pooled = [baselines.tensor(maps[:, index]).contiguous(memory_format=layout) for index in (0, 1)]
        nets = [baselines.network(cnn).to(memory_format=layout) for cnn in state.cnns]  # type: ignore[call-overload]
        inputs = [pooled[POOLINGS.index(cnn.variant.pooling)].split(steps.BATCH) for cnn in state.cnns]
        return list(zip(nets, map(baselines.adamw, nets), inputs, strict=True))

    def baseline(layout: torch.memory_format) -> None:
        targets = baselines.tensor(labels).long().split(steps.BATCH)
        for net, optimizer, inputs in prepare(layout):
            for batch in zip(inputs, targets, strict=True):
                baselines.train_step(net.train(), optimizer, *batch)

    layouts = (torch.contiguous_format, torch.channels_last)
    with torch.no_grad():
        theirs_first = [net.eval()(inputs[0]).log_softmax(1).cpu() for net, _, inputs in prepare(layouts[0])]
    for layout in layouts:
        baseline(layout)
    best = harness.fastest(layouts, baseline)
    # The two sides draw different dropout masks, so we compare their outputs without it. tests/parity compares steps.
    return harness.compare(
        f"Training step, {layers} layers",
        ours,
        lambda: baseline(best),
        lambda *_: harness.require_close(ours_first, np.stack(theirs_first), 1e-5),
        flops=steps.BATCH * workloads.cnn_flops(layers, first=2, rest=3),
        note=f"{convolution} against {str(best).removeprefix('torch.')}",
        units=(CALL_STEPS, _BASELINE_STEPS),
        repeats=9,
    )


if __name__ == "__main__":
    harness.main(lambda: measure(LAYERS.value))
