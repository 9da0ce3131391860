"""Works out shares, ratios and the study's time from the parts of the GPU benchmark that have succeeded."""

from collections.abc import Iterator

from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.timing import Figures
from benchmarks.workloads import models, projection, sources
from memojax.shapes import PAPER
from memojax.study.probe.tuning import GPU

FORMS = ("in turn", "graph", "grouped")  # of PyTorch's training step; the first is the authors'


def _timings(parts: dict[str, Figures], side: str) -> Iterator[tuple[str, Figures]]:
    """Yields one side's timings by their names, such as "training, direct" and "Pythia-12B, decoding"."""
    for name, figures in parts.items():
        if name.startswith(f"{side}: "):
            name = name.removeprefix(f"{side}: ")
            if "seconds" in figures:
                yield name, figures
            yield from ((f"{name}, {key}", one) for key, one in figures.items() if isinstance(one, dict))


def _flops(config: dict) -> float:
    return sources.decoder_flops(models.architecture(config), PAPER.length)


def _unit_seconds(ours: dict[str, Figures], sizes: Sizes) -> dict[str, dict[str, float]]:
    """A model that was not timed takes the largest one's times, scaled by arithmetic. All take its CNNs' times."""
    cnns = {"training": f"training, {GPU.convolution}", "evaluation": "evaluation", "Delta": "Delta"}
    seconds = {}
    for model in models.STUDY:
        timed = model if model in sizes.models else list(sizes.models)[-1]
        scale = _flops(models.CONFIGS[model]) / _flops(sizes.models[timed])
        sources = {name: cnns.get(name, f"{timed}, {name}") for name in projection.UNITS}
        seconds[model] = {
            name: ours[source]["seconds"] * (1 if name in cnns else scale)
            for name, source in sources.items()
            if source in ours
        }
    return seconds


def summarize(parts: dict[str, Figures], sizes: Sizes) -> Figures:
    ours, theirs = dict(_timings(parts, "memojax")), dict(_timings(parts, "PyTorch"))
    steps = [theirs[name]["seconds"] for form in FORMS if (name := f"training, {form}") in theirs]
    stages = {}
    for name, timing in ours.items():
        rate = max(parts.get(f"{side}: rates", {}).get(timing["rate"], 0) for side in ("memojax", "PyTorch"))
        trains = name.startswith("training")
        best = min(steps, default=None) if trains else theirs.get(name, {}).get("seconds")
        in_turn = theirs.get(f"training, {FORMS[0]}", {}).get("seconds") if trains else None
        stages[name] = {
            "milliseconds": 1e3 * timing["seconds"],
            "share_of_rate": timing["flops"] / timing["seconds"] / rate if rate else None,
            "against_best_pytorch": best and best / timing["seconds"],
            "against_cnns_in_turn": in_turn and in_turn / timing["seconds"],
        }
    return {"stages": stages, "study": projection.project(_unit_seconds(ours, sizes))._asdict()}


def table(summary: Figures) -> str:
    lines = [f"{'':26}{'ms a unit':>10}{'of the rate':>13}{'x best PyTorch':>16}{'x in turn':>11}"]
    for name, stage in summary["stages"].items():
        forms = zip(stage.values(), (".3f", ".0%", ".2f", ".2f"), (10, 13, 16, 11), strict=True)
        cells = (("" if value is None else format(value, form)).rjust(width) for value, form, width in forms)
        lines.append(f"{name:26}{''.join(cells)}")
    study = projection.Projection(**summary["study"])
    unit = "A unit is a window, for the audit a chat, and for training and evaluation a batch of one taxonomy."
    return "\n".join([*lines, unit, f"At these rates, the device work of the paper's study takes {study}."])
