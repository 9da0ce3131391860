"""Projects the paper's whole study on one H100, from what was measured on that card and what is compiled today.

A program's time is its measured one, scaled by how its time by kernel has changed since the measurement.
"""

from collections.abc import Mapping

from benchmarks.workloads import models, projection

# Milliseconds of one unit: as `benchmarks.gpu` measured them, and by kernel for the program that it then ran.
_LARGEST = {
    "extraction": (3.13, 2.105),
    "recheck": (5.82, 4.294),
    "decoding": (7.23, 6.610),
    "training": (0.337, 0.2231),
    "evaluation": (0.182, 0.0955),
    "Delta": (0.428, 0.113),
}
# Pythia-6.9B was not timed, nor were the CNNs at 32 layers. They are taken to lag their kernels as much as 12B's do.
_MEASURED = dict.fromkeys(models.STUDY, _LARGEST) | {
    "Pythia-2.8B": _LARGEST | {"extraction": (0.999, 0.6047), "recheck": (1.67, 1.188), "decoding": (2.52, 1.913)}
}
# The seconds by which each stage of Pythia-12B's rehearsal exceeded its programs' times, for compiling and the store.
_WAITING = {"extraction": 16, "training": 31, "Delta": 4}
_COMPILING_CNNS = 17  # of training's waiting; a model with as many layers as an earlier one is spared this
# The two parts of `benchmarks.cpu.selection`'s 60 s on 2 cores. The card waits only for the first model's table.
_READING_TABLE, _CHOOSING = 45, 15


def project(by_kernel: Mapping[str, Mapping[str, float]]) -> projection.Projection:
    """`by_kernel` has the seconds of one unit at an H100's peak rates, by model and then by program."""
    units = {
        model: {name: own[name] * measured / then for name, (measured, then) in _MEASURED[model].items() if name in own}
        for model, own in by_kernel.items()
    }
    on_card = projection.project(units)
    count = len(units)
    depths = len({models.CONFIGS[model]["num_hidden_layers"] for model in units})
    waiting = count * sum(_WAITING.values()) - (count - depths) * _COMPILING_CNNS
    on_host = {"compiling and the store": waiting, "selection": _READING_TABLE + count * _CHOOSING}
    return on_card._replace(seconds=on_card.seconds | on_host)
