"""Under `make test`, importing this makes the tiny model's passes compile five times as fast, without the optimizer.

That changes the last bits of their results, so a process that is compared with the tests' own must do the same. For
that, `python -m tests.quick` takes Python's arguments: `-m MODULE`, `-c PROGRAM` or a script, and then their own.
"""

import gc
import os
import runpy
import sys
import types

from memojax.backends.jax.runner import Runner

WANTED = "QUICK_TESTS" in os.environ
OPTIMIZED = Runner._lower


def unoptimized(*arguments):
    lowered = OPTIMIZED(*arguments)
    return types.SimpleNamespace(compile=lambda: lowered.compile({"xla_backend_optimization_level": 0}))


if WANTED:
    Runner._lower = unoptimized
    gc.set_threshold(100_000, 50)  # Tracing makes millions of objects, and little garbage.

if __name__ == "__main__":
    kind = sys.argv.pop(1) if sys.argv[1] in ("-m", "-c") else "script"
    del sys.argv[0]
    if kind == "-c":
        exec(sys.argv[0], {})
    else:
        (runpy.run_module if kind == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
