"""Checks memojax against PyTorch on one GPU, times both, and scales the times to the paper's study."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu import summary
from benchmarks.gpu.parts import Part, run
from benchmarks.gpu.sizes import FULL, SMALL, Sizes
from benchmarks.gpu.timing import Figures
from memojax.study.probe.tuning import GPU


def parts(sizes: Sizes) -> Iterator[Part]:
    """The checks come first, and then the timings in the order of how much they tell."""

    def part(name: str, function: str, *arguments: str, fresh: bool = False) -> Part:
        return Part(name, f"benchmarks.gpu.{function}", (sizes, *arguments), fresh and sizes.needs_gpu)

    yield part("machine", "ours:machine")
    yield from (part(f"check: training, {name}", "checks:training", name) for name in GPU.convolutions)
    yield part("check: Delta", "checks:delta")
    yield part("check: language model", "checks:language_model")
    yield part("memojax: rates", "ours:rates")
    yield part("PyTorch: rates", "pytorch:rates")
    yield from (part(f"memojax: training, {name}", "ours:training", name) for name in GPU.convolutions)
    yield part("memojax: evaluation", "ours:evaluation")
    yield part("memojax: Delta", "ours:delta")
    yield from (part(f"PyTorch: training, {form}", "pytorch:training", form) for form in summary.FORMS)
    for side, module in (("memojax", "ours"), ("PyTorch", "pytorch")):
        for index, model in enumerate(sizes.models):
            yield part(f"{side}: {model}", f"{module}:language_model", model, fresh=index == 0)
        yield part(f"{side}: audit", f"{module}:audit", fresh=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="Run the same code at toy sizes, which a CPU can do.")
    parser.add_argument("--json", type=Path, default=Path("gpu-benchmark.json"), help="Default: %(default)s.")
    parser.add_argument("--minutes", type=float, default=9.8, help="Stop after this long. Default: %(default)s.")
    arguments = parser.parse_args()
    sizes, seconds = SMALL if arguments.small else FULL, 60 * arguments.minutes
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    found: dict[str, Figures] = {}

    def write(**more: Figures) -> None:
        try:
            arguments.json.write_text(json.dumps({"small": arguments.small, "parts": found, **more}, indent=2) + "\n")
        except OSError as error:
            parser.error(f"cannot write {arguments.json}: {error.strerror}")

    write()
    for name, figures in run(list(parts(sizes)), seconds, seconds_each=seconds / 3):
        found[name] = figures
        print(f"{name}: FAILED. {figures['error']}" if "error" in figures else f"{name}: done", flush=True)
        write()
        if "error" in found["machine"]:
            sys.exit("Nothing can be measured.")
    write(summary=(outcome := summary.summarize(found, sizes)))
    print(f"\n{found['machine']['device']}\n{summary.table(outcome)}\nAll figures are in {arguments.json}.")
    if failed := [name for name, figures in found.items() if "error" in figures]:
        sys.exit(f"These parts failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
