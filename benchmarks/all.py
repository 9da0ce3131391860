"""Every comparison, in one table: python -m benchmarks.all --json=results.json"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import harness
from benchmarks.cpu import audit, exposure, extract, heads, label, localize, study, train_step

MODELS = ("EleutherAI/pythia-70m-deduped", "EleutherAI/pythia-410m-deduped")


def measure() -> list[harness.Result]:
    comparisons: list[Callable[[], Any]] = [
        *(functools.partial(train_step.measure, layers) for layers in (36, 6)),
        *(functools.partial(stage.measure, model) for stage in (label, extract) for model in MODELS),
        functools.partial(audit.measure, MODELS[0]),
        functools.partial(exposure.measure, MODELS[0]),
        localize.measure,
        heads.measure,
        functools.partial(study.measure, MODELS[0]),
    ]
    results = []
    for comparison in comparisons:
        found = comparison()
        for result in found if isinstance(found, list) else [found]:
            results.append(result)
            print(f"{result.name}: {result.speedup:.2f}", file=sys.stderr)
    return results


if __name__ == "__main__":
    harness.main(measure)
