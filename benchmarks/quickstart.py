"""The quick start's time, memory and compiling, with an empty and a filled compilation cache.

python -m benchmarks.quickstart
"""

import os
import re
import tempfile
from pathlib import Path

import memojax
from benchmarks.process import memojax_usage

_STEP = re.compile(r"Finished (tracing|jaxpr to MLIR|XLA compilation).* in ([\d.]+) sec")


def main() -> None:
    memojax.fetch(memojax.Config())
    with tempfile.TemporaryDirectory() as work:
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": str(Path(work, "cache")), "JAX_LOG_COMPILES": "1"}
        for cache in ("empty", "filled"):
            usage = memojax_usage("run", out=Path(work, cache))
            steps = [(kind, float(seconds)) for kind, seconds in _STEP.findall(usage.log)]
            compiling = [seconds for kind, seconds in steps if kind == "XLA compilation"]
            tracing = sum(seconds for _, seconds in steps) - sum(compiling)
            print(
                f"{cache} cache: {usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.1f} GB; "
                f"{sum(compiling):.1f} s compiling {len(compiling)} programs, and {tracing:.1f} s tracing them"
            )
    print(usage.output)


if __name__ == "__main__":
    main()
