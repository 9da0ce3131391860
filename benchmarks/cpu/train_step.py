"""One training step of the eight variants at batch 16: python -m benchmarks.cpu.train_step --layers=36"""

import functools

import jax
import numpy as np
import torch
from absl import flags
from jax.sharding import PartitionSpec as P

from benchmarks import harness
from benchmarks.peers import baselines, peer
from benchmarks.workloads import sources
from memojax import devices
from memojax.study.probe import steps
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.triangle import pack
from memojax.study.probe.tuning import cnn_tuning

LAYERS = flags.DEFINE_integer("layers", 36, "The language model's layers: the CNNs' input channels.", lower_bound=1)
_BASELINE_STEPS = 8


def measure(layers: int) -> harness.Result:
    maps = sources.random_attention(_BASELINE_STEPS * steps.BATCH, 2, layers)
    labels = np.arange(len(maps), dtype=np.int32) % 3
    state = steps.initial_state("both", layers, 3, seed=0)

    mesh, convolution = (
        jax.sharding.Mesh(np.array(jax.devices()[:1])[:, None], devices.mesh().axis_names),
        cnn_tuning().kernels(),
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
    def prepare(layout: torch.memory_format) -> tuple[peer.Ensemble, torch.optim.Optimizer, list]:
        pooled = [baselines.tensor(maps[:, i]).contiguous(memory_format=layout).split(steps.BATCH) for i in (0, 1)]
        net = peer.Ensemble(state.cnns).to(memory_format=layout)  # type: ignore[call-overload]
        return net, baselines.adamw(net), list(zip(*pooled, strict=True))

    def baseline(layout: torch.memory_format) -> None:
        net, optimizer, batches = prepare(layout)
        for pooled, targets in zip(batches, baselines.tensor(labels).long().split(steps.BATCH), strict=True):
            net.train().step(optimizer, pooled, targets)

    layouts = (torch.contiguous_format, torch.channels_last)
    with torch.no_grad():
        net, _, their_batches = prepare(layouts[0])
        theirs_first = net.eval()(their_batches[0]).log_softmax(2).cpu().numpy()
    baseline(layouts[1])
    best = harness.fastest(layouts, baseline)
    # The two sides draw different dropout masks, so we compare their outputs without it. tests/parity compares steps.
    return harness.compare(
        f"Training step, {layers} layers",
        ours,
        lambda: baseline(best),
        lambda *_: harness.require_close(ours_first, theirs_first, 1e-5),
        note=f"PyTorch with {str(best).removeprefix('torch.')}",
        units=(CALL_STEPS, _BASELINE_STEPS),
        repeats=9,
    )


if __name__ == "__main__":
    harness.main(lambda: measure(LAYERS.value))
